// Matrix products. One row is bound by reading the weights, many rows by multiplying.
#include "base/numbers.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector.h"

// One thread's task. Its inputs stay in the L2 cache while the weights stream past.
enum { PANEL_ROWS = 16 * TILE_ROWS, PANEL_COLUMNS = 16 * TILE_COLUMNS };

// fp8_to_float for eight values.
INLINED Floats widen_fp8(const Fp8 *in) {
    typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
    Words bits = {in[0], in[1], in[2], in[3], in[4], in[5], in[6], in[7]}, size = bits & FP8_NAN;
    Words normal = (size << 20) + ((127 - 7) << 23), is_subnormal = (Words)(size < 8);
    Words subnormal = (Words)(__builtin_convertvector((Integers)size, Floats) * 0x1p-9F);
    return (Floats)((normal & ~is_subnormal) | (subnormal & is_subnormal) | (Words)(size == FP8_NAN) |
                    (bits & FP8_SIGN) << 24);
}

// As dot_tile_of, with the given outputs of an FP8 matrix as the columns.
INLINED void dot_fp8_tile_of(TileRow *out, const float *in, int rows, const Linear *linear,
                             const size_t *outputs) {
    size_t size = linear->inputs, span = linear->fp8.span, spans = CEIL_DIV(size, span);
    Floats sums[TILE_ROWS][TILE_COLUMNS] = {0};
    for (size_t s = 0; s < spans; s++) {
        for (size_t i = s * span; i < MIN((s + 1) * span, size); i += LANES) {
            UNROLLED for (int c = 0; c < TILE_COLUMNS; c++) {
                Floats column = widen_fp8(linear->fp8.values + outputs[c] * size + i) *
                                linear->fp8.scales[scale_index(outputs[c], s, spans)];
                UNROLLED for (int r = 0; r < rows; r++) {
                    sums[r][c] += column * *(const Floats *)(in + r * size + i);
                }
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) out[r] = sum_lanes(sums[r]);
}

INLINED void dot_outputs(TileRow *out, const float *in, int rows, const Linear *linear,
                         const size_t *outputs) {
    if (linear->weight) {
        const Bf16 *weights[TILE_COLUMNS];
        for (int c = 0; c < TILE_COLUMNS; c++) weights[c] = linear->weight + outputs[c] * linear->inputs;
        dot_tile(out, in, rows, weights, linear->inputs);
        return;
    }
    if (rows == 1) dot_fp8_tile_of(out, in, 1, linear, outputs);
    if (rows == 2) dot_fp8_tile_of(out, in, 2, linear, outputs);
    if (rows >= 3) dot_fp8_tile_of(out, in, 3, linear, outputs);
}

// Fills a panel's columns, from `first` on, of out [rows, outputs].
VECTORIZED static void multiply_panel(float *out, const float *in, int rows, const Linear *linear,
                                      int first) {
    size_t inputs = linear->inputs, outputs = linear->outputs;
    for (size_t column = first; column < MIN((size_t)first + PANEL_COLUMNS, outputs);
         column += TILE_COLUMNS) {
        size_t columns = MIN(TILE_COLUMNS, outputs - column);
        size_t tile[TILE_COLUMNS];
        TileRow bias = {0};
        for (size_t c = 0; c < TILE_COLUMNS; c++) {
            tile[c] = column + MIN(c, columns - 1); // a tile over the edge repeats the last output
            if (linear->bias) bias[c] = bf16_to_float(linear->bias[tile[c]]);
        }
        for (int row = 0; row < rows; row += TILE_ROWS) {
            int tile_rows = MIN(TILE_ROWS, rows - row);
            TileRow sums[TILE_ROWS];
            dot_outputs(sums, in + row * inputs, tile_rows, linear, tile);
            for (int r = 0; r < tile_rows; r++) {
                TileRow sum = sums[r] + bias;
                for (size_t c = 0; c < columns; c++) out[(row + r) * outputs + column + c] = sum[c];
            }
        }
    }
}

// out [rows, outputs] = in . weight^T + bias
static void multiply(Device *device, float *out, const Bf16 *in, int rows, const Linear *linear) {
    size_t inputs = linear->inputs, outputs = linear->outputs;
    float *widened = ARRAY_RESERVE(&((Cpu *)device)->inputs, rows * inputs);
    for (size_t i = 0; i < rows * inputs; i += LANES) *(Floats *)(widened + i) = widen(in + i);

#pragma omp parallel for collapse(2) schedule(guided) num_threads(cpu_threads(device, rows *inputs *outputs))
    for (int row = 0; row < rows; row += PANEL_ROWS) {
        for (int column = 0; column < linear->outputs; column += PANEL_COLUMNS) {
            multiply_panel(out + row * outputs, widened + row * inputs, MIN(PANEL_ROWS, rows - row), linear,
                           column);
        }
    }
}

// The result is valid until the next product.
static const float *product(Device *device, const Bf16 *in, int rows, const Linear *linear) {
    float *sums = ARRAY_RESERVE(&((Cpu *)device)->sums, (size_t)rows * linear->outputs);
    multiply(device, sums, in, rows, linear);
    return sums;
}

void cpu_gemm(Device *device, Bf16 *out, const Bf16 *in, int rows, const Linear *linear) {
    const float *sums = product(device, in, rows, linear);
    size_t count = (size_t)rows * linear->outputs;
#pragma omp parallel for simd num_threads(cpu_threads(device, 4 * count))
    for (size_t i = 0; i < count; i++) out[i] = bf16_from_float(sums[i]);
}

void cpu_gemm_add_rmsnorm(Device *device, Residual *residual, const Bf16 *in, const Linear *linear,
                          const RmsNorm *norm) {
    cpu_gemm(device, residual->normed, in, residual->rows, linear);
    cpu_add_rmsnorm(device, residual, residual->normed, norm);
}

void cpu_gemm_normed(Device *device, Bf16 *out, const Residual *in, const Linear *linear) {
    cpu_gemm(device, out, in->normed, in->rows, linear);
}

void cpu_gemm_swiglu(Device *device, Bf16 *out, const Residual *in, const Linear *linear) {
    const float *sums = product(device, in->normed, in->rows, linear);
    size_t count = (size_t)in->rows * linear->outputs / 2;
#pragma omp parallel for num_threads(cpu_threads(device, 32 * count))
    for (size_t i = 0; i < count; i++) {
        float gate = sums[2 * i], up = sums[2 * i + 1];
        out[i] = bf16_from_float(gate / (1 + expf(-gate)) * up);
    }
}

void cpu_gemm_logits(Device *device, float *out, const Residual *in, const Linear *linear) {
    Linear unbiased = *linear;
    unbiased.bias = NULL;
    multiply(device, out, in->normed, in->rows, &unbiased);
}
