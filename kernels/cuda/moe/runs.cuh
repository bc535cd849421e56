// One warp's product of a single row's inputs with a run of an expert's weights: 16 outputs, and 256 bytes of
// each. The weights land in shared memory, so that they need neither registers nor L1 on their way.
#pragma once

#include "kernels/cuda/gemm/formats.cuh"
#include "kernels/cuda/gemm/moe.cuh"

constexpr int OUTPUTS = 16, RUN_CHUNKS = 16, RUN_BYTES = RUN_CHUNKS * sizeof(uint4);

inline int runs_of(const Linear &linear) {
    return CEIL_DIV(linear.inputs * (linear.weight ? sizeof(Bf16) : sizeof(Fp8)), RUN_BYTES);
}

// What is known of it before routing. With no weights it gives zeros. FP8 is not ragged.
struct Run {
    const char *weights; // the first expert's, or the shared one's
    int row_bytes, output;
    uint16_t number;      // within its tile of that matrix
    uint16_t first_input; // in chunks, as is their count
    uint8_t input_count, outputs;
    uint8_t place; // among the row's choices
    bool is_fp8;

    // The matrix's inputs start at `offset`.
    static __device__ Run of(const Linear &linear, int tile, int number, int place, int offset) {
        const int shift = !!linear.weight, row_bytes = linear.inputs << shift,
                  input = number * RUN_BYTES >> shift, output = tile * OUTPUTS;
        if (input >= linear.inputs) return {};
        const char *weights = linear.weight ? (const char *)linear.weight : (const char *)linear.fp8.values;
        return {weights + (size_t)output * row_bytes + number * RUN_BYTES,
                row_bytes,
                output,
                (uint16_t)number,
                uint16_t((offset + input) / CHUNK),
                uint8_t(min(linear.inputs - input, RUN_BYTES >> shift) / CHUNK),
                (uint8_t)min(linear.outputs - output, OUTPUTS),
                (uint8_t)place,
                !linear.weight};
    }

    __device__ Run of_lane(int lane) const {
        Run run;
        uint32_t words[sizeof run / sizeof(uint32_t)];
        memcpy(words, this, sizeof run);
#pragma unroll
        for (uint32_t &word : words) word = __shfl_sync(ALL_LANES, word, lane);
        memcpy(&run, words, sizeof run);
        return run;
    }
};

// One warp's shared memory. The whole warp calls both functions, in turn.
struct Landing {
    // The expert is as a Choice numbers it. What lies past the matrix's edges becomes zeros.
    __device__ void start_copies(const Run &run, const Matrices &matrices, int expert) {
        const int half = lane_id() / 16, own = lane_id() % 16;
        __syncwarp();
        if (!run.weights) return;
        const ptrdiff_t skipped = expert == matrices.held_count ? 0 : expert * matrices.weight_stride;
        const char *from =
            run.weights + skipped * (run.is_fp8 ? 1 : 2) + half * run.row_bytes + own * sizeof(uint4);
        const bool is_inside = (run.is_fp8 ? 2 * own : own) < run.input_count;
#pragma unroll
        for (int i = 0; i < OUTPUTS; i += 2)
            cp_async_16(at(half, own) + i * RUN_CHUNKS, from + i * run.row_bytes,
                        is_inside && i / 8 * 8 < run.outputs, Reuse::NONE);
        if (run.is_fp8) {
            const Linear linear = matrices.of(expert);
            const int input = min(run.number * RUN_BYTES + half * FP8_RUN, linear.inputs - 1);
            cp_async_4(&scales[half][own], scale_of(linear, run.output + own, input), own < run.outputs);
        }
        cp_async_commit();
    }

    // Given each lane's chunk of the inputs, the sums of outputs lane / 4 and 8 more.
    __device__ float2 multiply(const Run &run, uint4 input) {
        if (!run.weights) return {};
        const int own = lane_id() / 4, quarter = lane_id() % 4;
        inputs[lane_id()] = run.is_fp8 ? grown(input) : input;
        cp_async_wait<0>();
        __syncwarp();
        float sums[2][4] = {};
        auto weights = [&](int step, int half) { return *at(own + 8 * half, 4 * step + quarter); };
        if (run.is_fp8) {
#pragma unroll
            for (int i = 0; i < RUN_CHUNKS / 2; i++) {
                auto shrunk = [&](int half) {
                    return widen_fp8(half_of(weights(i / 2, half), i % 2),
                                     [](uint32_t pair) { return pair; });
                };
                add(sums[i / 4], shrunk(0), shrunk(1), inputs[i / 2 * 8 + 2 * quarter + i % 2]);
            }
        } else {
#pragma unroll
            for (int i = 0; i < RUN_CHUNKS / 4; i++)
                add(sums[i % 2], weights(i, 0), weights(i, 1), inputs[4 * i + quarter]);
        }
        auto scaled = [&](float sum, int part, int half) {
            return sum * (run.is_fp8 ? FP8_SHRINK / INPUT_GROWTH * scales[part][own + 8 * half] : 1);
        };
        return {scaled(sums[0][0], 0, 0) + scaled(sums[1][0], 1, 0),
                scaled(sums[0][2], 0, 1) + scaled(sums[1][2], 1, 1)};
    }

  private:
    // FP8 weights reach the tensor cores unscaled, and FP8_SHRINK times too small. Their inputs make up for
    // so much of that, which keeps the sums from underflowing, and the sums for the rest.
    static constexpr float INPUT_GROWTH = 0x1p80F;
    uint4 chunks[OUTPUTS][RUN_CHUNKS], inputs[WARP];
    float scales[RUN_BYTES / FP8_RUN][OUTPUTS];

    // Odd rows swap the halves of each 128 bytes, and so their banks.
    __device__ uint4 *at(int row, int chunk) {
        return &chunks[row][chunk ^ row % 2 * 4];
    }

    static __device__ uint4 grown(uint4 x) {
        auto of = [](uint32_t pair) { return mul_bf16x2(pair, pack(INPUT_GROWTH, INPUT_GROWTH)); };
        return {of(x.x), of(x.y), of(x.z), of(x.w)};
    }

    // The order of the inputs within a product does not matter, so a lane takes whole chunks.
    static __device__ void add(float (&sum)[4], uint4 upper, uint4 lower, uint4 x) {
        mma(sum, {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
        mma(sum, {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
    }
};
