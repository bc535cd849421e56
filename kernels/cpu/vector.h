// Eight floats at a time, in the compiler's portable vector types, and the dot products built on them.
#pragma once

#include "kernels/formats/bf16.h"

// Vectors pass only between inlined functions, so no calling convention is at stake.
#pragma GCC diagnostic ignored "-Wpsabi"

// Compiles a hot function once more for AVX2; the loader picks the form that the machine can run.
// It does that before ThreadSanitizer is ready.
#if defined(__clang__) || defined(__SANITIZE_THREAD__)
#define VECTORIZED
#elif !defined(__x86_64__)
#define VECTORIZED __attribute__((optimize("fp-contract=fast")))
#elif __GNUC__ >= 12
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v3", "default"), optimize("fp-contract=fast")))
#else
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#endif

#define INLINED static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

enum { LANES = 8 };
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

INLINED Floats widen(const Bf16 *in) {
    return (Floats)((Words){in[0], in[1], in[2], in[3], in[4], in[5], in[6], in[7]} << 16);
}

// 12 sums, 3 inputs and a weight fill AVX2's 16 registers.
enum { TILE_ROWS = 3, TILE_COLUMNS = 4 };
typedef float TileRow __attribute__((vector_size(4 * TILE_COLUMNS), aligned(4), may_alias));

INLINED TileRow sum_halves(const Floats *vector) {
    Floats v = *vector;
    return (TileRow){v[0], v[1], v[2], v[3]} + (TileRow){v[4], v[5], v[6], v[7]};
}

// Adds up the lanes of each of four vectors, all in the same order.
INLINED TileRow sum_lanes(const Floats *vectors) {
    TileRow a = sum_halves(&vectors[0]), b = sum_halves(&vectors[1]);
    TileRow c = sum_halves(&vectors[2]), d = sum_halves(&vectors[3]);
    TileRow ab = (TileRow){a[0], a[1], b[0], b[1]} + (TileRow){a[2], a[3], b[2], b[3]};
    TileRow cd = (TileRow){c[0], c[1], d[0], d[1]} + (TileRow){c[2], c[3], d[2], d[3]};
    return (TileRow){ab[0], ab[2], cd[0], cd[2]} + (TileRow){ab[1], ab[3], cd[1], cd[3]};
}

// out[r][c] = in[r] . columns[c], for in [rows, size]. `rows` is a constant, so the sums stay in registers.
INLINED void dot_tile_of(TileRow *out, const float *in, int rows, const Bf16 *const *columns, size_t size) {
    Floats sums[TILE_ROWS][TILE_COLUMNS] = {0};
    for (size_t i = 0; i < size; i += LANES) {
        __builtin_prefetch(columns[0] + TILE_COLUMNS * (size + i)); // the next tile mostly follows in memory
        UNROLLED for (int c = 0; c < TILE_COLUMNS; c++) {
            Floats column = widen(columns[c] + i);
            UNROLLED for (int r = 0; r < rows; r++) {
                sums[r][c] += column * *(const Floats *)(in + r * size + i);
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) out[r] = sum_lanes(sums[r]);
}

// The same for any `rows` up to TILE_ROWS.
INLINED void dot_tile(TileRow *out, const float *in, int rows, const Bf16 *const *columns, size_t size) {
    _Static_assert(TILE_ROWS == 3, "each count has its case");
    if (rows == 1) dot_tile_of(out, in, 1, columns, size);
    if (rows == 2) dot_tile_of(out, in, 2, columns, size);
    if (rows >= 3) dot_tile_of(out, in, 3, columns, size);
}
