// Brings weights onto a device. A model lists what it needs first, so that a checkpoint that is wrong or
// too large is refused before anything is loaded.
#pragma once

#include "models/safetensors/safetensors.h"

// The rectangle of a checkpoint's tensor that one rank takes.
typedef struct {
    const char *name;
    int rows, columns; // of the whole tensor; a vector has 0 columns
    Range taken_rows, taken_columns;
    const Tensor *tensor; // set by weights_find
} Slice;

enum { MAX_SLICES = 4 };

// One array on the device: the rows of its slices, which take equally many columns.
typedef struct {
    const Bf16 **address; // set when it is loaded
    Slice slices[MAX_SLICES];
    int slice_count;
    bool interleaved; // the slices' rows alternate, rather than one slice following the other
    float dummy_center, dummy_spread;
    Fp8Matrix *fp8;     // NULL unless it may be in FP8. It is so if this has a span, and `address` is not set
    bool rounds_to_fp8; // even if its tensors are wider
    const float **floats; // set in place of `address`, for a vector that stays in fp32; dummy ones are zeros
} Weight;

typedef ARRAY(Weight) Weights;

enum { WHOLE_ROWS = INT32_MAX };

// Puts it in FP8, where its tensors have a scale for every FP8_BLOCK columns or for WHOLE_ROWS; 0 is bf16.
void weight_set_span(const Weight *weight, int block_columns);
bool weights_have_fp8(const Weights *weights);

// Of device memory.
size_t weights_bytes(const Weights *weights);
// Checks that the checkpoint has every tensor, in the right shape, and settles which weights are in FP8.
bool weights_find(Weights *weights, Checkpoint *checkpoint, Error *error);

// Takes their memory, and sets their addresses. On a GPU they start as zeros, so that kernels can be warmed
// up.
bool weights_place(const Weights *weights, Device *device, Error *error);
// Both return once that memory is filled. The first needs weights_find's checkpoint, still open.
bool weights_load(const Weights *weights, Device *device, Error *error);
bool weights_randomize(const Weights *weights, Device *device, uint64_t seed, Error *error);
