// Carries a step's residual stream from each stage of a pipeline to the next. Like ops, its calls only
// enqueue and can be captured in a graph. What one stage sends, the next receives in the same order and
// sizes.
#pragma once

#include "comm/choice.h"
#include "comm/transport.h"

typedef struct Handoff Handoff;
struct Handoff {
    void (*send)(Handoff *handoff, const float *values, size_t count);
    void (*receive)(Handoff *handoff, float *values, size_t count);
    const char *name;
    Device *device;
};

// `stages` has one rank of each stage, in order. Takes NCCL if the path may, and else host memory, and then
// checks what arrives. As with comm_try, another process must hold the deadline. NULL after a failure.
// Release it with free(), once the device is closed.
Handoff *handoff_try(Device *device, RankGroup *stages, const PathSettings *settings, TrialFacts *outcome);

// Each returns NULL on error.

Handoff *host_handoff_open(Device *device, RankGroup *stages, bool register_host, Error *error);
// Only in builds with CUDA.
Handoff *nccl_handoff_open(Device *device, const RankGroup *stages, Error *error);
