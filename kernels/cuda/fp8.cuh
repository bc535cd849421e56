// From FP8 to bf16, without the instructions that sm_80 lacks.
#pragma once

#include "kernels/cuda/primitives.cuh"

constexpr int FP8_CHUNK = 2 * CHUNK; // values in 16 bytes
// An FP8 value's bits, moved to their places in a bf16, stand for a value this many times smaller.
constexpr float FP8_SHRINK = 0x1p120F;

inline __device__ uint32_t mul_bf16x2(uint32_t a, uint32_t b) {
    constexpr uint32_t MINUS_ZEROS = 0x80008000;
    return fma_bf16x2(a, b, MINUS_ZEROS);
}

// Eight values as a chunk. scale(pair) multiplies by FP8_SHRINK and their scale. FP8's NaN counts as 480.
template <typename Scale>
__device__ uint4 widen_fp8(uint2 eight, Scale scale) {
    auto pair = [&](uint32_t extended) { return scale(extended << 4 & 0x87f087f0); };
    return {pair(extend_bytes<0>(eight.x)), pair(extend_bytes<2>(eight.x)), pair(extend_bytes<0>(eight.y)),
            pair(extend_bytes<2>(eight.y))};
}

// The first or the second eight of sixteen.
inline __device__ uint2 half_of(uint4 sixteen, int half) {
    return half ? uint2{sixteen.z, sixteen.w} : uint2{sixteen.x, sixteen.y};
}
