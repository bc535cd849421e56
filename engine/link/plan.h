// What the scheduler tells every rank to do in one step, and what comes back. Plain numbers only.
#pragma once

#include "base/memory.h"
#include "kernels/ops.h"

// A rank queues step n + 1 while it runs step n.
enum { STEPS_A_RANK = 2 };

// One sequence's share of a step.
typedef struct {
    int32_t token_count;  // it computes its last `token_count` tokens,
    int32_t length;       // out of this many; its block table has CEIL_DIV(length, block_size) blocks
    int32_t prompt_count; // for the penalties
    int32_t top_logprobs; // how many rivals each of its scores lists, or -1 for no scores
    // The first `scored_count` of these tokens each get the score of the prompt token that follows them.
    // If that is all of them, the last one is followed by `next_token`.
    int32_t scored_count, next_token;
    bool draws; // whether a token is drawn after the last one (and scored, if top_logprobs >= 0)
    Sampling sampling;
    int32_t first_bias, bias_count; // its part of the device's table of biases
    StateSlots states;
} PlanEntry;

// What a step's draws may choose from.
typedef struct {
    ARRAY(int32_t) rows;   // Draw.mask for each entry that draws; empty if none has a mask
    ARRAY(uint32_t) words; // the masks that the device's table lacks, end to end,
    int32_t first_row;     // and where in it they go
} Masks;

typedef struct {
    ARRAY(PlanEntry) entries; // those of one token come first
    ARRAY(int32_t)
    tokens; // entry after entry; a negative one stands for the previous step's drawn[-1 - token]
    ARRAY(int32_t) blocks; // the entries' block tables, end to end

    ARRAY(TokenBias) biases; // those that the device's table lacks,
    int32_t first_bias;      // and where in it they go

    // A constraint's mask depends on the token that the step before draws. The forward pass does not, so it
    // starts without: the masks then come on their own, before the next plan, and `masks` is empty.
    bool masks_follow;
    Masks masks;
} Plan;

typedef struct {
    ARRAY(int32_t) drawn; // one for each entry that draws, in order; NO_TOKEN if the logits were not finite
    ARRAY(Score) drawn_scores;  // one for each of those that has top_logprobs >= 0
    ARRAY(Score) prompt_scores; // `scored_count` for each entry, in order
    // A runner that pools gives only these: the last token's final hidden state, for each entry that draws.
    ARRAY(Bf16) embeddings;
} Outcome;
