#include "tests/gpu/emulator/tensor_cores.h"

#define UNROLLED _Pragma("GCC unroll 16")

namespace emulator {

template <typename Operands>
static Operands &lane_of(Operands *const *lanes, int i) {
    if (!lanes[i]) fail("a lane has ended before a matrix instruction");
    return *lanes[i];
}

template <bool TRANSPOSED>
void ldmatrix(MatrixLoad *const *lanes) {
    uint16_t matrices[4][8][8];
    for (int i = 0; i < LANES; i++) {
        if ((uintptr_t)lane_of(lanes, i).row % sizeof(uint4)) fail("a row of a matrix is not aligned");
        memcpy(matrices[i / 8][i % 8], lanes[i]->row, sizeof(uint4));
    }
    for (int i = 0; i < LANES; i++) {
        UNROLLED for (int j = 0; j < 8; j++) {
            const int row = i / 4, column = i % 4 * 2 + j % 2;
            ((uint16_t *)&lanes[i]->result)[j] =
                TRANSPOSED ? matrices[j / 2][column][row] : matrices[j / 2][row][column];
        }
    }
}

template void ldmatrix<false>(MatrixLoad *const *);
template void ldmatrix<true>(MatrixLoad *const *);

template <bool IS_FP16>
void mma(MatrixProduct *const *lanes) {
    typedef float Row __attribute__((vector_size(8 * sizeof(float))));
    auto half = [](uint32_t pair, int which) {
        return IS_FP16 ? fp16_to_float(pair >> 16 * which)
                       : __uint_as_float(which ? pair & 0xffff0000 : pair << 16);
    };
    float a[16][16];
    Row b[16], sums[16] = {};
    for (int i = 0; i < LANES; i++) {
        const MatrixProduct &lane = lane_of(lanes, i);
        const int group = i / 4, pair = i % 4 * 2;
        UNROLLED for (int j = 0; j < 8; j++) a[group + j / 2 % 2 * 8][pair + j % 2 + j / 4 * 8] =
            half(lane.a[j / 2], j % 2);
        UNROLLED for (int j = 0; j < 4; j++) b[pair + j % 2 + j / 2 * 8][group] = half(lane.b[j / 2], j % 2);
    }
    for (int row = 0; row < 16; row++) {
        UNROLLED for (int k = 0; k < 16; k++) sums[row] += a[row][k] * b[k];
    }
    for (int i = 0; i < LANES; i++) {
        UNROLLED for (int j = 0; j < 4; j++) lanes[i]->sum[j] += sums[i / 4 + j / 2 * 8][i % 4 * 2 + j % 2];
    }
}

template void mma<false>(MatrixProduct *const *);
template void mma<true>(MatrixProduct *const *);

} // namespace emulator
