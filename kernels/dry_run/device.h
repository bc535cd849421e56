// The device of a dry run: it counts the memory that is asked of it, and can do nothing else.
#pragma once

#include "kernels/ops.h"

enum { CUDA_CONTEXT_BYTES = 512 << 20 }; // what is gone from an idle GPU once a process has opened it

typedef struct {
    Device device;
    size_t available, total; // before it has taken any
    size_t taken;
} DryRunDevice;

// It needs no closing.
DryRunDevice dry_run_device(const char *name, bool is_gpu, size_t available, size_t total);
