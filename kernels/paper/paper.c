#include "kernels/paper/paper.h"

#include <stdio.h>

#include "base/numbers.h"
#include "kernels/scratch/scratch.h"

static void paper_memory(Device *device, size_t *available, size_t *total) {
    *available = ((PaperDevice *)device)->available;
    *total = ((PaperDevice *)device)->total;
}

static void *paper_allocate_staging(Device *device, size_t bytes) {
    (void)bytes;
    return device; // any address will do, since none is used
}

static void *paper_allocate(Device *device, size_t bytes) {
    PaperDevice *paper = (PaperDevice *)device;
    paper->available -= MIN(bytes, paper->available);
    return device;
}

// The CPU's scratch costs nothing until it is written.
static bool paper_reserve(Device *device, const WorkLimits *limits, Error *error) {
    (void)error;
    // As on an H200, where cuBLASLt's handle and whole pages take a little more.
    enum { MULTIPROCESSORS = 132, OVERHEAD_BYTES = 6 << 20 };
    if (device->is_gpu)
        paper_allocate(device, scratch_lay_out(NULL, limits, MULTIPROCESSORS).bytes + OVERHEAD_BYTES);
    return true;
}

static const Ops PAPER_OPS = {
    .reserve = paper_reserve,
    .memory = paper_memory,
    .allocate = paper_allocate,
    .allocate_staging = paper_allocate_staging,
};

PaperDevice paper_device(const char *name, bool is_gpu, size_t available, size_t total) {
    PaperDevice paper = {{.ops = &PAPER_OPS, .is_gpu = is_gpu}, available, total};
    snprintf(paper.device.name, sizeof paper.device.name, "%s", name);
    return paper;
}
