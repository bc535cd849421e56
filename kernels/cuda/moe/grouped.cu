// Experts for many rows. Each row joins its experts' lists, the lists are cut into parts, and a block
// multiplies a part by some of an expert's outputs. Grids are sized for the worst routing.
//
// The order within a list is left to chance. No result depends on it, since a row is a column of its own in
// every product, and its experts' results are added in the order of their merits.
#include <initializer_list>

#include "kernels/cuda/gemm/tile_tasks.cuh"
#include "kernels/cuda/norm.cuh"

constexpr int ROUTING_WARPS = 4, THREADS = 256;

// A warp a row. Bound by latency.
static __global__
__launch_bounds__(ROUTING_WARPS *WARP) void list_rows(const __grid_constant__ ExpertsJob job,
                                                      int32_t *counts) {
    __shared__ Router routers[ROUTING_WARPS];
    const int row = blockIdx.x * ROUTING_WARPS + warp_id();
    pdl_launch_dependents();
    pdl_wait();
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
    pdl_launch_dependents();
    pdl_wait();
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
        // Evenly, since a short part takes nearly as long as a full one.
        const int count = CEIL_DIV(lengths[i], part_rows), units = CEIL_DIV(lengths[i], NARROW_TILE);
        for (int part = 1, first = 0, end; part <= count; part++, first = end) {
            end = min(units * part / count * NARROW_TILE, lengths[i]);
            parts[next++] = {expert, first, end - first, count == 1};
        }
    }
    for (int part = total + threadIdx.x; part < most_parts; part += THREADS) parts[part] = {};
}

// A row's weighted sum of one chunk of its experts' results.
static __device__ uint4 sum_of_results(const ExpertsJob &job, size_t row, int chunk) {
    Eight sum = {};
#pragma unroll 6
    for (int place = 0; place < job.choices_a_row(); place++) {
        const size_t index = row * job.choices_a_row() + place;
        const Choice choice = job.work.choices[index];
        const uint4 *results = (const uint4 *)(job.work.results + index * job.in.hidden_size);
        const Eight result = Eight::of(choice.expert >= 0 ? results[chunk] : uint4{});
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            sum.values[i] += choice.expert >= 0 ? choice.weight * result.values[i] : 0;
    }
    return sum.packed();
}

// A block a row. Bound by memory.
template <bool ZERO_CENTRED>
static __global__ __launch_bounds__(1024) void add_results(const __grid_constant__ ExpertsJob job,
                                                           const RmsNorm norm) {
    const size_t start = (size_t)blockIdx.x * job.in.hidden_size;
    auto sum = [&](int chunk) { return sum_of_results(job, blockIdx.x, chunk); };
    pdl_launch_dependents();
    pdl_wait();
    if (norm.gain)
        return add_rmsnorm_row<ZERO_CENTRED>(job.in.normed + start, job.in.values + start, job.in.hidden_size,
                                             norm, true, sum);
    for (int chunk = threadIdx.x; chunk < job.in.hidden_size / CHUNK; chunk += blockDim.x)
        ((uint4 *)(job.out + start))[chunk] = sum(chunk);
}

static bool hopper_takes(const CudaDevice *device, const Matrices &matrices) {
    const Linear &shared = matrices.shared.outputs ? matrices.shared : matrices.first;
    return hopper_takes_tiles(device, matrices.first) && hopper_takes_tiles(device, shared) &&
           !shared.weight == !matrices.first.weight;
}

// The first product's rounded inputs borrow `out`, and the second's replace their originals.
static void round_inputs(CudaDevice *device, ListTasks &tasks) {
    const ExpertsJob &job = tasks.job;
    Rounding rounding = {job.out, device->scratch.input_scales, tasks.in, job.in.rows, job.in.hidden_size};
    if (tasks.is_down)
        rounding = {job.gated,       rounding.scales, job.gated,           job.in.rows,
                    job.gated_width, false,           job.choices_a_row(), job.down.first.inputs};
    round_inputs(device, rounding);
    tasks.in = (const Bf16 *)rounding.out;
    tasks.input_scales = rounding.scales;
}

// A task starts slowly, since its part must be looked up. So where inputs are few it takes several tiles.
static void share_outputs(const CudaDevice *device, ListTasks &tasks, int parts, int tile_outputs) {
    constexpr int ENOUGH_INPUTS = 1024;
    const Matrices &matrices = tasks.matrices();
    const int tiles = CEIL_DIV(MAX(matrices.first.outputs, matrices.shared.outputs), tile_outputs);
    const int each =
        MAX(MIN(ENOUGH_INPUTS / matrices.first.inputs, parts * tiles / (8 * device->multiprocessors)), 1);
    tasks.shares = CEIL_DIV(tiles, each);
    tasks.share_outputs = each * tile_outputs;
    tasks.count = parts * tasks.shares;
}

static void multiply_by_lists(CudaDevice *device, const ExpertsJob &job) {
    const int rows = job.in.rows, routed = rows * job.routing.chosen;
    const bool on_hopper = hopper_takes(device, job.gate_up) && hopper_takes(device, job.down);
    const bool is_narrow = !on_hopper && routed <= job.routing.count * NARROW_TILE * 2 / 3;
    const int part_rows = is_narrow ? NARROW_TILE : WIDE_TILE;
    const int parts = MIN(routed, job.down.held_count + routed / part_rows) + CEIL_DIV(rows, part_rows);
    int32_t *counts = device->scratch.expert_counts;
    device->shared_percent = ALL_SHARED;
    launch<list_rows>(device, {CEIL_DIV(rows, ROUTING_WARPS), ROUTING_WARPS * WARP}, job, counts);
    launch<cut_lists>(device, {1, THREADS}, job.work.parts, parts, part_rows, counts);
    for (bool is_down : {false, true}) {
        ListTasks tasks = {job, is_down, is_down ? job.gated : job.in.normed};
        share_outputs(device, tasks, parts, on_hopper ? HOPPER_OUTPUTS : TILE_OUTPUTS);
        if (on_hopper) {
            if (!tasks.matrices().first.weight) round_inputs(device, tasks);
            multiply_on_hopper(device, tasks);
        } else if (is_narrow) {
            launch<multiply_tasks<NARROW_TILE, ListTasks>>(device, tile_grid<NARROW_TILE>(tasks.count),
                                                           tasks);
        } else {
            launch<multiply_tasks<WIDE_TILE, ListTasks>>(device, tile_grid<WIDE_TILE>(tasks.count), tasks);
        }
    }
}

static Matrices matrices_of(const Experts *experts, Linear Expert::*matrix) {
    const Linear &first = experts->held[0].*matrix, &second = experts->held[experts->held_count > 1].*matrix;
    INVARIANT(!first.bias && !(experts->shared.*matrix).bias);
    return {first, experts->shared.*matrix,
            first.weight ? second.weight - first.weight : second.fp8.values - first.fp8.values,
            second.fp8.scales - first.fp8.scales, experts->held_count};
}

void cuda_moe(Device *base, Bf16 *out, Bf16 *gated, Residual *in, const Experts *experts, const Batch *batch,
              const RmsNorm *norm) {
    CudaDevice *device = cuda_of(base);
    const Routing &routing = experts->routing;
    const ExpertsJob job = {
        .out = out,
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
        .work = experts_work_lay_out(device->scratch.work, in->rows, in->hidden_size, &routing)};
    INVARIANT(job.work.bytes <= device->scratch.work_bytes);
    if (stream_experts(device, job, experts->router, in, norm)) return;
    cuda_gemm_logits(device, job.work.logits, in, &experts->router);
    multiply_by_lists(device, job);
    with_flag(norm && norm->zero_centred, [&](auto centred) {
        launch<add_results<centred()>>(device, grid_of_rows(*in), job, norm ? *norm : RmsNorm{});
    });
    if (norm) in->deferred = {};
}
