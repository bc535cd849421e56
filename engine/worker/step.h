// A plan as the device reads it: arrays packed into one buffer, which one copy brings over.
#pragma once

#include "engine/link/plan.h"

// Padding included.
typedef struct {
    int tokens, spans, draws;
    int decodes;   // the first spans, which have one token each
    int scored;    // prompt tokens
    size_t blocks; // entries of the block tables
    bool has_states;
} StepSize;

// Pointers into a buffer. They do not depend on size.blocks, so a graph serves any lengths.
typedef struct {
    StepSize size;
    size_t bytes;
    Span *spans;
    int32_t *tokens, *positions, *slots;
    Draw *draws;
    int32_t *draw_rows, *draw_top_counts;
    int32_t *scored_rows, *scored_targets, *scored_top_counts;
    StateSlots *states;
    int32_t *blocks;
} Step;

StepSize step_size(const Plan *plan);
// With a NULL buffer, only the size and the bytes are set.
Step step_lay_out(void *buffer, StepSize size);
// Spans that the step has beyond the plan's are padding, each with one token and one greedy draw.
void step_pack(const Step *step, const Plan *plan, int block_size);
// For a packed step, whose draws have none yet.
void step_set_masks(const Step *step, const Masks *masks);
