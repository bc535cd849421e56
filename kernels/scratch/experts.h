// What the CUDA kernels of moe keep between them.
#pragma once

#include "kernels/ops.h"

enum { FEWEST_LISTED = 32 }; // the fewest rows of an expert that a block has room for

// One of a row's experts. The shared one counts as the last of those held.
typedef struct {
    int32_t expert; // among those held, or -1
    float weight;
} Choice;

// Some of an expert's list, for one block.
typedef struct {
    int32_t expert, first, count;
    bool is_whole;
} ListPart;

typedef struct {
    size_t bytes;
    float *logits;   // [rows, the router's outputs]
    float *scales;   // [rows]: what finishes a deferred norm
    Choice *choices; // [rows, chosen + 1], the shared expert last
    int32_t *lists;  // [experts + 1, rows]: the indices of the choices that name each
    ListPart *parts;
    Bf16 *results; // [rows, chosen + 1, width]
} ExpertsWork;

// With no memory, it only counts.
ExpertsWork experts_work_lay_out(void *memory, size_t rows, int width, const Routing *routing);
