// The tiled GEMM for any GPU, dense or grouped: a block multiplies up to TOKENS gathered rows by one tile of
// outputs after another. With few rows it is bound by reading the weights, and with many by the tensor cores.
#pragma once

#include "kernels/cuda/gemm/mma_loop.cuh"
#include "kernels/cuda/gemm/tile_epilogue.cuh"

constexpr int SM80_TILE_STRIPS = 2,
              SM80_TILE_THREADS = SM80_TILE_OUTPUTS / (SM80_TILE_STRIPS * UNIT_OUTPUTS) * WARP;

// It may take all that sm_86 allows, so its kernels may have no __shared__ variable.
template <WeightFormat FORMAT, int TOKENS>
struct Sm80TileBlock {
    static constexpr int STAGES = TOKENS == WIDE_TILE ? 3 : 4;
    static constexpr int STAGE_BYTES =
        TOKENS * sizeof(uint4[UNIT_CHUNKS]) + SM80_TILE_OUTPUTS / UNIT_OUTPUTS * STAGED_UNIT_BYTES<FORMAT>;
    TileRow rows[TOKENS];
    char ring[STAGES * STAGE_BYTES];

    static Grid grid(int blocks) {
        static_assert(sizeof(Sm80TileBlock) <= PORTABLE_SHARED_BYTES, "every GPU has room for it");
        return {blocks, SM80_TILE_THREADS, sizeof(Sm80TileBlock)};
    }
};

// The weights are asked for before the PDL wait. After that, place(token) gives each TileRow.
template <WeightFormat FORMAT, int TOKENS, bool IS_DENSE, typename Place>
__device__ void multiply_tiles(const TileTask &task, Place place) {
    using Block = Sm80TileBlock<FORMAT, TOKENS>;
    using Loop = MmaLoop<FORMAT, TOKENS, TOKENS / 2, SM80_TILE_STRIPS, 1>;
    Block &block = shared_as<Block>();
    auto row = [&](int token) {
        return (const Bf16 *)task.in + (size_t)block.rows[token].first_chunk * CHUNK;
    };
#pragma unroll 1
    for (int output = task.first_output; output < task.end_output; output += SM80_TILE_OUTPUTS) {
        const Loop loop({block.ring, Block::STAGES, Block::STAGE_BYTES, 1, TOKENS}, task.linear, task.tokens,
                        output, task.first_unit, task.end_unit);
        loop.fetch_first_weights();
        if (output == task.first_output) {
            pdl_wait();
            if (threadIdx.x < task.tokens) block.rows[threadIdx.x] = place(threadIdx.x);
            __syncthreads();
        }
        loop.fetch_first_tokens(row);
        typename Loop::Accumulators accumulators = {};
        loop.run(accumulators, row);
        store_tile<IS_DENSE>(task, block.rows, accumulators, output + loop.warp_output);
        __syncthreads();
    }
}

// A block a task.
template <WeightFormat FORMAT, int TOKENS, typename Tasks>
__global__ __launch_bounds__(SM80_TILE_THREADS, 2) void tiled_gemm_sm80(const __grid_constant__ Tasks tasks) {
    pdl_launch_dependents();
    if (!Tasks::ARE_DENSE) pdl_wait();
    const TileTask task = tasks.task(blockIdx.x);
    if (task.tokens == 0 || task.first_output >= task.end_output) return;
    multiply_tiles<FORMAT, TOKENS, Tasks::ARE_DENSE>(task,
                                                     [&](int token) { return tasks.row(blockIdx.x, token); });
}

template <int TOKENS, typename Tasks>
void launch_tiled_sm80(CudaDevice *device, WeightFormat format, const Tasks &tasks) {
    with_format(format, [&](auto constant) {
        constexpr WeightFormat FORMAT = decltype(constant)::value;
        if constexpr (!Tasks::ARE_DENSE || FORMAT != FORMAT_BF16) // cuBLASLt takes that
            launch<tiled_gemm_sm80<FORMAT, TOKENS, Tasks>>(
                device, Sm80TileBlock<FORMAT, TOKENS>::grid(tasks.count), tasks);
    });
}
