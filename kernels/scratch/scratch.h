// The CUDA back end's scratch memory, and the largest shapes that its kernels take. It is plain C, so that a
// dry run counts and refuses with the same code.
#pragma once

#include "kernels/scratch/delta_net.h"
#include "kernels/scratch/experts.h"
#include "kernels/scratch/mla.h"

enum {
    FEW_ROWS = 32,           // products of up to so many rows stream their weights in one fused kernel
    MOST_FUSED_ROWS = 64,    // or so many, for a plain model on Hopper
    MAX_SQUARE_PARTS = 2048, // the most blocks that share one row's sum of squares
    MAIL_BYTES = 40 << 10,   // for each multiprocessor
    CUBLAS_BYTES = 32 << 20,
    FP8_SUMS_BYTES = 24 << 20,
    MOST_FP8_ROWS = 384, // beyond that it pays to widen FP8 weights for cuBLASLt
};

// One allocation, which starts as zeros.
typedef struct {
    size_t bytes;
    char *cublas;            // [CUBLAS_BYTES]
    float *squares;          // [MOST_FUSED_ROWS, MAX_SQUARE_PARTS]: what Stream.deferred refers to
    unsigned *tasks_taken;   // and how many blocks have taken their last; both zero between kernels
    unsigned *q_tiles_taken; // zero between kernels
    void *mail;              // [multiprocessors, MAIL_BYTES] for what blocks poll; empty between kernels
    // Both are [logit_rows, vocabulary in fours].
    float *changed_logits;
    unsigned *tallies; // zero between kernels

    int32_t *expert_counts; // [MAX_EXPERTS + 1]; zero between ops

    // For a product with FP8 weights.
    float *fp8_sums;     // [FP8_SUMS_BYTES]: those of its parts
    float *input_scales; // [tokens, experts chosen + 1]
    void *fp8_work;      // its rounded inputs, or its widened weights
    size_t fp8_work_bytes;
    // What one op keeps between its kernels: [tokens, width] of bf16, or a layout from scratch/.
    void *work;
    size_t work_bytes;
} Scratch;

// With no memory, it only counts.
Scratch scratch_lay_out(void *memory, const WorkLimits *limits, int multiprocessors);
