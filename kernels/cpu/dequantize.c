// Dequantises a strip at a time, with a unit's lanes side by side in vectors.
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector.h"

// One unit, with the lanes last.
typedef struct {
    uint32_t words[UNIT_STEPS * MOST_STEP_WORDS][UNIT_LANES];
    uint32_t scales[2][UNIT_LANES]; // of the step's group, for the even and the odd output
} Lanes;

INLINED void spread_words(WeightFormat format, Lanes *lanes, const uint32_t *unit) {
    for (int chunk = 0; chunk < step_words(format); chunk++) {
        const uint32_t *words = unit + word_in_unit(0, 4 * chunk);
#pragma omp simd
        for (size_t lane = 0; lane < UNIT_LANES; lane++) {
            UNROLLED for (int i = 0; i < 4; i++) lanes->words[4 * chunk + i][lane] = words[4 * lane + i];
        }
    }
}

INLINED void spread_scales(WeightFormat format, Lanes *lanes, const uint8_t *stored) {
    UNROLLED for (int row = 0; row < UNIT_OUTPUTS; row += 2) {
        uint32_t scales[2];
        load_scales(format, scales, stored + row * format_traits(format).scale_bytes);
        UNROLLED for (int i = 0; i < 8; i++) lanes->scales[i / 4][2 * row + i % 4] = scales[i / 4];
    }
}

// Into the first `count` inputs of out [UNIT_OUTPUTS, stride], which are 8 or 16.
INLINED void dequantize_step(WeightFormat format, const Lanes *lanes, int step, Bf16 *out, size_t stride,
                             int count) {
    uint32_t pairs[4][UNIT_LANES];
    for (size_t lane = 0; lane < UNIT_LANES; lane++) {
        uint32_t words[MOST_STEP_WORDS], own[4], scales[] = {lanes->scales[0][lane], lanes->scales[1][lane]};
        UNROLLED for (int i = 0; i < step_words(format); i++) {
            words[i] = lanes->words[step * step_words(format) + i][lane];
        }
        dequantize(format, own, words, scales);
        UNROLLED for (int i = 0; i < 4; i++) pairs[i][lane] = own[i];
    }
    // Four lanes' pairs are eight neighbouring inputs.
    for (int half = 0; half < count / 8; half++) {
        for (int row = 0; row < UNIT_OUTPUTS; row++)
            memcpy(out + row * stride + 8 * half, &pairs[2 * half + row % 2][row / 2 * 4], 8 * sizeof *out);
    }
}

INLINED void dequantize_strip(WeightFormat format, const Linear *linear, int first_output, Bf16 *out,
                              size_t stride) {
    Lanes lanes = {0};
    for (int input = 0; input < linear->inputs; input += STEP_INPUTS) {
        int step = input % UNIT_INPUTS / STEP_INPUTS;
        if (step == 0) spread_words(format, &lanes, unit_at(format, linear, first_output, input));
        if (format_traits(format).scale_bytes && input % (1 << group_shift(linear)) == 0)
            spread_scales(format, &lanes, scale_at(format, linear, first_output, input));
        dequantize_step(format, &lanes, step, out + input, stride, MIN(STEP_INPUTS, linear->inputs - input));
    }
}

VECTORIZED void cpu_dequantize_strip(const Linear *linear, int first_output, Bf16 *out, size_t stride) {
#define FORMAT_DEQUANTIZE_STRIP(NAME, ...)                                                                   \
    if (linear->format == FORMAT_##NAME) dequantize_strip(FORMAT_##NAME, linear, first_output, out, stride);
    UNIT_FORMATS(FORMAT_DEQUANTIZE_STRIP)
}
