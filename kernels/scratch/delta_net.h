// The largest delta net that the CUDA kernels take, and what they keep between them.
#pragma once

#include "kernels/ops.h"

enum { DELTA_SIZE = 128, DELTA_CONV_WIDTH = 4, DELTA_GROUP = 8, DELTA_CHUNK_TOKENS = 32 };

static inline bool gpu_supports_delta_net(const DeltaNet *net) {
    return net->key_size <= DELTA_SIZE && net->value_size <= DELTA_SIZE &&
           net->conv_width <= DELTA_CONV_WIDTH && net->group <= DELTA_GROUP;
}

// For the token chunks of DELTA_CHUNK_TOKENS that cuda/delta_net/prefill.cu describes. The first two are in
// fp16.
typedef struct {
    size_t bytes;
    uint16_t *parts;   // [key_heads, 2 + group, tokens, DELTA_SIZE]: convolved queries, keys and values
    uint16_t *t_and_p; // [value heads, tokens, 2, DELTA_CHUNK_TOKENS]: the token's rows of T and P
    float *decays;     // [value heads, tokens, 2]: from the start of its chunk, and until the end
} DeltaWork;

// With no memory, it only counts.
DeltaWork delta_work_lay_out(void *memory, size_t tokens, const DeltaNet *net);
