// The sm_90a form of the tiles' products, for bf16, or for FP8 on both sides. With few tokens it is bound by
// reading the weights, and with many by the tensor cores.
//
// One block a multiprocessor takes tasks from a counter, as late as it can. So neighbouring tasks start
// together, and share their weights through L2. One warp looks up the tasks, one copies weights and two
// gather tokens. Two warpgroups each take half of a tile's outputs, on wgmma's fixed side, and as many tokens
// as there are, in steps of 32.
#include "kernels/cuda/gemm/tile_tasks.cuh"
#include "kernels/cuda/sm90.cuh"

constexpr int GROUPS = 2, STAGES = 4, PLANS = 4;
// Weights are copied in groups of so many rows, sorted by their remainder in fours. So a lane gets the sums
// of four neighbours.
constexpr int SORTED_ROWS = 32;

struct TilesBlock {
    struct Stage {
        Box<HOPPER_OUTPUTS> weights;
        Box<WIDE_TILE> tokens;
        float scales[HOPPER_OUTPUTS]; // of FP8 weights
    } stages[STAGES];
    struct Plan {
        TileTask task;
        TileRow rows[WIDE_TILE];
    } plans[PLANS];
    Mbarrier filled[STAGES], emptied[STAGES];
    // A plan is named once it has its task, and planned once it has its rows. Near its end the next is
    // wanted.
    Mbarrier wanted[PLANS], named[PLANS], planned[PLANS], finished[PLANS];
};

struct TilesJob {
    CUtensorMap held, shared;
    int held_count;
    unsigned *tasks_taken;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int GATHERERS = 2 * WARP;
constexpr int LEAD = 3; // the next task is taken with so many stages of this one left to copy
template <bool IS_FP8>
constexpr int STEP = IS_FP8 ? FP8_RUN : BOX_WIDTH; // inputs in a stage

// A task without tokens ends the block's work.
template <typename Tasks>
static __device__ void plan_tasks(TilesBlock &block, const Tasks &tasks, unsigned *taken) {
    auto take_number = [&] { return uniform(lane_id() == 0 ? gridDim.x + atomicAdd(taken, 1) : 0); };
    if (Tasks::ARE_COMPUTED) pdl_wait();
    for (unsigned number = blockIdx.x, turn = 0;; number = take_number()) {
        const TileTask task = number < tasks.count ? tasks.task(number) : TileTask{};
        if (task.tokens > 0 && task.first_output >= task.end_output) continue;
        TilesBlock::Plan &plan = block.plans[turn % PLANS];
        block.finished[turn % PLANS].wait(turn / PLANS - 1);
        if (lane_id() == 0) plan.task = task, block.named[turn % PLANS].arrive();
        pdl_wait();
        if (task.tokens > 0) {
            TileRow rows[WIDE_TILE / WARP];
#pragma unroll
            for (int i = 0; i < WIDE_TILE / WARP; i++)
                rows[i] = tasks.row(number, min(i * WARP + lane_id(), task.tokens - 1));
#pragma unroll
            for (int i = 0; i < WIDE_TILE / WARP; i++) plan.rows[i * WARP + lane_id()] = rows[i];
        }
        block.planned[turn % PLANS].arrive();
        if (task.tokens == 0) break;
        block.wanted[turn % PLANS].wait(turn / PLANS);
        turn++;
    }
    if (lane_id() == 0 && atomicInc(taken + 1, gridDim.x - 1) == gridDim.x - 1) *taken = 0;
}

// Every thread of the other warps calls it, to follow(plan, slot) once that is `ready`.
template <typename Follow>
static __device__ void for_each_plan(TilesBlock &block, Mbarrier (&ready)[PLANS], Follow follow) {
    for (unsigned turn = 0;; turn++) {
        ready[turn % PLANS].wait(turn / PLANS);
        const TilesBlock::Plan &plan = block.plans[turn % PLANS];
        if (plan.task.tokens == 0) return;
        follow(plan, turn % PLANS);
        __syncwarp();
        if (lane_id() == 0) block.finished[turn % PLANS].arrive();
    }
}

// Calls fill(turn % STAGES, output, input) for each of a task's stages, once that has been emptied.
template <bool IS_FP8, typename Fill>
static __device__ void fill_stages(TilesBlock &block, const TileTask &task, unsigned &turn, Fill fill) {
    const int first_input = task.first_input, end_input = task.end_input;
    for (int output = task.first_output; output < task.end_output; output += HOPPER_OUTPUTS) {
#pragma unroll 1
        for (int input = first_input; input < end_input; input += STEP<IS_FP8>, turn++) {
            block.emptied[turn % STAGES].wait(turn / STAGES - 1);
            fill(turn % STAGES, output, input);
        }
    }
}

// A dense product's first weights need not wait for its inputs.
template <bool IS_FP8>
static __device__ void feed_weights(TilesBlock &block, const TilesJob &job) {
    unsigned turn = 0;
    for_each_plan(block, block.named, [&](const TilesBlock::Plan &plan, int slot) {
        const TileTask &task = plan.task;
        const Linear linear = task.linear;
        const bool is_shared = task.expert == job.held_count;
        const int expert = is_shared ? 0 : task.expert;
        const Reuse reuse = task.is_alone ? Reuse::NONE : Reuse::LIKELY;
        const int stages = CEIL_DIV(task.end_output - task.first_output, HOPPER_OUTPUTS) *
                           CEIL_DIV(task.end_input - task.first_input, STEP<IS_FP8>);
        const unsigned time_to_ask = turn + max(stages - LEAD, 0);
        fill_stages<IS_FP8>(block, task, turn, [&](int stage, int output, int input) {
            Mbarrier &filled = block.filled[stage];
            if (lane_id() == 0) {
                filled.arrive_expecting(sizeof block.stages[0].weights);
                tma_load_5d(&block.stages[stage].weights, is_shared ? job.shared : job.held, input,
                            output / SORTED_ROWS, expert, filled, reuse);
                if (turn == time_to_ask) block.wanted[slot].arrive();
            }
            if constexpr (IS_FP8) {
#pragma unroll
                for (int first = 0; first < HOPPER_OUTPUTS; first += 4 * WARP) {
                    const int row = first + 4 * lane_id();
                    cp_async_16((uint4 *)&block.stages[stage].scales[row],
                                scale_of(linear, output + row, input), output + row < linear.outputs);
                }
                filled.arrive_after_copies();
            }
        });
    });
}

// What the rows past the task's tokens hold spoils only sums that are not stored.
template <bool IS_FP8>
static __device__ void gather_tokens(TilesBlock &block) {
    constexpr int AT_ONCE = GATHERERS / BOX_CHUNKS, ROWS = WIDE_TILE / AT_ONCE,
                  VALUES = STEP<IS_FP8> / BOX_CHUNKS;
    const int chunk = threadIdx.x % BOX_CHUNKS, first = threadIdx.x % GATHERERS / BOX_CHUNKS;
    unsigned turn = 0;
    for_each_plan(block, block.planned, [&](const TilesBlock::Plan &plan, int) {
        const int rows_left = plan.task.tokens - first, inputs = plan.task.linear.inputs;
        const uint4 *in = (const uint4 *)plan.task.in + chunk;
        uint32_t starts[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; i++) starts[i] = plan.rows[first + i * AT_ONCE].first_chunk;
        fill_stages<IS_FP8>(block, plan.task, turn, [&](int stage, int, int input) {
            const uint4 *from = in + input / VALUES;
            uint4 *to = block.stages[stage].tokens.chunk(first, chunk);
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                if (i * AT_ONCE < rows_left)
                    cp_async_16(to + i * GATHERERS, from + starts[i], input + chunk * VALUES < inputs);
            }
            block.filled[stage].arrive_after_copies();
        });
    });
}

// One warpgroup's work.
template <bool IS_FP8>
struct Multiplier {
    TilesBlock &block;
    const int group;
    unsigned turn = 0;

    // Of this lane's four, in a tile.
    __device__ int own_output() const {
        return (threadIdx.x - WARPGROUP) / 4 * 4;
    }

    __device__ void release(unsigned finished) const {
        if (lane_id() == 0) block.emptied[finished % STAGES].arrive();
    }

    // Operand m has every second eight of the group's rows.
    template <int N, bool ADDS>
    __device__ void start(float (&sums)[N / 8][4], int m) const {
        const TilesBlock::Stage &stage = block.stages[turn % STAGES];
        const MatrixDescriptor tokens(&stage.tokens),
            weights(stage.weights.values[HOPPER_OUTPUTS / GROUPS * group + 8 * m], 16, sizeof(Box<16>));
        wgmma<N, ADDS, IS_FP8>(sums, weights.bits, tokens.bits);
#pragma unroll
        for (int k = 16; k < BOX_WIDTH; k += 16)
            wgmma<N, true, IS_FP8>(sums, weights.after(k), tokens.after(k));
    }

    // The tensor cores lose bits in long sums of FP8, so each stage's are added here.
    template <int N>
    __device__ void add_in_fp8(float (&sums)[2][N / 8][4]) const {
        const float4 scales = (const float4 &)block.stages[turn % STAGES].scales[own_output()];
#pragma unroll
        for (int m = 0; m < 2; m++) {
            float part[N / 8][4];
            wgmma_fence();
            start<N, false>(part, m);
            wgmma_commit();
            const float2 scale = m ? float2{scales.y, scales.w} : float2{scales.x, scales.z};
            wgmma_wait<0>();
            fence_accumulators(part);
            if (m == 1) release(turn);
#pragma unroll
            for (int i = 0; i < N / 2; i++)
                sums[m][i / 4][i % 4] += part[i / 4][i % 4] * (i % 4 < 2 ? scale.x : scale.y);
            fence_accumulators(sums[m]);
        }
    }

    template <int N>
    __device__ void multiply(const TilesBlock::Plan &plan) {
        const TileTask &task = plan.task;
        const int first_input = uniform(task.first_input), end_input = uniform(task.end_input),
                  end_output = uniform(task.end_output);
        for (int output = uniform(task.first_output); output < end_output; output += HOPPER_OUTPUTS) {
            float sums[2][N / 8][4] = {};
            fence_accumulators(sums[0]), fence_accumulators(sums[1]);
#pragma unroll 1
            for (int input = first_input; input < end_input; input += STEP<IS_FP8>, turn++) {
                block.filled[turn % STAGES].wait(turn / STAGES);
                fence_proxy_async(); // the gathered tokens
                if constexpr (IS_FP8) {
                    add_in_fp8<N>(sums);
                } else {
                    wgmma_fence();
                    start<N, true>(sums[0], 0);
                    start<N, true>(sums[1], 1);
                    wgmma_commit();
                    wgmma_wait<1>();
                    if (input > first_input) release(turn - 1);
                }
            }
            if (!IS_FP8) {
                wgmma_wait<0>();
                fence_accumulators(sums[0]), fence_accumulators(sums[1]);
                release(turn - 1);
            }
            store_tile(task, plan.rows, sums, output + own_output());
        }
    }

    __device__ void run() {
        for_each_plan(block, block.planned, [&](const TilesBlock::Plan &plan, int) {
            const int tokens = uniform(plan.task.tokens);
            if (tokens <= 64) return tokens <= 32 ? multiply<32>(plan) : multiply<64>(plan);
            tokens <= 96 ? multiply<96>(plan) : multiply<WIDE_TILE>(plan);
        });
    }
};

#endif

template <typename Tasks, bool IS_FP8>
static __global__ __launch_bounds__((1 + GROUPS) * WARPGROUP,
                                    1) void multiply_planned(const __grid_constant__ TilesJob job,
                                                             const __grid_constant__ Tasks tasks) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    constexpr int MULTIPLYING_WARPS = GROUPS * WARPGROUP / WARP;
    auto &block = shared_as<TilesBlock>();
    pdl_launch_dependents();
    if (threadIdx.x < STAGES) {
        block.filled[threadIdx.x].set_up(1 + GATHERERS + (IS_FP8 ? WARP : 0));
        block.emptied[threadIdx.x].set_up(MULTIPLYING_WARPS);
    }
    if (threadIdx.x < PLANS) {
        block.wanted[threadIdx.x].set_up(1), block.named[threadIdx.x].set_up(1);
        block.planned[threadIdx.x].set_up(WARP);
        block.finished[threadIdx.x].set_up(MULTIPLYING_WARPS + 1 + GATHERERS / WARP);
    }
    prefetch_tensor_map(job.held);
    __syncthreads();
    if (warp_id() > 1) pdl_wait();
    // The feeders give their registers to the others.
    const int role = uniform(threadIdx.x / WARPGROUP);
    if (role == 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        if (warp_id() == 0) return plan_tasks(block, tasks, job.tasks_taken);
        warp_id() == 1 ? feed_weights<IS_FP8>(block, job) : gather_tokens<IS_FP8>(block);
        asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
        Multiplier<IS_FP8>{block, role - 1}.run();
    }
#endif
}

static CUtensorMap sorting_map(const CudaDevice *device, const Linear &linear, size_t count, size_t stride) {
    const size_t inputs = linear.inputs, outputs = linear.outputs;
    auto map = [&](auto *values) {
        return tensor_map<true>(device, values, inputs, {SORTED_ROWS / 4, 4 * inputs, SORTED_ROWS / 4},
                                {4, inputs, 4},
                                {outputs / SORTED_ROWS, SORTED_ROWS * inputs, HOPPER_OUTPUTS / SORTED_ROWS},
                                {count, count > 1 ? stride : outputs * inputs, 1});
    };
    return linear.weight ? map(linear.weight) : map(linear.fp8.values);
}

template <bool IS_FP8, typename Tasks>
static void launch_planned(CudaDevice *device, const Tasks &tasks, const Matrices &matrices) {
    TilesJob job = {sorting_map(device, matrices.first, matrices.held_count, matrices.weight_stride),
                    {},
                    matrices.held_count,
                    device->scratch.tasks_taken};
    if (matrices.shared.outputs) job.shared = sorting_map(device, matrices.shared, 1, 0);
    const Grid grid = {MIN(tasks.count, device->multiprocessors), (1 + GROUPS) * WARPGROUP,
                       sizeof(TilesBlock)};
    launch<multiply_planned<Tasks, IS_FP8>>(device, grid, job, tasks);
}

void multiply_on_hopper(CudaDevice *device, const DenseTasks &tasks) {
    launch_planned<true>(device, tasks, {tasks.job.linear, .held_count = 1});
}

void multiply_on_hopper(CudaDevice *device, const ListTasks &tasks) {
    with_flag(tasks.input_scales,
              [&](auto is_fp8) { launch_planned<is_fp8()>(device, tasks, tasks.matrices()); });
}
