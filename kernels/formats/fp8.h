// FP8, as a number and as a format of weights. E4M3 has a sign, four bits of exponent and three of mantissa,
// and no infinity.
#pragma once

#include <math.h>

#include "kernels/formats/bf16.h"

typedef uint8_t Fp8;

#define FP8_MAX 448.0F
// Stands in for the largest of values that are all zero, so that their scale is not.
#define FP8_LEAST_PEAK 0x1p-100F
enum { FP8_SIGN = 0x80, FP8_NAN = 0x7f };

// Every value is also one of bf16.
static inline float fp8_to_float(Fp8 value) {
    int exponent = value >> 3 & 15, fraction = value & 7;
    float size = (float)(exponent ? (8 + fraction) << (exponent - 1) : fraction) * 0x1p-9F;
    if ((value & FP8_NAN) == FP8_NAN) return NAN;
    return value & FP8_SIGN ? -size : size;
}

// To the nearest, ties to even. What is too large gives FP8_MAX.
HOST_AND_DEVICE static inline Fp8 fp8_from_float(float value) {
    if (value != value) return FP8_NAN;
    float size = fabsf(value) < FP8_MAX ? fabsf(value) : FP8_MAX;
    uint32_t bits = float_bits(size);
    uint32_t normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    return (Fp8)((signbit(value) ? FP8_SIGN : 0) |
                 (size < 0x1p-6F ? (uint32_t)rintf(size * 0x1p9F) : normal));
}

// An FP8 value's bits, moved to their places in a bf16, stand for a value this many times smaller.
#define FP8_SHRINK 0x1p120F

// Two of four FP8 values as a pair of bf16, FP8_SHRINK times too small. FP8's NaN counts as 480.
SHARED_INLINE uint32_t fp8_shrunk_pair(uint32_t four, int first, int second) {
    return permute_bytes(four, 0, 0x8080 + 0x1100 * second + 0x11 * first) << 4 & 0x87f087f0;
}

// One word has the even output's four weights, and one the odd output's. So two steps are also an operand of
// the tensor cores in FP8, for inputs that are permuted alike.
SHARED_INLINE void fp8_encode(uint32_t *words, const uint32_t *codes) {
    UNROLL for (int i = 0; i < 8; i++) words[i / 2 % 2] |= codes[i] << 8 * (i / 4 * 2 + i % 2);
}

// Two bf16 whose sum is the scale, so that a weight is rounded only once.
SHARED_INLINE uint32_t fp8_encode_scale(float scale, int zero) {
    (void)zero;
    float grown = scale * FP8_SHRINK;
    return bf16x2_from_floats(grown, grown - bf16_to_float(bf16_from_float(grown)));
}

SHARED_INLINE float fp8_decode_scale(uint32_t scale) {
    return (bf16_to_float((Bf16)scale) + bf16_to_float((Bf16)(scale >> 16))) * (1 / FP8_SHRINK);
}

SHARED_INLINE void fp8_dequantize(uint32_t *pairs, const uint32_t *words, const uint32_t *scales) {
    UNROLL for (int i = 0; i < 4; i++) {
        uint32_t shrunk = fp8_shrunk_pair(words[i % 2], i / 2 * 2, i / 2 * 2 + 1), scale = scales[i % 2];
        pairs[i] = fma_bf16x2(shrunk, broadcast_half(scale, 0), mul_bf16x2(shrunk, broadcast_half(scale, 1)));
    }
}
