// How much work one step of a pipeline takes on. Stages stand idle whenever a step takes longer than those
// around it, so the work at hand is dealt evenly among the steps in flight.
#pragma once

#include "engine/sequence.h"

typedef struct {
    int decodes;
    int prompt_tokens; // beside those
} Pace;

// With one stage, it sets no bound.
Pace pace_step(const EngineLimits *limits, const SequenceQueue *running, const SequenceQueue *waiting);
