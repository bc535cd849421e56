// Experts for many rows. Each row joins its experts' lists, the lists are cut into parts, and a block
// multiplies a part by some of an expert's outputs. Grids are sized for the worst routing.
//
// The order within a list is left to chance. No result depends on it, since a row is a column of its own in
// every product, and its experts' results are added in the order of their merits.
#include "kernels/cuda/experts.cuh"
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/tiles.cuh"

constexpr int ROUTING_WARPS = 4, THREADS = 256;

// A warp a row. Bound by latency.
static __global__
__launch_bounds__(ROUTING_WARPS *WARP) void list_rows(const __grid_constant__ ExpertsJob job,
                                                      int32_t *counts) {
    __shared__ Router routers[ROUTING_WARPS];
    const int row = blockIdx.x * ROUTING_WARPS + warp_id();
    let_next_kernel_start();
    wait_for_inputs();
    if (row >= job.in.rows) return;
    const float scale = job.scale_of_row(row);
    if (lane_id() == 0) job.work.scales[row] = scale;
    routers[warp_id()].route(job, row, [&](int place, Choice choice) {
        const int index = row * job.choices_a_row() + place;
        job.work.choices[index] = choice;
        if (choice.expert >= 0)
            job.work.lists[(size_t)choice.expert * job.in.rows + atomicAdd(&counts[choice.expert], 1)] =
                index;
    });
}

// One block, in which a thread takes a few neighbouring lists. The parts that are left over are empty.
static __global__ __launch_bounds__(THREADS) void cut_lists(ListPart *parts, int most_parts, int part_rows,
                                                            int32_t *counts) {
    constexpr int LISTS = CEIL_DIV(MAX_EXPERTS + 1, THREADS);
    __shared__ int of_warps[THREADS / WARP];
    let_next_kernel_start();
    wait_for_inputs();
    int lengths[LISTS], own = 0;
#pragma unroll
    for (int i = 0; i < LISTS; i++) {
        const int expert = threadIdx.x * LISTS + i;
        lengths[i] = expert <= MAX_EXPERTS ? counts[expert] : 0;
        own += CEIL_DIV(lengths[i], part_rows);
    }
    int next = running_sum(own), total = 0;
    if (lane_id() == WARP - 1) of_warps[warp_id()] = next;
    __syncthreads();
    next -= own;
    for (int warp = 0; warp < THREADS / WARP; warp++)
        total += of_warps[warp], next += warp < warp_id() ? of_warps[warp] : 0;
#pragma unroll
    for (int i = 0; i < LISTS; i++) {
        const int expert = threadIdx.x * LISTS + i;
        if (lengths[i]) counts[expert] = 0;
        for (int first = 0; first < lengths[i]; first += part_rows)
            parts[next++] = {expert, first, min(lengths[i] - first, part_rows)};
    }
    for (int part = total + threadIdx.x; part < most_parts; part += THREADS) parts[part] = {};
}

// How one matrix's outputs are shared among the blocks of a part.
struct Sharing {
    bool is_down;
    int blocks, outputs;
};

template <int TOKENS>
static __global__ __launch_bounds__(TILE_THREADS,
                                    2) void multiply_lists(const __grid_constant__ ExpertsJob job,
                                                           const Sharing sharing) {
    let_next_kernel_start();
    wait_for_inputs();
    const ListPart part = job.work.parts[blockIdx.x / sharing.blocks];
    const bool is_down = sharing.is_down;
    const Linear linear = (is_down ? job.down : job.gate_up).of(part.expert);
    const int first_output = blockIdx.x % sharing.blocks * sharing.outputs;
    if (part.count == 0 || first_output >= linear.outputs) return;
    const TileTask task = {is_down ? Epilogue::STORE : Epilogue::SWIGLU,
                           is_down ? job.work.results : job.gated,
                           is_down ? job.gated : job.in.normed,
                           part.count,
                           linear,
                           first_output,
                           min(first_output + sharing.outputs, linear.outputs),
                           0,
                           linear.inputs};
    multiply_tiles<TOKENS>(task, [&](int token) {
        const int index = job.work.lists[(size_t)part.expert * job.in.rows + part.first + token],
                  row = index / job.choices_a_row();
        const size_t width = job.in.width, gated = job.gated_at(row, index % job.choices_a_row());
        if (is_down) return TileRow{index * width, (uint32_t)(gated / CHUNK), 1};
        return TileRow{2 * gated, (uint32_t)(row * width / CHUNK), job.work.scales[row]};
    });
}

// A thread a chunk of `out`. Bound by memory.
static __global__ __launch_bounds__(THREADS) void add_results(const __grid_constant__ ExpertsJob job) {
    let_next_kernel_start();
    wait_for_inputs();
    const int chunks = job.in.width / CHUNK, blocks = CEIL_DIV(chunks, THREADS);
    const int row = blockIdx.x / blocks, chunk = blockIdx.x % blocks * THREADS + threadIdx.x;
    if (chunk >= chunks) return;
    Eight sum = {};
#pragma unroll 4
    for (int place = 0; place < job.choices_a_row(); place++) {
        const size_t index = (size_t)row * job.choices_a_row() + place;
        const Choice choice = job.work.choices[index];
        const uint4 *results = (const uint4 *)job.work.results + index * chunks;
        const Eight result = Eight::of(choice.expert >= 0 ? results[chunk] : uint4{});
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            sum.values[i] += choice.expert >= 0 ? choice.weight * result.values[i] : 0;
    }
    ((uint4 *)job.out)[(size_t)row * chunks + chunk] = sum.packed();
}

// A block starts slowly, since it must learn its part. So where inputs are few it takes several tiles.
static Sharing share_outputs(const CudaDevice *device, const Matrices &matrices, bool is_down, int parts) {
    constexpr int ENOUGH_INPUTS = 2048;
    const int tiles = CEIL_DIV(MAX(matrices.first.outputs, matrices.shared.outputs), TILE_OUTPUTS);
    const int each =
        MAX(MIN(ENOUGH_INPUTS / matrices.first.inputs, parts * tiles / (8 * device->multiprocessors)), 1);
    return {is_down, CEIL_DIV(tiles, each), each * TILE_OUTPUTS};
}

template <int TOKENS>
static void multiply_by_lists(CudaDevice *device, const ExpertsJob &job) {
    const int rows = job.in.rows, routed = rows * job.routing.chosen;
    const int parts = MIN(routed, job.down.held_count + routed / TOKENS) + CEIL_DIV(rows, TOKENS);
    int32_t *counts = device->scratch.expert_counts;
    device->shared_percent = ALL_SHARED;
    launch<list_rows>(device, {CEIL_DIV(rows, ROUTING_WARPS), ROUTING_WARPS * WARP}, job, counts);
    launch<cut_lists>(device, {1, THREADS}, job.work.parts, parts, TOKENS, counts);
    for (int is_down = 0; is_down < 2; is_down++) {
        const Sharing sharing = share_outputs(device, is_down ? job.down : job.gate_up, is_down, parts);
        launch<multiply_lists<TOKENS>>(device, tile_grid<TOKENS>(parts * sharing.blocks), job, sharing);
    }
    launch<add_results>(device, {rows * CEIL_DIV(job.in.width / CHUNK, THREADS), THREADS}, job);
}

static Matrices matrices_of(const Experts *experts, Linear Expert::*matrix) {
    const Linear &first = experts->held[0].*matrix, &second = experts->held[experts->held_count > 1].*matrix;
    INVARIANT(!first.bias && !(experts->shared.*matrix).bias);
    return {first, experts->shared.*matrix,
            first.weight ? second.weight - first.weight : second.fp8.values - first.fp8.values,
            second.fp8.scales - first.fp8.scales, experts->held_count};
}

void cuda_project_experts(Device *base, Bf16 *out, Bf16 *gated, Stream *in, const Experts *experts,
                          const Batch *batch, const Norm *norm) {
    CudaDevice *device = cuda_of(base);
    const Routing &routing = experts->routing;
    const ExpertsJob job = {.out = out,
                            .gated = gated,
                            .gated_width = experts_gated_width(experts),
                            .in = *in,
                            .squares = device->scratch.squares,
                            .slots = batch->slots,
                            .routing = routing,
                            .logits_a_row = experts->router.outputs,
                            .first_held = experts->first_held,
                            .bias = experts->bias,
                            .gate_up = matrices_of(experts, &Expert::gate_up),
                            .down = matrices_of(experts, &Expert::down),
                            .work =
                                experts_work_lay_out(device->scratch.work, in->rows, in->width, &routing)};
    INVARIANT(job.work.bytes <= device->scratch.work_bytes);
    if (stream_experts(device, job, experts->router, in, norm)) return;
    cuda_project_logits(device, job.work.logits, in, &experts->router);
    const bool lists_are_short = in->rows * routing.chosen <= routing.count * NARROW_TILE * 2 / 3;
    lists_are_short ? multiply_by_lists<NARROW_TILE>(device, job) : multiply_by_lists<WIDE_TILE>(device, job);
    if (norm) cuda_add_norm(device, in, out, norm);
}
