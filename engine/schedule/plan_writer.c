#include "engine/schedule/plan_writer.h"

#include "base/numbers.h"

void bias_table_clear(BiasTable *table) {
    table->era++;
    table->used = 0;
}

static int biases_of(const Share *share) {
    return share->draws ? share->sequence->request.bias_count : 0;
}

static int missing_biases(const BiasTable *table, const Share *share) {
    return share->sequence->bias_era == table->era ? 0 : biases_of(share);
}

static void write_biases(Plan *plan, const Shares *step, BiasTable *table) {
    int missing = 0;
    for (size_t i = 0; i < step->count; i++) missing += missing_biases(table, &step->items[i]);
    if (table->used + missing > table->room) bias_table_clear(table);
    plan->first_bias = table->used;
    for (const Share *share = step->items; share < step->items + step->count; share++) {
        if (!missing_biases(table, share)) continue;
        Sequence *sequence = share->sequence;
        sequence->bias_era = table->era;
        sequence->first_bias = table->used;
        table->used += biases_of(share);
        ARRAY_APPEND(&plan->biases, sequence->request.biases, biases_of(share));
    }
}

static void write_entry(Plan *plan, const Share *share, int block_size) {
    const Sequence *sequence = share->sequence;
    int length = share->first + share->count;
    ARRAY_PUSH(&plan->entries,
               (PlanEntry){
                   .token_count = share->count,
                   .length = length,
                   .prompt_count = sequence->request.prompt_count,
                   .top_logprobs = sequence->request.top_logprobs,
                   .scored_count = share->scored_count,
                   .next_token = share->scored_count == share->count ? sequence->tokens.items[length] : 0,
                   .draws = share->draws,
                   .sampling = sequence->request.sampling,
                   .first_bias = sequence->first_bias,
                   .bias_count = biases_of(share),
                   .states = share->states,
               });
    for (int at = share->first; at < length; at++) {
        bool known = at < (int)sequence->tokens.count;
        ARRAY_PUSH(&plan->tokens, known ? sequence->tokens.items[at] : -1 - sequence->draw_index);
    }
    ARRAY_APPEND(&plan->blocks, sequence->table.ids.items, CEIL_DIV(length, block_size));
}

void plan_write(Plan *plan, const Shares *step, int block_size, BiasTable *biases) {
    _Static_assert(STEPS_A_RANK <= 2, "a plan can name only the draws of the step just before it");
    plan->entries.count = plan->tokens.count = plan->blocks.count = plan->biases.count = 0;
    plan->masks_follow = false;
    write_biases(plan, step, biases);
    for (const Share *share = step->items; share < step->items + step->count; share++) {
        write_entry(plan, share, block_size);
        if (share->draws && share->sequence->matcher) plan->masks_follow = true;
    }
}
