// Messages between running blocks with no flag and no fence, as in Lamport-style all-reduces. An empty word
// holds a NaN that is never sent, so data announces itself, in whatever order it arrives. The receiver
// empties the word again.
#pragma once

#include "kernels/cuda/primitives.cuh"

constexpr uint32_t EMPTY = 0xffffffff;
constexpr int EMPTY_BYTE = 0xff;

inline __device__ uint32_t sendable(uint32_t bits) {
    return bits == EMPTY ? 0x7fffffff : bits; // still NaN, as a float and as two bf16
}

inline __device__ uint4 sendable(uint4 v) {
    return {sendable(v.x), sendable(v.y), sendable(v.z), sendable(v.w)};
}

// EMPTY if any word is.
inline __device__ uint32_t largest_word(uint4 v) {
    return max(max(v.x, v.y), max(v.z, v.w));
}

inline __device__ void empty(uint4 *at) {
    post(at, {EMPTY, EMPTY, EMPTY, EMPTY});
}

// `seen` is an earlier look at the same place. Only a bug makes a message take a minute, and then the kernel
// fails rather than hangs.
inline __device__ uint4 await(const uint4 *at, uint4 seen = {EMPTY}) {
    constexpr unsigned MOST_SPINS = 1 << 27;
#pragma unroll 1
    for (unsigned spins = 0; largest_word(seen) == EMPTY; spins++) {
        if (spins == MOST_SPINS) __trap();
        seen = peek(at);
    }
    return seen;
}
