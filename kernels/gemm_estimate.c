// How long a GEMM takes under a plan, in microseconds. The terms are what can bound each kernel. Their
// constants are fitted to the timings that benchmarks/gemm_sweep.py writes, so as to rank the fastest plans
// well.
#include "kernels/gemm_plan.h"

// Limits that overlap only in part take longer together than the longest of them does.
static double overlapped(double sharpness, const double *times, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += pow(times[i], sharpness);
    return pow(sum, 1 / sharpness);
}

// To read the weights once at the memory's peak rate.
static double least_time(const GemmShape *shape, GpuTraits gpu, WeightFormat format) {
    return (double)shape->outputs * shape->inputs * format_traits(format).bits / 8 /
           (1e3 * gpu.peak_gb_per_s);
}

static double skinny_time(const GemmShape *shape, GpuTraits gpu, const GemmPlan *plan) {
    SkinnyLayout layout = skinny_layout(shape, plan);
    bool has_tma = plan->kernel == GEMM_SKINNY_SM90;
    // The blocks of the busiest multiprocessor, which runs two at once.
    int blocks = CEIL_DIV(layout.blocks, gpu.multiprocessors), at_once = MIN(blocks, 2),
        waves = CEIL_DIV(blocks, 2);
    double steps = (double)blocks / at_once * layout.steps;

    int warp_units = skinny_warp_strips(plan->tile_tokens) * skinny_depth(shape->format, plan->tile_tokens);
    double unit = (format_traits(shape->format).scale_bytes ? 0.0481 : 0.0328) + 0.00026 * plan->tile_tokens;
    int warps_a_scheduler = CEIL_DIV(layout.warps * at_once, 4);
    double step = (0.0266 + warp_units * unit) * (warps_a_scheduler + (has_tma ? 1.04 : 2.44));

    double memory = least_time(shape, gpu, shape->format) * (blocks > 1 ? 0.886 : 0.953);
    double copies = at_once * steps * (layout.stage_bytes - 0.562 * layout.token_bytes) / 1.27e5;
    double refills = layout.steps > plan->stages ? steps * (0.477 + 1.39 * step) / plan->stages : 0;
    const double limits[] = {memory, copies, steps * step, refills};

    // With one block on each multiprocessor, the start hides behind the kernel before.
    double start = 0.546 + 1.08e-5 * layout.token_bytes * plan->stages + (blocks > 1) * waves * 1.36;
    int finishing_rounds = CEIL_DIV(CEIL_DIV(layout.token_rows, plan->split_k), layout.warps + 1) *
                           CEIL_DIV(plan->tile_outputs, 128);
    double finish = waves * finishing_rounds * (0.4 + 0.0105 * plan->k_warps);
    if (plan->split_k > 1)
        finish += 0.62 + 0.204 * plan->split_k + 0.000373 * layout.token_rows * plan->tile_outputs;
    return start + overlapped(2.1, limits, COUNT_OF(limits)) + finish + (gpu.is_hopper ? 0 : 1.79);
}

// Of a split. They end at even units.
static int split_units(const GemmShape *shape, const GemmPlan *plan) {
    return 2 * CEIL_DIV(CEIL_DIV(gemm_units(shape), 2), plan->split_k);
}

static double tiled_sm80_time(const GemmShape *shape, GpuTraits gpu, const GemmPlan *plan) {
    int blocks = gemm_tiles(shape, plan) * plan->split_k, rows = MIN(shape->tokens, plan->tile_tokens);
    double unit =
        (0.19 + 0.00946 * MAX(ROUND_UP(rows, 16), WIDE_TILE / 2)) * (blocks > gpu.multiprocessors ? 1.27 : 1);
    int waves = CEIL_DIV(blocks, 2 * gpu.multiprocessors);
    return 0.131 + waves * (1.31 + split_units(shape, plan) * unit);
}

static double tiled_sm90_time(const GemmShape *shape, GpuTraits gpu, const GemmPlan *plan) {
    int tasks = gemm_tiles(shape, plan) * plan->split_k, waves = CEIL_DIV(tasks, gpu.multiprocessors);
    int rows = MIN(shape->tokens, plan->tile_tokens), units = split_units(shape, plan);

    // With few tokens, a warpgroup's dequantising no longer hides behind the other's wgmma.
    int area = ROUND_UP(rows * plan->tile_outputs, SM90_TILE_AREA / 4);
    double wgmma = (plan->w8a8 ? 1.16e-5 : 1.83e-5) * area;
    double warpgroup = 0.0566 + (plan->w8a8 ? 0.000331 : 0.00111) * plan->tile_outputs + 0.57 * wgmma;

    double memory = least_time(shape, gpu, shape->format) * (shape->tokens > rows ? 1.51 : 1.11);
    double token_bytes =
        (double)rows * UNIT_INPUTS * (plan->w8a8 ? sizeof(Fp8) : sizeof(Bf16)) / (1 + plan->multicasts);
    double weight_bytes = (double)plan->tile_outputs / UNIT_OUTPUTS * unit_bytes(shape->format);
    double from_l2 = (double)tasks * units * (token_bytes + weight_bytes) / 9.14e6;
    const double limits[] = {memory, from_l2, waves * units * MAX(wgmma, warpgroup)};

    double quantize = plan->w8a8 ? 1.5 + 6.97e-7 * shape->tokens * shape->inputs : 0;
    double epilogues = waves * (0.697 + 7.82e-5 * rows * plan->tile_outputs);
    return 0.251 + 0.855 * plan->multicasts + quantize + overlapped(6.16, limits, COUNT_OF(limits)) +
           epilogues;
}

static double cublas_time(const GemmShape *shape, GpuTraits gpu) {
    double bf16 = least_time(shape, gpu, FORMAT_BF16), weights = (double)shape->outputs * shape->inputs;
    const double limits[] = {1.21 * bf16, weights * shape->tokens / (3.32e6 * gpu.multiprocessors),
                             0.00187 * shape->inputs};
    double time = 1.29 + overlapped(6.16, limits, COUNT_OF(limits));
    if (shape->format != FORMAT_BF16) time += 1.21 + 1.45 * (bf16 + least_time(shape, gpu, shape->format));
    if (shape->epilogue == EPILOGUE_SWIGLU) time += 2.27 + 1.32e-6 * shape->tokens * shape->outputs;
    return time;
}

// That adds the splits, or the residual, or both.
static double second_kernel_time(const GemmShape *shape, const GemmPlan *plan) {
    double results = (double)shape->tokens * shape->outputs;
    if (plan->split_k > 1) return 1.11 + plan->split_k * (0.323 + 1.7e-6 * results);
    return shape->epilogue == EPILOGUE_ADD_RMSNORM ? 1.98 + 1.19e-6 * results : 0;
}

double gemm_estimate(const GemmShape *shape, GpuTraits gpu, const GemmPlan *plan) {
    if (is_skinny(plan->kernel)) return skinny_time(shape, gpu, plan);
    double first = plan->kernel == GEMM_TILED_SM90   ? tiled_sm90_time(shape, gpu, plan)
                   : plan->kernel == GEMM_TILED_SM80 ? tiled_sm80_time(shape, gpu, plan)
                                                     : cublas_time(shape, gpu);
    return first + second_kernel_time(shape, plan);
}
