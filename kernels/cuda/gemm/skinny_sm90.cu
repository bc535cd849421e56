// The sm_90a form of the product of few rows. Bound by reading the weights.
//
// Weights take wgmma's fixed side of 64 rows, and tokens the side that can be narrow. A cluster takes every
// so-many-th tile of weight rows. So that small matrices fill the GPU too, the inputs are cut into parts:
// - By folding: a tile has 64 / fold rows, and a product takes `fold` runs of each row and of each token.
//   Only the sums in which the same runs meet are kept.
// - By splitting them among the cluster's blocks. Each then adds up and finishes a share of the outputs.
//
// Every tile reads all the tokens from L2. Where they are many and the matrix is large, a block therefore
// stacks two tiles, which share them.
//
// A block's ring of copies fills with weights before it waits for its inputs. Two blocks fit a
// multiprocessor, so while one kernel hands over to the next, a third already keeps the memory busy.
//
// FP8 weights take the same way, in runs twice as long, and each warp widens its 16 rows in registers.
#include "kernels/cuda/gemm/formats.cuh"
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/sm90.cuh"

constexpr int TILE = 64, MOST_PARTS = 8;
constexpr int NARROWEST = 8; // columns of a product
constexpr int BOXES = 2;     // of weights in a stage
constexpr int MOST_STAGES = 6;
constexpr int THREADS = WARPGROUP + 2 * WARP; // one warp copies the weights, and one the tokens

// The inputs in a row of a box of weights.
static __host__ __device__ constexpr int run_length(bool is_fp8) {
    return is_fp8 ? FP8_RUN : BOX_WIDTH;
}

template <int TOKENS_, bool IS_FP8_, int STACK_ = 1>
struct HopperBlock {
    static constexpr bool IS_FP8 = IS_FP8_;
    static constexpr int TOKENS = TOKENS_, STACK = STACK_, RUN = run_length(IS_FP8);
    static constexpr int RUNS = BOXES / STACK; // in a stage
    using Sums = float[STACK][TOKENS / 8][4];
    struct Stage {
        Box<TILE> weights[BOXES];
        Box<TOKENS> inputs[RUNS][RUN / BOX_WIDTH];
    };
    float weight_scales[IS_FP8 ? MOST_STAGES : 1][BOXES][IS_FP8 ? TILE : 1];
    alignas(16) float sums[TOKENS * TILE]; // [parts, TOKENS, TILE / parts]
    float scales[TOKENS];
    Mbarrier filled[MOST_STAGES], emptied[MOST_STAGES];
    Mbarrier sums_arrived, sums_read;
    Stage stages[1]; // as many as the launch makes room for
};

struct HopperJob {
    CUtensorMap weights, inputs;
    FewRows rows;
    int fold, split, stages;
    int working_blocks; // the rest only hold their places
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// One block's work, and a warp's place in its ring.
struct Share {
    int part; // in the cluster
    int first_output, output_stride, first_input, end_input, step;
    int stages, stage = 0, phase = 0;

    __device__ Share(const HopperJob &job, int stage_rows, int stage_inputs)
        : part(blockIdx.x & (job.split - 1)), step(stage_inputs * job.fold), stages(job.stages) {
        const int shift = log_2(job.split), height = stage_rows >> log_2(job.fold);
        const int steps = (job.rows.linear.inputs + step - 1) >> log_2(step);
        first_output = (blockIdx.x >> shift) * height;
        output_stride = (job.working_blocks >> shift) * height;
        first_input = (steps * part >> shift) * step;
        end_input = (steps * (part + 1) >> shift) * step;
    }

    __device__ void advance() {
        if (++stage == stages) stage = 0, phase++;
    }
};

// The whole warp calls it.
static __device__ void copy_scales(float (&scales)[BOXES][TILE], const HopperJob &job, int tile, int input) {
    const Linear &linear = job.rows.linear;
#pragma unroll
    for (int i = 0; i < BOXES * TILE; i += WARP) {
        const int box = i / TILE, row = i % TILE + lane_id(), output = tile + (row >> log_2(job.fold));
        const int first = input + (box * job.fold + (row & (job.fold - 1))) * FP8_RUN;
        cp_async_4(&scales[box][row], scale_of(linear, output, first),
                   output < linear.outputs && first < linear.inputs);
    }
}

template <bool WEIGHTS, typename Block>
static __device__ void feed(Block &block, const HopperJob &job, Share share) {
    constexpr int RUN = Block::RUN, PIECES = WEIGHTS ? 1 : RUN / BOX_WIDTH;
    constexpr bool SCALES = WEIGHTS && Block::IS_FP8;
    const CUtensorMap &map = WEIGHTS ? job.weights : job.inputs;
    prefetch_tensor_map(map);
    if (!WEIGHTS) pdl_wait();
    const bool copies_boxes = elect_one();
    if (!SCALES && !copies_boxes) return;
    for (int tile = share.first_output; tile < job.rows.linear.outputs; tile += share.output_stride) {
#pragma unroll 1
        for (int input = share.first_input; input < share.end_input; input += share.step, share.advance()) {
            auto &stage = block.stages[share.stage];
            Mbarrier &filled = block.filled[share.stage];
            if (share.phase) block.emptied[share.stage].wait(share.phase - 1);
            if (copies_boxes) {
                filled.arrive_expecting(WEIGHTS ? sizeof stage.weights : sizeof stage.inputs);
#pragma unroll
                for (int i = 0; i < (WEIGHTS ? BOXES : Block::RUNS * PIECES); i++) {
                    const int box = i / PIECES, run = input / RUN + box % Block::RUNS * job.fold;
                    void *to = WEIGHTS ? (void *)&stage.weights[box] : &stage.inputs[box][i % PIECES];
                    tma_load(to, map, (job.fold > 1 ? 0 : run * RUN) + i % PIECES * BOX_WIDTH,
                             job.fold > 1 ? run : 0, WEIGHTS ? tile + box / Block::RUNS * TILE : 0, filled,
                             WEIGHTS ? Reuse::NONE : Reuse::LIKELY);
                }
            }
            if constexpr (SCALES)
                copy_scales(block.weight_scales[share.stage], job, tile, input), filled.arrive_after_copies();
        }
    }
    if (SCALES) cp_async_commit(), cp_async_wait<0>();
}

// A lane takes 16 neighbouring inputs of both sides, as in warp_product.cuh. They are chosen to spread over
// the banks.
template <int TOKENS>
static __device__ void multiply_tile(HopperBlock<TOKENS, true> &block, Share &share,
                                     float (&sums)[1][TOKENS / 8][4]) {
    const int row = 16 * warp_id() + lane_id() / 4, quarter = lane_id() % 4;
    auto grow = [](uint32_t pair) { return mul_bf16x2(pair, pack(FP8_SHRINK, FP8_SHRINK)); };
#pragma unroll 1
    for (int input = share.first_input; input < share.end_input; input += share.step, share.advance()) {
        auto &stage = block.stages[share.stage];
        block.filled[share.stage].wait(share.phase);
        float parts[BOXES][TOKENS / 8][4] = {};
#pragma unroll
        for (int i = 0; i < 2 * BOXES; i++) {
            const int box = i % BOXES, chunk = 2 * quarter + (i / BOXES ^ quarter / 2);
            const uint4 uppers = *stage.weights[box].chunk(row, chunk),
                        lowers = *stage.weights[box].chunk(row + 8, chunk);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint4 upper = widen_fp8(half_of(uppers, half), grow),
                            lower = widen_fp8(half_of(lowers, half), grow);
#pragma unroll
                for (int n = 0; n < TOKENS / 8; n++) {
                    const uint4 x =
                        *stage.inputs[box][chunk / 4].chunk(8 * n + lane_id() / 4, chunk % 4 * 2 + half);
                    mma(parts[box][n], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
                    mma(parts[box][n], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
                }
            }
        }
#pragma unroll
        for (int i = 0; i < BOXES * TOKENS / 2; i++) {
            const int box = i / (TOKENS / 2), n = i % (TOKENS / 2) / 4;
            sums[0][n][i % 4] +=
                parts[box][n][i % 4] * block.weight_scales[share.stage][box][row + i % 4 / 2 * 8];
        }
        __syncwarp();
        if (lane_id() == 0) block.emptied[share.stage].arrive();
    }
}

template <int TOKENS, int STACK>
static __device__ void multiply_tile(HopperBlock<TOKENS, false, STACK> &block, Share &share,
                                     float (&sums)[STACK][TOKENS / 8][4]) {
    constexpr int RUNS = BOXES / STACK;
    // The widest products have room for few stages, so each is freed as soon as it has been read.
    constexpr int PENDING = TOKENS <= FEW_ROWS;
    const MatrixDescriptor weights(block.stages[0].weights), inputs(block.stages[0].inputs);
    const bool releases = lane_id() == 0;
    int previous = 0;
    for (auto &of_tile : sums) fence_accumulators(of_tile);
#pragma unroll 1
    for (int input = share.first_input; input < share.end_input; input += share.step, share.advance()) {
        const int offset = share.stage * (sizeof block.stages[0] / sizeof(Bf16));
        block.filled[share.stage].wait(share.phase);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < BOXES * BOX_WIDTH; k += 16) {
            const int box = k / BOX_WIDTH, start = offset + k % BOX_WIDTH;
            wgmma<TOKENS>(sums[box / RUNS], weights.after(start + box * TILE * BOX_WIDTH),
                          inputs.after(start + box % RUNS * TOKENS * BOX_WIDTH));
        }
        wgmma_commit();
        wgmma_wait<PENDING>();
        if (releases && (!PENDING || input > share.first_input))
            block.emptied[PENDING ? previous : share.stage].arrive();
        previous = share.stage;
    }
    wgmma_wait<0>();
    for (auto &of_tile : sums) fence_accumulators(of_tile);
    if (releases && PENDING) block.emptied[previous].arrive();
}

// Calls put(owner, place, sum) for each of this thread's sums, with its place in the owner's block.sums.
template <int TOKENS, typename Put>
static __device__ void deal_sums(int fold, int split, int part, const float (&sums)[TOKENS / 8][4], Put put) {
    const int shift = log_2(fold), outputs = TILE >> log_2(fold * split), run = lane_id() / 4 & (fold - 1);
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) {
        const int row = (16 * warp_id() + i % 4 / 2 * 8 + lane_id() / 4) >> shift,
                  column = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
        const int place =
            ((part * fold + run) * TOKENS + (column >> shift)) * outputs + (row & (outputs - 1));
        if ((column & (fold - 1)) == run) put(row >> log_2(outputs), place, sums[i / 4][i % 4]);
    }
}

// Fills block.sums with all parts of this block's share of a tile. `turn` counts its tiles.
template <typename Block>
static __device__ void gather_sums(Block &block, const HopperJob &job, int part, int turn,
                                   const float (&sums)[Block::TOKENS / 8][4]) {
    if (job.split == 1) {
        if (turn) named_barrier(1, WARPGROUP);
        deal_sums<Block::TOKENS>(job.fold, 1, 0, sums,
                                 [&](int, int place, float sum) { block.sums[place] = sum; });
        return named_barrier(1, WARPGROUP);
    }
    turn ? block.sums_read.wait(turn - 1) : named_barrier(1, WARPGROUP);
    deal_sums<Block::TOKENS>(job.fold, job.split, part, sums, [&](int owner, int place, float sum) {
        send_to_peer(peer_address(block.sums, owner) + place * sizeof sum, sum,
                     peer_address(&block.sums_arrived, owner));
    });
    if (threadIdx.x == 0) block.sums_arrived.arrive_expecting(sizeof block.sums >> log_2(job.fold));
    block.sums_arrived.wait(turn);
}

template <bool ZERO_CENTRED, typename Block>
static __device__ void multiply_tiles(Block &block, const HopperJob &job, Share share) {
    const int split = job.split, outputs = TILE >> log_2(job.fold * split), end = job.rows.linear.outputs;
    pdl_wait();
    Finisher<Block::TOKENS, TILE, WARPGROUP, ZERO_CENTRED> finisher(job.rows, outputs, block.scales);
    for (int first = share.first_output, turn = 0; first < end; first += share.output_stride) {
        typename Block::Sums sums = {};
#pragma unroll
        for (int tile = 0; tile < Block::STACK; tile++) {
            finisher.prepare(first + tile * TILE + share.part * outputs);
            if (tile == 0) multiply_tile(block, share, sums);
            gather_sums(block, job, share.part, turn++, sums[tile]);
            finisher.finish(block.sums, job.fold * split);
            __syncwarp();
            const bool is_last = tile + 1 == Block::STACK && first + share.output_stride >= end;
            if (split > 1 && lane_id() < split && !is_last) arrive_at_peer(block.sums_read, lane_id());
        }
    }
    finisher.close();
}

#endif

template <typename Block, bool ZERO_CENTRED>
static __global__ __launch_bounds__(THREADS, 2) void multiply(const __grid_constant__ HopperJob job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    constexpr int WARPS = WARPGROUP / WARP;
    Block &block = shared_as<Block>();
    pdl_launch_dependents();
    if (blockIdx.x >= job.working_blocks) return pdl_wait();
    if (threadIdx.x < job.stages)
        block.filled[threadIdx.x].set_up(2 + Block::IS_FP8 * WARP), block.emptied[threadIdx.x].set_up(WARPS);
    if (threadIdx.x == WARP) block.sums_arrived.set_up(1), block.sums_read.set_up(WARPS * job.split);
    job.split > 1 ? cluster_sync() : __syncthreads();
    const int warp = uniform(warp_id());
    const Share share(job, Block::STACK * TILE, Block::RUNS * Block::RUN);
    if (warp < WARPS) return multiply_tiles<ZERO_CENTRED>(block, job, share);
    warp == WARPS ? feed<true>(block, job, share) : feed<false>(block, job, share);
#endif
}

struct Cut {
    int fold, split;
};

// Copies take `fold` runs from each of count / fold rows.
template <typename Block, typename Value>
static CUtensorMap folded_map(const CudaDevice *device, const Value *matrix, size_t rows, size_t inputs,
                              int fold, int count) {
    const size_t width = fold > 1 ? Block::RUN : inputs;
    return tensor_map<Block::RUNS == 1>(device, matrix, width, {inputs / width, width, fold},
                                        {rows, inputs, count / fold});
}

template <typename Block>
static int launch_blocks(CudaDevice *device, const FewRows &rows, Cut cut) {
    constexpr int FIXED_BYTES = offsetof(Block, stages), STAGE_BYTES = sizeof(typename Block::Stage);
    constexpr int FULL_RING = MIN((PLACE_BYTES - FIXED_BYTES) / STAGE_BYTES, MOST_STAGES);
    static_assert(FULL_RING > 1, "a stage is released only once the next has been read");
    const Linear &linear = rows.linear;
    const int tiles = CEIL_DIV(linear.outputs, Block::STACK * TILE / cut.fold),
              steps = CEIL_DIV(linear.inputs, Block::RUNS * Block::RUN * cut.fold);
    const int most_clusters = device->multiprocessors / cut.split,
              clusters = equal_takers(tiles, most_clusters);
    const int stages = MIN(FULL_RING, CEIL_DIV(tiles, clusters) * CEIL_DIV(steps, cut.split));
    auto map = [&](auto *matrix, int height, int count) {
        return folded_map<Block>(device, matrix, height, linear.inputs, cut.fold, count);
    };

    HopperJob job = {Block::IS_FP8 ? map(linear.fp8.values, linear.outputs, TILE)
                                   : map(linear.weight, linear.outputs, TILE),
                     map(rows.in, rows.tokens, Block::TOKENS),
                     rows,
                     cut.fold,
                     cut.split,
                     stages,
                     clusters * cut.split};
    Grid grid = {job.working_blocks, THREADS, (size_t)FIXED_BYTES + stages * STAGE_BYTES, cut.split};
    // With a block on every multiprocessor, and room for just one more, each kernel finds one place on each.
    // Two blocks of one kernel on a multiprocessor would hold up the rest. Larger clusters do not fit all.
    if (cut.split <= 2) grid.blocks = most_clusters * cut.split, grid.shared_bytes = PLACE_BYTES;
    with_flag(rows.zero_centred,
              [&](auto centred) { launch<multiply<Block, centred()>>(device, grid, job); });
    return job.working_blocks;
}

// Into how many parts to cut the inputs, so that the busiest block has the least to do.
static int best_parts(const Linear &linear, int blocks, int most, int stack = 1) {
    const int tiles = CEIL_DIV(linear.outputs, stack * TILE),
              steps = CEIL_DIV(linear.inputs, BOXES / stack * run_length(!linear.weight));
    const int joining = stack > 1 ? 8 : 1; // the steps that it takes to add up parts
    auto cost = [&](int parts) {
        return CEIL_DIV(tiles, blocks / parts) * (CEIL_DIV(steps, parts) + (parts > 1) * joining);
    };
    int best = 1;
    for (int parts = 2; parts <= MIN(most, MIN(steps, blocks)); parts *= 2) {
        if (cost(parts) < cost(best)) best = parts;
    }
    return best;
}

// Folding is free while it only fills the narrowest product. Beyond that it serves to avoid large clusters.
static Cut choose_cut(const CudaDevice *device, const FewRows &job) {
    Cut cut = {1, best_parts(job.linear, device->multiprocessors, MOST_PARTS)};
    const int run = run_length(!job.linear.weight);
    const bool has_whole_runs = job.linear.inputs % run == 0;
    while (cut.split > 1 && has_whole_runs) {
        const bool is_unwanted = cut.split > 2 && device->widest > MEDIUM_MODEL;
        if (2 * cut.fold * job.tokens > (is_unwanted ? FEW_ROWS : NARROWEST)) break;
        cut = {2 * cut.fold, cut.split / 2};
    }
    // Larger clusters than pairs are placed unevenly, which costs most where they take several tiles.
    if (cut.split > 2 && CEIL_DIV(job.linear.outputs, TILE) > device->multiprocessors / 4)
        cut.split = CEIL_DIV(best_parts(job.linear, device->multiprocessors, 2 * cut.fold), cut.fold);
    // Memory also gives long runs of a row faster.
    const bool has_long_rows = job.linear.inputs >= 32 * run && has_whole_runs;
    while (has_long_rows && cut.split == 1 && cut.fold < (job.linear.weight ? 4 : 1) &&
           2 * cut.fold * job.tokens <= NARROWEST)
        cut.fold *= 2;
    return cut;
}

int multiply_on_hopper(CudaDevice *device, const FewRows &job) {
    if (job.tokens > FEW_ROWS && job.linear.outputs > MEDIUM_MODEL) {
        const Cut cut = {1, best_parts(job.linear, device->multiprocessors, 2, BOXES)};
        return launch_blocks<HopperBlock<MOST_FUSED_ROWS, false, BOXES>>(device, job, cut);
    }
    const Cut cut = choose_cut(device, job);
    if (job.tokens > FEW_ROWS) return launch_blocks<HopperBlock<MOST_FUSED_ROWS, false>>(device, job, cut);
    return with_flag(!job.linear.weight, [&](auto is_fp8) {
        const int columns = job.tokens * cut.fold;
        if (columns <= NARROWEST) return launch_blocks<HopperBlock<NARROWEST, is_fp8()>>(device, job, cut);
        if (columns <= 16) return launch_blocks<HopperBlock<16, is_fp8()>>(device, job, cut);
        return launch_blocks<HopperBlock<FEW_ROWS, is_fp8()>>(device, job, cut);
    });
}
