// Brings weights into their format's layout, a strip at a time.
#include "kernels/cpu/cpu.h"

// Returns whether any of its rows is lossy.
SHARED_INLINE bool repack_strip_as(WeightFormat format, Linear matrix, WeightRows source, int first_row) {
    matrix.format = format; // a constant, and both are copies, so that no store seems to change them
    const Linear *linear = &matrix;
    const WeightRows *rows = &source;
    float peaks[UNIT_OUTPUTS];
    bool is_lossy = false;
    for (int i = 0, row = first_row; i < UNIT_OUTPUTS; i++, row++) {
        bool exists = row < rows->count;
        float peak = peaks[i] = exists ? float_from_bits(row_peak_bits(linear, rows, row, 0, 1)) : 1;
        is_lossy |= exists && row_is_lossy(peak, row_census(linear, rows, row, peak, 0, 1));
        repack_row_scale(linear, rows, row, peak);
        for (int group = 0; linear->scales && group < linear_groups(linear); group++)
            repack_scale(linear, rows, row, group, peak);
    }
    for (int input = 0; input < linear_units(linear) * UNIT_INPUTS; input += STEP_INPUTS) {
        for (int lane = 0; lane < UNIT_LANES; lane++)
            repack_step(linear, rows, first_row, input, lane, peaks);
    }
    return is_lossy;
}

static bool repack_strip(const Linear *linear, const WeightRows *rows, int first_row) {
#define FORMAT_REPACK_STRIP(NAME, ...)                                                                       \
    if (linear->format == FORMAT_##NAME) return repack_strip_as(FORMAT_##NAME, *linear, *rows, first_row);
    UNIT_FORMATS(FORMAT_REPACK_STRIP)
    return false;
}

void cpu_repack(Device *device, const Linear *linear, const WeightRows *rows) {
    bool is_lossy = false;
#pragma omp parallel for reduction(||                                                                        \
                                   : is_lossy)                                                               \
    num_threads(cpu_threads(device, (size_t)8 * rows->count * linear->inputs))
    for (int row = 0; row < rows->count; row += UNIT_OUTPUTS) is_lossy |= repack_strip(linear, rows, row);
    if (is_lossy && rows->is_lossy) *rows->is_lossy = 1;
}
