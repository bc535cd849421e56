// INT4, as in AWQ, GPTQ and compressed-tensors: weight = (code - zero) * scale, with unsigned codes, and a
// zero point and a bf16 scale for each group.
#pragma once

#include "kernels/formats/bf16.h"

// The two weights of a pair lie 16 bits apart.
SHARED_INLINE void int4_encode(uint32_t *words, const uint32_t *codes) {
    UNROLL for (int i = 0; i < 8; i++) words[0] |= codes[i] << (i / 2 * 4 + i % 2 * 16);
}

SHARED_INLINE uint32_t int4_encode_scale(float scale, int zero) {
    return bf16x2_from_floats(scale, -128 - (float)zero);
}

// A code in the mantissa of 128 makes 128 + code.
SHARED_INLINE void int4_dequantize(uint32_t *pairs, const uint32_t *words, const uint32_t *scales) {
    UNROLL for (int i = 0; i < 4; i++) {
        uint32_t biased = mask_or(words[0] >> 4 * i, 0x000f000f, bf16x2_from_floats(128, 128));
        uint32_t centred = fma_bf16x2(biased, bf16x2_from_floats(1, 1), broadcast_half(scales[i % 2], 1));
        pairs[i] = mul_bf16x2(centred, broadcast_half(scales[i % 2], 0));
    }
}
