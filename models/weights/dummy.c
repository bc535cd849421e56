// Dummy weights in the quantised formats: random codes, scaled to the variance that dummy bf16 would have.
#include "models/weights/pieces.h"

// A byte of codes is (random & mask) | fixed.
static const struct {
    uint8_t mask, fixed;
    float rms; // of their values
} DUMMY_CODES[FORMAT_COUNT] = {
    [FORMAT_FP8] = {0x9f, 0x40, 13.5F}, // four binades, from 2 up
    [FORMAT_INT4] = {0xff, 0, 4.18F},
    [FORMAT_FP4] = {0xff, 0, 2.93F},
};

uint64_t slice_seed(const Slice *slice, uint64_t seed) {
    for (const char *letter = slice->name; *letter; letter++) seed = random_at(seed, (uint8_t)*letter);
    return random_at(seed, (uint64_t)slice->taken_rows.first + slice->taken_columns.first);
}

void piece_randomize(const Piece *piece, uint64_t seed) {
    const Weight *weight = piece->weight;
    const CodedRows *out = &piece->out;
    size_t row_bytes = weight_row_bytes(weight), groups = coded_groups(out);
    if (weight->role == ROLE_FLOATS) {
        memset(out->codes, 0, piece->rows.count * row_bytes);
        return;
    }
    WeightFormat format = weight_format(weight);
    uint32_t mask = DUMMY_CODES[format].mask * 0x01010101U, fixed = DUMMY_CODES[format].fixed * 0x01010101U;
    seed = slice_seed(piece->slice, seed);
    for (int row = 0; row < piece->rows.count; row++) {
        size_t at = row * out->step;
        uint32_t *words = (uint32_t *)(out->codes + at * row_bytes);
        uint64_t row_seed = random_at(seed, piece->rows.first + row);
        for (size_t i = 0; i < row_bytes / sizeof *words; i++) {
            uint32_t word = ((uint32_t)random_at(row_seed, i) & mask) | fixed;
            // In INT4, 0 becomes 8 so that the codes lie evenly around the zero point.
            if (out->zeros) word |= ~(word | word << 1 | word << 2 | word << 3) & 0x88888888;
            words[i] = word;
        }
        for (size_t i = 0; out->scales && i < groups; i++) out->scales[at * groups + i] = 1;
        if (out->zeros) memset(out->zeros + at * groups, 8, groups);
        out->row_scales[at] = weight->dummy_spread / sqrtf(3) / DUMMY_CODES[format].rms;
    }
}
