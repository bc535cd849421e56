#include "engine/worker/step.h"

#include "base/carver.h"

StepSize step_size(const Plan *plan) {
    StepSize size = {
        .tokens = (int)plan->tokens.count, .spans = (int)plan->entries.count, .blocks = plan->blocks.count};
    for (int i = 0; i < size.spans; i++) {
        const PlanEntry *entry = &plan->entries.items[i];
        size.draws += entry->draws;
        size.scored += entry->scored_count;
        size.decodes += size.decodes == i && entry->token_count == 1;
    }
    return size;
}

Step step_lay_out(void *buffer, StepSize size) {
    Step step = {.size = size};
    Carver carver = {buffer, &step.bytes};
    step.spans = carve(carver, size.spans, sizeof(Span));
    step.tokens = carve(carver, size.tokens, sizeof(int32_t));
    step.positions = carve(carver, size.tokens, sizeof(int32_t));
    step.slots = carve(carver, size.tokens, sizeof(int32_t));
    step.draws = carve(carver, size.draws, sizeof(Draw));
    step.draw_rows = carve(carver, size.draws, sizeof(int32_t));
    step.draw_top_counts = carve(carver, size.draws, sizeof(int32_t));
    step.scored_rows = carve(carver, size.scored, sizeof(int32_t));
    step.scored_targets = carve(carver, size.scored, sizeof(int32_t));
    step.scored_top_counts = carve(carver, size.scored, sizeof(int32_t));
    step.states = carve(carver, size.has_states ? size.spans : 0, sizeof(StateSlots));
    step.blocks = carve(carver, size.blocks, sizeof(int32_t));
    return step;
}

// `packed` counts what is already in the step.
static void pack_entry(const Step *step, StepSize *packed, const PlanEntry *entry, int block_size) {
    Span span = {packed->tokens, entry->token_count, entry->length, (int32_t)packed->blocks};
    const int32_t *table = step->blocks + span.first_block;
    for (int i = 0; i < span.token_count; i++) {
        int row = span.first_token + i, position = span.length - span.token_count + i;
        step->positions[row] = MAX(position, 0);
        step->slots[row] =
            span.length ? table[position / block_size] * block_size + position % block_size : -1;
    }
    for (int i = 0; i < entry->scored_count; i++, packed->scored++) {
        int row = span.first_token + i;
        step->scored_rows[packed->scored] = row;
        step->scored_targets[packed->scored] =
            i + 1 < span.token_count ? step->tokens[row + 1] : entry->next_token;
        step->scored_top_counts[packed->scored] = entry->top_logprobs;
    }
    if (entry->draws) {
        step->draws[packed->draws] = (Draw){entry->sampling, packed->spans, entry->prompt_count,
                                            entry->first_bias, .bias_count = entry->bias_count};
        step->draw_rows[packed->draws] = span.first_token + span.token_count - 1;
        step->draw_top_counts[packed->draws++] = entry->top_logprobs;
    }
    if (step->size.has_states) step->states[packed->spans] = entry->states;
    step->spans[packed->spans++] = span;
    packed->tokens += span.token_count;
    packed->blocks += CEIL_DIV(span.length, block_size);
}

void step_pack(const Step *step, const Plan *plan, int block_size) {
    static const PlanEntry PADDING = {
        .token_count = 1,
        .top_logprobs = -1,
        .draws = true,
        .sampling = {.top_p = 1, .repetition_penalty = 1},
    };
    for (int i = 0; i < step->size.tokens; i++) {
        step->tokens[i] = (size_t)i < plan->tokens.count ? plan->tokens.items[i] : 0;
    }
    if (plan->blocks.count) memcpy(step->blocks, plan->blocks.items, plan->blocks.count * sizeof(int32_t));
    StepSize packed = {0};
    for (int i = 0; i < step->size.spans; i++) {
        pack_entry(step, &packed, (size_t)i < plan->entries.count ? &plan->entries.items[i] : &PADDING,
                   block_size);
    }
    INVARIANT(packed.tokens == step->size.tokens && packed.blocks == step->size.blocks);
    step_set_masks(step, &plan->masks);
}

void step_set_masks(const Step *step, const Masks *masks) {
    INVARIANT(masks->rows.count <= (size_t)step->size.draws);
    for (size_t i = 0; i < masks->rows.count; i++) step->draws[i].mask = masks->rows.items[i];
}
