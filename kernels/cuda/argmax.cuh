// A float and its index packed into one integer, so that an integer max is an exact argmax.
#pragma once

#include "kernels/cuda/primitives.cuh"

// Compares by value, and on a tie the lowest index is larger. NaN counts as infinity.
using PackedArgmax = unsigned long long;

inline __device__ PackedArgmax pack_argmax(float value, int index) {
    uint32_t bits = __float_as_uint(fminf(value + 0.0F, INFINITY)); // adding 0 turns -0 into 0
    return (PackedArgmax)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~(uint32_t)index;
}

inline __device__ int argmax_index(PackedArgmax packed) {
    return ~(uint32_t)packed;
}

inline __device__ float argmax_value(PackedArgmax packed) {
    uint32_t bits = packed >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7fffffff : ~bits);
}
