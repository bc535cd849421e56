// How much work one step takes on. The stages of a pipeline stand idle whenever a step takes longer than
// those around it, so the work at hand is dealt evenly among the steps in flight. And streams wait for each
// chunk of a prompt, whose attention grows with its depth, so deep chunks are smaller while any stream runs.
#pragma once

#include "engine/sequence.h"

typedef struct {
    int decodes;
    int prompt_tokens; // beside those
} Pace;

Pace pace_step(const EngineLimits *limits, const SequenceQueue *running, const SequenceQueue *waiting);
