// The tensors in a model folder's safetensors files. Nothing in those files is trusted.
#pragma once

#include "base/map.h"
#include "base/numbers.h"
#include "kernels/ops.h"

typedef struct Tensor Tensor;

enum { FP8_BLOCK = 128 }; // the side of a block of weights that share a scale

// Zero is closed.
typedef struct {
    Arena arena;
    const char *folder;
    ARRAY(int) descriptors;
    ARRAY(Tensor) tensors;
    Map names; // to indices of `tensors`
} Checkpoint;

// Reads the headers of model.safetensors, or of the files that its index names. Close it even on failure.
bool checkpoint_open(Checkpoint *checkpoint, const char *folder, Error *error);
void checkpoint_close(Checkpoint *checkpoint);
// Of all tensors' names and sizes, and of a little from the middle of a few hundred: enough to tell a
// fine-tuned model from its base. It does not depend on how the tensors are dealt to files.
bool checkpoint_digest(const Checkpoint *checkpoint, uint64_t *digest, Error *error);

bool checkpoint_has(Checkpoint *checkpoint, const char *name);
// The tensor must have the shape [rows, columns], or [rows] if `columns` is 0. NULL on error.
const Tensor *checkpoint_find(Checkpoint *checkpoint, const char *name, int rows, int columns, Error *error);
// How many neighbouring columns share a scale: all, or FP8_BLOCK. It is 0 unless the tensor is in FP8.
int tensor_scale_span(const Tensor *tensor);

// Reads a rectangle as bf16 into rows of `out` that lie `stride` apart; a vector is one column. What lies
// past the tensor's edge reads as zeros. Any number of threads may call this at once.
bool tensor_read(const Tensor *tensor, Range rows, Range columns, Bf16 *out, size_t stride, Error *error);

// Reads whole rows and drops them, which leaves them in the page cache. Errors are left to a real read.
void tensor_preload(const Tensor *tensor, Range rows);

// The same as tensor_read for a vector, as fp32.
bool tensor_read_floats(const Tensor *tensor, Range rows, float *out, Error *error);

// Every `step`th row of an Fp8Matrix that is being filled.
typedef struct {
    Fp8 *values;
    float *scales;
    int span;
    size_t step;
} Fp8Rows;

// As tensor_read, for an FP8 tensor, whose bits are kept. No span of `out` may cross the edge of a block.
bool tensor_read_fp8(const Tensor *tensor, Range rows, Range columns, const Fp8Rows *out, Error *error);
