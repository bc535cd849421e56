// The largest latents that the CUDA kernels take, and what they keep between them.
#pragma once

#include "kernels/ops.h"

enum {
    LATENT_RANK = 512,
    LATENT_ROW = LATENT_RANK + 64,
    LATENT_SPLIT_HEADS = 1 << 14, // bounds the splits of a decoding step, beside each span's last
    EXPANDED_SIZE = 128,          // of the plain keys and values that prefill expands
};

static inline bool gpu_takes_latent(int rank, int turned_size) {
    return rank <= LATENT_RANK && rank + turned_size <= LATENT_ROW;
}

typedef struct {
    size_t bytes;
    Bf16 *compressed;   // [tokens, query_rank]: the queries, normalised
    Bf16 *heads;        // [tokens, heads, latent_rank + head_size]
    Bf16 *means;        // [splits, heads, latent_rank]
    float *log_weights; // [splits, heads]
    Bf16 *expanded;     // keys and values of all heads; it goes on to the end of Scratch.work
} MlaWork;

// With no memory, it only counts.
MlaWork latent_work_lay_out(void *memory, const WorkLimits *sizes);
