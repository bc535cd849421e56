#include "kernels/dry_run/device.h"

#include <stdio.h>

#include "base/numbers.h"
#include "kernels/scratch/scratch.h"

static void dry_run_memory(Device *device, size_t *available, size_t *total) {
    const DryRunDevice *dry = (DryRunDevice *)device;
    *available = dry->available - MIN(dry->taken, dry->available);
    *total = dry->total;
}

static void *dry_run_allocate_staging(Device *device, size_t bytes) {
    (void)bytes;
    return device; // any address will do, since none is used
}

static void *dry_run_allocate(Device *device, size_t bytes) {
    ((DryRunDevice *)device)->taken += bytes;
    return device;
}

// A dry run releases only all that it has taken.
static void dry_run_release(Device *device, const void *first) {
    (void)first;
    ((DryRunDevice *)device)->taken = 0;
}

// The CPU's scratch costs nothing until it is written.
static bool dry_run_reserve(Device *device, const WorkLimits *limits, Error *error) {
    (void)error;
    // As on an H200, where cuBLASLt's handle and whole pages take a little more.
    enum { MULTIPROCESSORS = 132, OVERHEAD_BYTES = 6 << 20 };
    if (device->is_gpu)
        dry_run_allocate(device, scratch_lay_out(NULL, limits, MULTIPROCESSORS).bytes + OVERHEAD_BYTES);
    return true;
}

static const Ops DRY_RUN_OPS = {
    .reserve = dry_run_reserve,
    .memory = dry_run_memory,
    .allocate = dry_run_allocate,
    .allocate_staging = dry_run_allocate_staging,
    .release = dry_run_release,
};

DryRunDevice dry_run_device(const char *name, bool is_gpu, size_t available, size_t total) {
    DryRunDevice dry = {{.ops = &DRY_RUN_OPS, .is_gpu = is_gpu}, available, total, .taken = 0};
    snprintf(dry.device.name, sizeof dry.device.name, "%s", name);
    return dry;
}
