// Where a tensor lies, and in what form.
#pragma once

#include "base/settings.h"
#include "models/safetensors/safetensors.h"

typedef enum { TYPE_BF16, TYPE_F16, TYPE_F32, TYPE_FP8, TYPE_OTHER } Type;

typedef struct {
    const char *path;
    int descriptor;
    size_t size, data_offset;
} File;

struct Tensor {
    File file;
    const Json *entry; // of the header
    size_t offset, bytes;
    Type type;
    // Set by checkpoint_find.
    int rows, columns;
    const Tensor *scales; // of an FP8 tensor: one for each block
    int block_rows, block_columns;
};

static inline size_t type_size(Type type) {
    return type == TYPE_F32 ? 4 : type == TYPE_FP8 ? 1 : 2;
}

bool read_exactly(const File *file, void *out, size_t bytes, size_t offset, Error *error);
