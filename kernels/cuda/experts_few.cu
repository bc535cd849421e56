// Experts for a few rows, which seldom share one: each row streams its own. Bound by reading the weights.
//
// There are two kernels, and each block of the first routes its row for itself. A block takes every
// so-many-th tile of 16 outputs, and its warps take turns at the runs of those tiles' inputs. They meet only
// once, to add the runs in order.
#include "kernels/cuda/experts.cuh"
#include "kernels/cuda/warp_product.cuh"

constexpr int MOST_ROWS = 4;
constexpr int OUTPUTS = 16, RUN = WARP_RUN<OUTPUTS>;
constexpr int WARPS = 16, THREADS = WARPS * WARP;
constexpr int MOST_RUNS = 256; // of a block

struct RowShare {
    int tiles, blocks; // of a row
    int runs;          // of a tile

    __device__ int row() const {
        return blockIdx.x / blocks;
    }
    // This block's tiles.
    __device__ int count() const {
        return CEIL_DIV(tiles - tile(0), blocks);
    }
    __device__ int tile(int number) const {
        return blockIdx.x % blocks + number * blocks;
    }
};

template <Format FORMAT>
static __device__ float2 multiply_run_in(const Linear &linear, int output, int input, const Bf16 *token) {
    using Product = WarpProduct<FORMAT, 8, OUTPUTS>;
    Product product;
    typename Product::Sums sums = {};
    product.weights.load_weights(linear, linear.inputs, output + lane_id() / 4,
                                 input + Product::lane_input());
    product.load_tokens(token, 1, linear.inputs, lane_id() / 4, input + Product::lane_input());
    product.add_to(sums);
    return {sums[0][0][0], sums[0][0][2]};
}

// The whole warp calls it. An expert that is not held gives zeros.
static __device__ void multiply_run(float (&out)[OUTPUTS], const Matrices &matrices, Choice choice,
                                    int output, int input, const Bf16 *token) {
    float2 sums = {};
    if (choice.expert >= 0) {
        const Linear linear = matrices.of(choice.expert);
        const Format format = format_of(linear);
        sums = format == Format::BF16  ? multiply_run_in<Format::BF16>(linear, output, input, token)
               : format == Format::FP8 ? multiply_run_in<Format::FP8>(linear, output, input, token)
                                       : multiply_run_in<Format::RAGGED_FP8>(linear, output, input, token);
        sums = {sums.x * choice.weight, sums.y * choice.weight};
    }
    if (lane_id() % 4 == 0) out[lane_id() / 4] = sums.x, out[lane_id() / 4 + 8] = sums.y;
}

// Two neighbouring outputs.
static __device__ float2 add_runs(const float (*runs)[OUTPUTS], int count, int output) {
    float2 sum = {};
#pragma unroll 4
    for (int i = 0; i < count; i++) sum = {sum.x + runs[i][output], sum.y + runs[i][output + 1]};
    return sum;
}

// A row's tiles are those of each of its choices in turn, as they lie in `gated`.
static __global__ __launch_bounds__(THREADS) void route_and_gate(const __grid_constant__ ExpertsJob job,
                                                                 const RowShare share) {
    __shared__ Router router;
    __shared__ Choice choices[MAX_CHOSEN_EXPERTS + 1];
    __shared__ float runs[MOST_RUNS][OUTPUTS], scale;
    const int row = share.row(), count = share.count(), routed_tiles = job.gate_up.first.outputs / OUTPUTS;
    let_next_kernel_start();
    wait_for_inputs();
    if (warp_id() == 0) {
        router.route(job, row, [&](int place, Choice choice) {
            choices[place] = choice;
            if (share.tile(0) == 0) job.work.choices[row * job.choices_a_row() + place] = choice;
        });
    } else if (warp_id() == 1) {
        const float found = job.scale_of_row(row);
        if (lane_id() == 0) scale = found;
    }
    __syncthreads();
#pragma unroll 1
    for (int i = warp_id(); i < count * share.runs; i += WARPS) {
        const int tile = share.tile(i / share.runs), place = min(tile / routed_tiles, job.routing.chosen);
        multiply_run(runs[i], job.gate_up, {choices[place].expert, scale},
                     (tile - place * routed_tiles) * OUTPUTS, i % share.runs * RUN,
                     job.in.normed + row * job.in.width);
    }
    __syncthreads();
    for (int i = 2 * threadIdx.x; i < count * OUTPUTS; i += 2 * THREADS) {
        const float2 sum = add_runs(runs + i / OUTPUTS * share.runs, share.runs, i % OUTPUTS);
        job.gated[job.gated_at(row, 0) + (share.tile(i / OUTPUTS) * OUTPUTS + i % OUTPUTS) / 2] =
            narrow(swiglu(sum.x, sum.y));
    }
}

// A tile's runs are those of each of the row's choices in turn.
static __global__ __launch_bounds__(THREADS) void project_down(const __grid_constant__ ExpertsJob job,
                                                               const RowShare share) {
    __shared__ Choice choices[MAX_CHOSEN_EXPERTS + 1];
    __shared__ float runs[MOST_RUNS][OUTPUTS];
    const int row = share.row(), count = share.count(), routed_runs = CEIL_DIV(job.down.first.inputs, RUN);
    let_next_kernel_start();
    wait_for_inputs();
    if (threadIdx.x < job.choices_a_row())
        choices[threadIdx.x] = job.work.choices[row * job.choices_a_row() + threadIdx.x];
    __syncthreads();
#pragma unroll 1
    for (int i = warp_id(); i < count * share.runs; i += WARPS) {
        const int run = i % share.runs, place = min(run / routed_runs, job.routing.chosen);
        multiply_run(runs[i], job.down, choices[place], share.tile(i / share.runs) * OUTPUTS,
                     (run - place * routed_runs) * RUN, job.gated + job.gated_at(row, place));
    }
    __syncthreads();
    for (int i = 2 * threadIdx.x; i < count * OUTPUTS; i += 2 * THREADS) {
        const float2 sum = add_runs(runs + i / OUTPUTS * share.runs, share.runs, i % OUTPUTS);
        const int output = share.tile(i / OUTPUTS) * OUTPUTS + i % OUTPUTS;
        if (output < job.in.width) *(uint32_t *)(job.out + row * job.in.width + output) = pack(sum.x, sum.y);
    }
}

static RowShare share_out(const CudaDevice *device, int rows, int tiles, int runs) {
    return {
        tiles,
        MAX(equal_takers(tiles, MAX(device->multiprocessors / rows, 1)), CEIL_DIV(tiles, MOST_RUNS / runs)),
        runs};
}

bool stream_experts(CudaDevice *device, const ExpertsJob &job, const Linear &router, Stream *stream,
                    const Norm *norm) {
    const int rows = job.in.rows, up_runs = CEIL_DIV(job.in.width, RUN);
    const int down_runs =
        job.routing.chosen * CEIL_DIV(job.down.first.inputs, RUN) + CEIL_DIV(job.down.shared.inputs, RUN);
    if (rows > MOST_ROWS || MAX(up_runs, down_runs) > MOST_RUNS) return false;
    const RowShare up = share_out(device, rows, 2 * job.gated_width / OUTPUTS, up_runs),
                   down = share_out(device, rows, CEIL_DIV(job.in.width, OUTPUTS), down_runs);
    cuda_project_logits(device, job.work.logits, stream, &router);
    device->shared_percent = SOME_L1; // their loads wait there
    launch<route_and_gate>(device, {rows * up.blocks, THREADS}, job, up);
    launch<project_down>(device, {rows * down.blocks, THREADS}, job, down);
    if (norm) cuda_add_norm(device, stream, job.out, norm);
    return true;
}
