// Products of many rows with FP8 weights. Hopper multiplies in FP8 where the inputs may be rounded. Otherwise
// our own tiles read the weights once, up to MOST_FP8_ROWS. Beyond that the arithmetic matters more, so they
// are widened into scratch memory for the bf16 products.
#include "kernels/cuda/gemm/tile_tasks.cuh"

constexpr int THREADS = 256;

// A thread adds the parts of four results, in order. Bound by L2.
static __global__ __launch_bounds__(THREADS) void add_parts(const DenseTasks tasks) {
    const FewRows &job = tasks.job;
    pdl_launch_dependents();
    pdl_wait();
    const int outputs = job.linear.outputs, count = job.tokens * outputs,
              at = 4 * (blockIdx.x * THREADS + threadIdx.x);
    if (at >= count) return;
    float4 sum = {};
#pragma unroll 4
    for (int part = 0; part < tasks.parts; part++) {
        const float4 four = *(const float4 *)(tasks.sums + part * count + at);
        sum = {sum.x + four.x, sum.y + four.y, sum.z + four.z, sum.w + four.w};
    }
    if (job.epilogue == Epilogue::STORE) store_four<Epilogue::STORE>(job.out, at, 0, outputs, sum);
    if (job.epilogue == Epilogue::SWIGLU) store_four<Epilogue::SWIGLU>(job.out, at, 0, outputs, sum);
    if (job.epilogue == Epilogue::STORE_FP32) store_four<Epilogue::STORE_FP32>(job.out, at, 0, outputs, sum);
}

// Into at most `wanted` parts, as far as their sums fit.
static DenseTasks cut(const CudaDevice *device, const FewRows &job, int tile_tokens, int tile_outputs,
                      int wanted) {
    const size_t outputs = job.linear.outputs;
    const int runs = CEIL_DIV(job.linear.inputs, FP8_RUN),
              fitting = outputs % 4 ? 1 : FP8_SUMS_BYTES / (job.tokens * outputs * sizeof(float));
    const int part_runs = CEIL_DIV(runs, MAX(MIN(wanted, fitting), 1)), parts = CEIL_DIV(runs, part_runs);
    const int tiles = CEIL_DIV(job.tokens, tile_tokens) * CEIL_DIV(outputs, tile_outputs);
    return {
        job, tiles * parts, tile_tokens, tile_outputs, parts, part_runs * FP8_RUN, device->scratch.fp8_sums};
}

// Roughly, in microseconds. A narrow tile waits for its weights.
static double hopper_time(const CudaDevice *device, const DenseTasks &tasks) {
    const double stage = MAX(tasks.tile_tokens, 96) * 0.006,
                 sums = (double)tasks.job.tokens * tasks.job.linear.outputs;
    return CEIL_DIV(tasks.count, device->multiprocessors) * (tasks.part_inputs / FP8_RUN + 2) * stage +
           (tasks.parts > 1 ? 2.5 + tasks.parts * sums * 2e-6 : 0);
}

static DenseTasks multiply_rounded(CudaDevice *device, FewRows job) {
    constexpr int MOST_PARTS = 16;
    Fp8 *rounded = (Fp8 *)device->scratch.fp8_work;
    round_inputs(device,
                 {rounded, device->scratch.input_scales, job.in, job.tokens, job.linear.inputs, true});
    job.in = (const Bf16 *)rounded;
    DenseTasks best = cut(device, job, WIDE_TILE, HOPPER_OUTPUTS, 1);
    for (int tokens = WIDE_TILE; tokens > 0; tokens -= NARROW_TILE) {
        for (int parts = 1; parts <= MOST_PARTS; parts++) {
            const DenseTasks other = cut(device, job, tokens, HOPPER_OUTPUTS, parts);
            if (hopper_time(device, other) < hopper_time(device, best)) best = other;
        }
    }
    best.input_scales = device->scratch.input_scales;
    multiply_on_hopper(device, best);
    return best;
}

static DenseTasks multiply_widening(CudaDevice *device, const FewRows &job) {
    constexpr int FEWEST_INPUTS = 4 * FP8_RUN; // in a part
    const int tiles = cut(device, job, WIDE_TILE, TILE_OUTPUTS, 1).count;
    const DenseTasks tasks = cut(device, job, WIDE_TILE, TILE_OUTPUTS,
                                 MIN(2 * device->multiprocessors / tiles, job.linear.inputs / FEWEST_INPUTS));
    launch<multiply_tasks<WIDE_TILE, DenseTasks>>(device, tile_grid<WIDE_TILE>(tasks.count), tasks);
    return tasks;
}

bool multiply_fp8(CudaDevice *device, const FewRows &job) {
    const size_t outputs = job.linear.outputs;
    const bool rounds = hopper_takes_tiles(device, job.linear);
    if (!rounds && job.tokens > MOST_FP8_ROWS &&
        outputs * job.linear.inputs * sizeof(Bf16) <= device->scratch.fp8_work_bytes)
        return false;
    const DenseTasks tasks = rounds ? multiply_rounded(device, job) : multiply_widening(device, job);
    if (tasks.parts > 1)
        launch<add_parts>(device, {(int)CEIL_DIV(job.tokens * outputs / 4, THREADS), THREADS}, tasks);
    return true;
}

// A block a row, a thread a chunk at a time. Bound by memory.
static __global__ __launch_bounds__(THREADS) void widen_rows(Bf16 *out, const Linear linear) {
    pdl_launch_dependents();
    pdl_wait();
    uint4 *row = (uint4 *)(out + (size_t)blockIdx.x * linear.inputs);
#pragma unroll 4
    for (int chunk = threadIdx.x; chunk < linear.inputs / CHUNK; chunk += THREADS)
        row[chunk] = widened_chunk(linear, blockIdx.x, chunk * CHUNK);
}

// A kernel writes these weights, so only those that wait before they read any may take them.
Linear widened(CudaDevice *device, const Linear &linear) {
    Bf16 *weight = (Bf16 *)device->scratch.fp8_work;
    launch<widen_rows>(device, {linear.outputs, THREADS}, weight, linear);
    return {weight, linear.bias, linear.outputs, linear.inputs};
}
