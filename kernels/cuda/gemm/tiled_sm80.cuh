// A block's product of up to TOKENS gathered rows with a matrix in either format, through a ring of copies.
// With few rows it is bound by reading the weights, and with many by L2 and the tensor cores.
//
// The block takes TILE_OUTPUTS at a time. Each warp has a quarter of them, on the tensor cores' 16-row side,
// and all the tokens. A lane ends with four neighbouring outputs of some tokens, which it stores from its
// registers while the ring fills with the next tile.
#pragma once

#include "kernels/cuda/gemm/formats.cuh"
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/shared_rows.cuh"

constexpr int TILE_OUTPUTS = 128, TILE_THREADS = 4 * WARP;
constexpr int NARROW_TILE = FEWEST_LISTED, WIDE_TILE = 128; // tokens
constexpr int BOX_CHUNKS = 8, BOX_INPUTS = BOX_CHUNKS * CHUNK;

struct TileTask {
    Epilogue epilogue; // not ADD_NORM
    void *out;
    const Bf16 *in;
    int tokens;
    Linear linear;
    int first_output, end_output;
    int first_input, end_input; // the first is a multiple of FP8_RUN
    bool is_alone;              // no other task reads its weights
    int expert;                 // as Matrices number them
};

// Where one token's row lies in `out` and `in`.
struct alignas(16) TileRow {
    size_t first_result; // as store_four counts
    uint32_t first_chunk;
    float scale; // of its sums
};

// A lane's sums of the four outputs from `output` on: sums[m][.][2 * half + .] are those of 2 * half + m.
template <int N>
__device__ void store_tile(const TileTask &task, const TileRow *rows, const float (&sums)[2][N][4],
                           int output) {
    const int outputs = task.linear.outputs, first = lane_id() % 4 * 2, tokens_left = task.tokens - first;
    if (output >= outputs) return;
    void *const out = task.out;
    const uint2 bias = task.linear.bias ? *(const uint2 *)(task.linear.bias + output) : uint2{};
    const float2 low = unpack(bias.x), high = unpack(bias.y);
    auto store = [&](auto epilogue) {
#pragma unroll
        for (int i = 0; i < 2 * N; i++) {
            const int n = i / 2, odd = i % 2;
            if (8 * n + odd >= tokens_left) continue;
            const TileRow row = rows[first + 8 * n + odd];
            store_four<decltype(epilogue)::value>(
                out, row.first_result + output, output, outputs,
                {sums[0][n][odd] * row.scale + low.x, sums[1][n][odd] * row.scale + low.y,
                 sums[0][n][2 + odd] * row.scale + high.x, sums[1][n][2 + odd] * row.scale + high.y});
        }
    };
    if (task.epilogue == Epilogue::STORE) return store(std::integral_constant<Epilogue, Epilogue::STORE>());
    if (task.epilogue == Epilogue::SWIGLU) return store(std::integral_constant<Epilogue, Epilogue::SWIGLU>());
    store(std::integral_constant<Epilogue, Epilogue::STORE_FP32>());
}

// A stage has BOX_CHUNKS of each row of weights. A ragged FP8 matrix is widened on its way there.
template <int TOKENS, bool IS_FP8>
struct TileRing {
    static constexpr int BOXES = 1 + IS_FP8, STAGES = (TOKENS == WIDE_TILE ? 3 : 4) - IS_FP8;
    uint4 weights[STAGES][TILE_OUTPUTS][BOX_CHUNKS];
    SharedRows<BOX_INPUTS, TOKENS> tokens[STAGES][BOXES];
    float scales[IS_FP8 ? STAGES : 1][TILE_OUTPUTS];

    // Lanes read every fourth row, either a column of eight chunks or two rows of four.
    __device__ uint4 *weights_at(int stage, int row, int chunk) {
        return &weights[stage][row][chunk ^ ((row & 4) | row / 8 % 4)];
    }
};

// At 128 tokens it takes all 99 KiB that sm_86 allows, so its kernels may have no __shared__ variable.
template <int TOKENS>
struct TileBlock {
    union {
        TileRing<TOKENS, false> bf16;
        TileRing<TOKENS, true> fp8;
    };
    TileRow rows[TOKENS];
};

template <int TOKENS, bool IS_FP8>
struct Tiler {
    using Ring = TileRing<TOKENS, IS_FP8>;
    static constexpr int STAGES = Ring::STAGES, STEP = Ring::BOXES * BOX_INPUTS;
    static constexpr int ROWS_AT_ONCE = TILE_THREADS / BOX_CHUNKS; // in copying
    static constexpr int GROUP = TOKENS == WIDE_TILE ? 32 : 16;    // tokens that are skipped together
    const TileTask &task;
    Ring &ring;
    TileRow *rows;
    using Sums = float[2][TOKENS / 8][4];

    struct Step {
        int output, input, stage;
    };

    static __device__ int next(int stage) {
        return stage + 1 == STAGES ? 0 : stage + 1;
    }

    __device__ void advance(Step &step) const {
        step.stage = next(step.stage);
        if ((step.input += STEP) >= task.end_input)
            step.output += TILE_OUTPUTS, step.input = task.first_input;
    }

    __device__ void fetch_weights(Step step) {
        if (step.output >= task.end_output) return;
        const Linear &linear = task.linear;
        const int chunk = threadIdx.x % BOX_CHUNKS, first = threadIdx.x / BOX_CHUNKS,
                  input = step.input + chunk * (STEP / BOX_CHUNKS);
        const int rows_left = input < linear.inputs ? linear.outputs - step.output - first : 0;
        if (!IS_FP8 && !linear.weight) {
#pragma unroll 4
            for (int row = first; row < TILE_OUTPUTS; row += ROWS_AT_ONCE)
                *ring.weights_at(step.stage, row, chunk) =
                    row - first < rows_left ? widened_chunk(linear, step.output + row, input) : uint4{};
            return;
        }
        const size_t at = (size_t)(step.output + first) * linear.inputs + input;
        const char *from =
            IS_FP8 ? (const char *)(linear.fp8.values + at) : (const char *)(linear.weight + at);
        const int stride = ROWS_AT_ONCE * linear.inputs * (IS_FP8 ? sizeof(Fp8) : sizeof(Bf16));
#pragma unroll
        for (int i = 0; i < TILE_OUTPUTS; i += ROWS_AT_ONCE, from += stride)
            cp_async_16(ring.weights_at(step.stage, first + i, chunk), from, i < rows_left,
                        TOKENS == WIDE_TILE ? Reuse::LIKELY : Reuse::NONE);
        const int own = step.output + threadIdx.x;
        if (IS_FP8)
            cp_async_4(&ring.scales[step.stage][threadIdx.x], scale_of(linear, own, step.input),
                       own < linear.outputs);
    }

    // What the other rows hold spoils only sums that are not stored.
    __device__ void fetch_tokens(Step step) {
        const int chunk = threadIdx.x % BOX_CHUNKS, count = step.output < task.end_output ? task.tokens : 0;
#pragma unroll
        for (int i = 0; i < TOKENS; i += ROWS_AT_ONCE) {
            const int row = i + threadIdx.x / BOX_CHUNKS;
            if (row >= count) continue;
#pragma unroll
            for (int box = 0; box < Ring::BOXES; box++) {
                const int input = step.input + box * BOX_INPUTS + chunk * CHUNK;
                cp_async_16(ring.tokens[step.stage][box].at(row, chunk),
                            task.in + (size_t)rows[row].first_chunk * CHUNK + input,
                            input < task.linear.inputs);
            }
        }
        cp_async_commit();
    }

    // Row r of the tensor cores' operand m is the warp's output r % 8 * 4 + r / 8 * 2 + m.
    __device__ void load_operands(uint4 (&operands)[4], int m, int stage, int box) {
        const int lane = lane_id(), first = WARP * warp_id() + m;
#pragma unroll
        for (int k = 0; k < 4; k += 2) {
            if constexpr (IS_FP8) {
                auto eight = [&](int row) {
                    return widen_fp8(half_of(*ring.weights_at(stage, row, 4 * box + lane % 4), k / 2),
                                     WeightScale(ring.scales[stage][row]));
                };
                const uint4 upper = eight(first + lane / 4 * 4), lower = eight(first + lane / 4 * 4 + 2);
                operands[k] = {upper.x, lower.x, upper.y, lower.y};
                operands[k + 1] = {upper.z, lower.z, upper.w, lower.w};
            } else {
                const int row = first + lane % 8 * 4 + lane / 8 % 2 * 2;
                operands[k] = ldmatrix(ring.weights_at(stage, row, 2 * k + lane / 16));
                operands[k + 1] = ldmatrix(ring.weights_at(stage, row, 2 * k + 2 + lane / 16));
            }
        }
    }

    // In FP8 a lane has 16 neighbouring inputs of both sides, as in warp_product.cuh.
    __device__ void multiply_box(Sums &sums, int stage, int box) {
        const int lane = lane_id();
        auto &tokens = ring.tokens[stage][box];
        uint4 operands[2][4];
        load_operands(operands[0], 0, stage, box);
        load_operands(operands[1], 1, stage, box);
#pragma unroll
        for (int first = 0; first < TOKENS; first += GROUP) {
            if (first > 0 && first >= task.tokens) continue;
#pragma unroll
            for (int i = 0; i < 2 * GROUP / 8; i++) {
                const int half = i / (GROUP / 8), n = first / 8 + i % (GROUP / 8);
                const uint4 x = IS_FP8 ? *tokens.at(8 * n + lane / 4, lane % 4 * 2 + half)
                                       : ldmatrix(tokens.at(8 * n + lane % 8, 4 * half + lane / 8));
#pragma unroll
                for (int m = 0; m < 2; m++) mma(sums[m][n], operands[m][2 * half], x.x, x.y);
#pragma unroll
                for (int m = 0; m < 2; m++) mma(sums[m][n], operands[m][2 * half + 1], x.z, x.w);
            }
        }
    }

    template <typename Place>
    __device__ void run(Place place) {
        const Step start = {task.first_output, task.first_input, 0};
        Step ahead = start;
#pragma unroll 1
        for (int i = 1; i < STAGES; i++, advance(ahead)) fetch_weights(ahead);
        pdl_wait();
        if (threadIdx.x < task.tokens) rows[threadIdx.x] = place(threadIdx.x);
        __syncthreads();
        ahead = start;
#pragma unroll 1
        for (int i = 1; i < STAGES; i++, advance(ahead)) fetch_tokens(ahead);
#pragma unroll 1
        for (int output = task.first_output, stage = 0; output < task.end_output; output += TILE_OUTPUTS) {
            Sums sums = {};
#pragma unroll 1
            for (int input = task.first_input; input < task.end_input;
                 input += STEP, advance(ahead), stage = next(stage)) {
                cp_async_wait<STAGES - 2>();
                __syncthreads();
                fetch_weights(ahead);
                fetch_tokens(ahead);
#pragma unroll 1
                for (int box = 0; box < Ring::BOXES; box++) multiply_box(sums, stage, box);
            }
            store_tile(task, rows, sums, output + threadIdx.x / 4 * 4);
        }
    }
};

// The weights are asked for before it waits for its inputs. After that, place(token) gives each TileRow.
template <int TOKENS, typename Place>
__device__ void multiply_tiles(const TileTask &task, Place place) {
    TileBlock<TOKENS> &block = shared_as<TileBlock<TOKENS>>();
    if (format_of(task.linear) == Format::FP8) {
        Tiler<TOKENS, true>{task, block.fp8, block.rows}.run(place);
    } else {
        Tiler<TOKENS, false>{task, block.bf16, block.rows}.run(place);
    }
}

template <int TOKENS>
Grid tile_grid(int blocks) {
    return {blocks, TILE_THREADS, sizeof(TileBlock<TOKENS>)};
}
