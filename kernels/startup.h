// Taking device memory and waiting for the device, both of which happen only at start.
#pragma once

#include <unistd.h>

#include "base/clock.h"
#include "kernels/ops.h"

// A series of allocations whose caller checks `failed` once, at the end.
typedef struct {
    Device *device;
    size_t bytes; // of device memory
    bool failed;
} Claim;

static inline void *claim_memory(Claim *claim, size_t count, size_t size) {
    void *memory = claim->device->ops->allocate(claim->device, count * size);
    claim->bytes += count * size;
    if (!memory) claim->failed = true;
    return memory;
}

static inline void *claim_staging(Claim *claim, size_t count, size_t size) {
    void *memory = claim->device->ops->allocate_staging(claim->device, count * size);
    if (!memory) claim->failed = true;
    return memory;
}

static inline void wait_for_event(Device *device, int number) {
    enum { PATIENCE_SECONDS = 120, NAP_MICROSECONDS = 20 };
    double deadline = clock_seconds() + PATIENCE_SECONDS;
    while (!device->ops->event_done(device, number)) {
        if (clock_seconds() > deadline) die("%s has not answered for %d s", device->name, PATIENCE_SECONDS);
        usleep(NAP_MICROSECONDS);
    }
}

static inline void wait_for_device(Device *device) {
    device->ops->record_event(device, 0);
    wait_for_event(device, 0);
}
