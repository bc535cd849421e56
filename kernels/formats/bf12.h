// bf16 packed into 12 bits: the sign, 4 bits of exponent and all 7 of the mantissa, with gradual underflow,
// under a power of two for each output. Weights within 15 binades of their row's largest are exact. The
// others move by at most 2^-22 of it.
#pragma once

#include "kernels/formats/bf16.h"

// A code is a bf16 whose exponent field is at most 15: the weight over its row's scale, made so much smaller.
#define BF12_SHRINK 0x1p112F

SHARED_INLINE Bf16 bf12_code(Bf16 weight, float row_scale) {
    return bf16_from_float(bf16_to_float(weight) * (1 / row_scale) * (1 / BF12_SHRINK));
}

// Two words hold the low bytes as they are. Only four bits of a high byte vary, and the last word has those:
// four in their places, and four that a rotation brings there.
SHARED_INLINE void bf12_encode(uint32_t *words, const uint32_t *codes) {
    uint32_t high[2] = {0};
    UNROLL for (int i = 0; i < 8; i++) {
        words[i / 4] |= (codes[i] & 0xff) << i % 4 * 8;
        high[i / 4] |= codes[i] >> 8 << i % 4 * 8;
    }
    words[2] = high[0] | high[1] >> 4 | high[1] << 28;
}

// It has no groups.
SHARED_INLINE uint32_t bf12_encode_scale(float scale, int zero) {
    (void)scale, (void)zero;
    return 0;
}

SHARED_INLINE void bf12_dequantize(uint32_t *pairs, const uint32_t *words, const uint32_t *scales) {
    (void)scales;
    const uint32_t high[] = {words[2] & 0x87878787, (words[2] << 4 | words[2] >> 28) & 0x87878787};
    UNROLL for (int i = 0; i < 4; i++) {
        pairs[i] = mul_bf16x2(permute_bytes(words[i / 2], high[i / 2], i % 2 ? 0x7362 : 0x5140),
                              bf16x2_from_floats(BF12_SHRINK, BF12_SHRINK));
    }
}
