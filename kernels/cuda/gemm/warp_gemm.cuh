// One warp's product of a few rows of weights with a few tokens, over a run of inputs.
//
// Weights go straight to registers. They take the tensor cores' 16-row side, and tokens their 8-column side.
// The order of the inputs within a product does not matter, so a lane takes whole chunks of both.
#pragma once

#include "kernels/cuda/gemm/formats.cuh"

// A lane's inputs come in stretches of this many: what one load of weights brings.
template <Format FORMAT>
constexpr int STRETCH = FORMAT == Format::FP8 ? FP8_CHUNK : CHUNK;

// Chunks of every eighth row of a matrix. Those past its edges are zeros.
template <int ROWS, int DEPTH, int LENGTH = CHUNK>
struct Fragments {
    uint4 chunks[DEPTH][ROWS];

    // `own` is this lane's first chunk, and the counts start there.
    template <bool IS_WEIGHT>
    __device__ void load(const Bf16 *own, int width, int rows_left, int columns_left) {
#pragma unroll
        for (int i = 0; i < DEPTH * ROWS; i++) {
            const int row = i % ROWS * 8, first = i / ROWS * CHUNK,
                      column = first / LENGTH * 4 * LENGTH + first % LENGTH;
            const Bf16 *from = own + row * width + column;
            uint4 &v = chunks[i / ROWS][i % ROWS] = {};
            if (row >= rows_left || column >= columns_left) continue;
            v = IS_WEIGHT ? load_streaming(from) : *(const uint4 *)from;
        }
    }
};

template <Format FORMAT, int ROWS, int DEPTH>
struct WeightFragments : Fragments<ROWS, DEPTH> {
    __device__ void load_weights(const Linear &linear, int inputs, int output, int input) {
        if constexpr (FORMAT == Format::BF16) {
            this->template load<true>(linear.weight + (size_t)output * inputs + input, inputs,
                                      linear.outputs - output, inputs - input);
        } else {
#pragma unroll
            for (int i = 0; i < DEPTH * ROWS; i++) {
                const int row = output + i % ROWS * 8, column = input + i / ROWS * 4 * CHUNK;
                this->chunks[i / ROWS][i % ROWS] =
                    row < linear.outputs && column < inputs ? widened_chunk(linear, row, column) : uint4{};
            }
        }
    }

    __device__ uint4 chunk(int depth, int row) const {
        return this->chunks[depth][row];
    }
};

// These stay in 8 bits until they are used, so that nothing waits for a load before then.
template <int ROWS, int DEPTH>
struct WeightFragments<Format::FP8, ROWS, DEPTH> {
    static constexpr int SCALED_DEPTH = FP8_RUN / (4 * CHUNK);
    Fragments<ROWS, DEPTH / 2> pairs; // as if each two weights were one bf16
    float scales[DEPTH / SCALED_DEPTH][ROWS];

    __device__ void load_weights(const Linear &linear, int inputs, int output, int input) {
        const Fp8 *own = linear.fp8.values + (size_t)output * inputs + input;
        pairs.template load<true>((const Bf16 *)own, inputs / 2, linear.outputs - output,
                                  (inputs - input) / 2);
#pragma unroll
        for (int i = 0; i < DEPTH / SCALED_DEPTH * ROWS; i++) {
            scales[i / ROWS][i % ROWS] = *scale_of(linear, min(output + i % ROWS * 8, linear.outputs - 1),
                                                   min(input + i / ROWS * FP8_RUN, inputs - 1));
        }
    }

    __device__ uint4 chunk(int depth, int row) const {
        return widen_fp8(half_of(pairs.chunks[depth / 2][row], depth % 2),
                         WeightScale(scales[depth / SCALED_DEPTH][row]));
    }
};

// The inputs that a warp covers at once. The fewer its outputs, the more fit its registers.
template <int OUTPUTS>
constexpr int WARP_RUN = 4096 / OUTPUTS;

template <Format FORMAT, int TOKENS, int OUTPUTS>
struct WarpProduct {
    static constexpr int TOKEN_TILES = TOKENS / 8, OUTPUT_TILES = OUTPUTS / 16,
                         DEPTH = WARP_RUN<OUTPUTS> / (4 * CHUNK);
    using Sums = float[OUTPUT_TILES][TOKEN_TILES][4]; // laid out as in mma
    WeightFragments<FORMAT, OUTPUTS / 8, DEPTH> weights;
    Fragments<TOKEN_TILES, DEPTH, STRETCH<FORMAT>> tokens;

    // This lane's first output and token are lane / 4 on from the warp's, and its first input this far.
    static __device__ int lane_input() {
        return lane_id() % 4 * STRETCH<FORMAT>;
    }

    __device__ void load_tokens(const Bf16 *in, int count, int inputs, int token, int input) {
        tokens.template load<false>(in + token * inputs + input, inputs, count - token, inputs - input);
    }

    __device__ void add_to(Sums &sums) const {
#pragma unroll
        for (int i = 0; i < DEPTH * OUTPUT_TILES * TOKEN_TILES; i++) {
            const int n = i % TOKEN_TILES, m = i / TOKEN_TILES % OUTPUT_TILES,
                      depth = i / TOKEN_TILES / OUTPUT_TILES;
            const uint4 upper = weights.chunk(depth, 2 * m), lower = weights.chunk(depth, 2 * m + 1),
                        x = tokens.chunks[depth][n];
            mma(sums[m][n], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
            mma(sums[m][n], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
        }
    }
};
