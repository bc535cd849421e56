// What the benchmarks of kernels share: a GPU, random data on it, and the timing of graphs.
#pragma once

#include "kernels/device.h"

extern Device *gpu;
extern const Ops *op;

// It prints the GPU's name.
void open_gpu(bool portable, const WorkLimits *limits);
void *on_device(size_t bytes);
void *uploaded(const void *values, size_t bytes);
Bf16 *random_values(size_t count, float spread);
float *new_squares(void);

// Ends the capture, and returns the microseconds that each of its `repeats` takes.
double microseconds(int repeats);

typedef struct {
    const char *name;
    WeightFormat format;
    int group_size;
} Encoding;

// The first is bf16. FP8 allows W8A8.
extern const Encoding ENCODINGS[];
// NULL if there is no such name, or none is given.
const Encoding *encoding_named(const char *name);

// The first of `count` matrices of random weights. They come in turn from a pool that overflows the L2 cache,
// which open_gpu has filled.
Linear pooled_linear(const Encoding *encoding, int count, int outputs, int inputs);
Linear pooled_neighbour(Linear first, int number);
