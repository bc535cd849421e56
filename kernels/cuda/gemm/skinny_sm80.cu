// The skinny GEMM for any GPU, on mma.sync behind a ring of cp.async.
#include "kernels/cuda/gemm/mma_loop.cuh"
#include "kernels/cuda/gemm/skinny.cuh"

template <WeightFormat FORMAT, int TOKENS>
static __global__ __launch_bounds__(skinny_most_warps(TOKENS) * WARP,
                                    2) void skinny_gemm_sm80(const __grid_constant__ SkinnyJob job) {
    using Loop =
        MmaLoop<FORMAT, TOKENS, MIN(TOKENS, 48), skinny_warp_strips(TOKENS), skinny_depth(FORMAT, TOKENS)>;
    run_skinny<TOKENS>(job, [&](const SkinnyWork &work) {
        const Ring ring = {work.ring, job.plan.stages, job.layout.stage_bytes, job.plan.k_warps,
                           job.layout.token_rows};
        return Loop(ring, job.gemm.linear, work.tokens, work.first_output, work.first_unit, work.end_unit);
    });
}

void launch_skinny_sm80(CudaDevice *device, const SkinnyJob &job) {
    with_skinny_kernel<SKINNY_TOKENS>(device, job, 0, [&](auto format, auto tokens, Grid grid) {
        launch<skinny_gemm_sm80<decltype(format)::value, decltype(tokens)::value>>(device, grid, job);
    });
}
