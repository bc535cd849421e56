// bfloat16, the upper half of a float, and the instructions on pairs of it that weights are dequantised with.
#pragma once

#include <stdint.h>
#include <string.h>

#include "base/random.h"

// For code that the CPU and the GPU share, and that is only fast once its constant arguments are folded.
#define SHARED_INLINE HOST_AND_DEVICE static inline __attribute__((always_inline))
#ifdef __CUDA_ARCH__
#define UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 8")
#endif

typedef uint16_t Bf16;

SHARED_INLINE uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SHARED_INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

SHARED_INLINE float bf16_to_float(Bf16 value) {
    return float_from_bits((uint32_t)value << 16);
}

// To the nearest, ties to even.
SHARED_INLINE Bf16 bf16_from_float(float value) {
    uint32_t bits = float_bits(value);
    return (Bf16)(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// A pair has its first value in the low half.
SHARED_INLINE uint32_t bf16x2_from_floats(float first, float second) {
    return bf16_from_float(first) | (uint32_t)bf16_from_float(second) << 16;
}

// a * b + c, rounded once. Subnormal numbers count.
SHARED_INLINE uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t pair = 0;
#ifdef __CUDA_ARCH__
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
#else
    // In double, since subnormal floats are slow on many CPUs.
    UNROLL for (int shift = 0; shift < 32; shift += 16) {
        double product = (double)bf16_to_float((Bf16)(a >> shift)) * bf16_to_float((Bf16)(b >> shift));
        pair |= (uint32_t)bf16_from_float((float)(product + bf16_to_float((Bf16)(c >> shift)))) << shift;
    }
#endif
    return pair;
}

SHARED_INLINE uint32_t mul_bf16x2(uint32_t a, uint32_t b) {
    return fma_bf16x2(a, b, 0x80008000); // adding -0 changes nothing
}

// The first (0) or second (1) of a pair, twice. On a GPU it is an operand's swizzle, and costs nothing.
SHARED_INLINE uint32_t broadcast_half(uint32_t pair, int half) {
#ifdef __CUDA_ARCH__
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
    return pair;
#else
    return (pair >> 16 * half & 0xffff) * 0x10001U;
#endif
}

// (bits & mask) | others, in one instruction even where two of them are constants.
SHARED_INLINE uint32_t mask_or(uint32_t bits, uint32_t mask, uint32_t others) {
#ifdef __CUDA_ARCH__
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(bits), "r"(mask), "r"(others));
    return bits;
#else
    return (bits & mask) | others;
#endif
}

// PTX's prmt. Each nibble of `selectors` picks one of the eight bytes, or with 8 added that byte's sign.
SHARED_INLINE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t word = 0;
#ifdef __CUDA_ARCH__
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selectors));
#else
    UNROLL for (int i = 0; i < 4; i++) {
        uint32_t selector = selectors >> 4 * i,
                 byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 0xff;
        word |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
    }
#endif
    return word;
}
