// Rounds inputs to FP8, for Hopper's products in that type. A block takes a run, and a thread 16 values at a
// time, of which it keeps the first. Bound by memory.
#include "kernels/cuda/gemm/tile_tasks.cuh"
#include "kernels/cuda/norm.cuh"

constexpr int MOST_THREADS = 1024;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
static __device__ uint2 rounded(uint4 chunk, float factor) {
    const Eight x = Eight::of(chunk);
    uint16_t pairs[CHUNK / 2];
#pragma unroll
    for (int i = 0; i < CHUNK / 2; i++)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;"
            : "=h"(pairs[i])
            : "f"(x.values[2 * i] * factor), "f"(x.values[2 * i + 1] * factor));
    return {pairs[0] | (uint32_t)pairs[1] << 16, pairs[2] | (uint32_t)pairs[3] << 16};
}
#endif

static __global__ __launch_bounds__(MOST_THREADS) void round_runs(const Rounding job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    constexpr uint32_t EXPONENTS = 0x7f807f80;
    __shared__ uint32_t of_warps[WARP];
    const int run = blockIdx.x % job.runs, first = run * job.run;
    const int count = (run + 1 < job.runs ? job.run : job.width - first) / FP8_CHUNK;
    const size_t start = (size_t)(blockIdx.x / job.runs) * job.width + first;
    const uint4 *in = (const uint4 *)(job.in + start);
    uint4 *out = (uint4 *)job.out + start / (job.is_packed ? FP8_CHUNK : CHUNK), low = {}, high = {};
    pdl_launch_dependents();
    pdl_wait();
    uint32_t peak = 0;
    for (int i = (count - 1) / (int)blockDim.x * blockDim.x + threadIdx.x; i >= 0; i -= blockDim.x) {
        if (i >= count) continue;
        low = in[2 * i], high = in[2 * i + 1];
        for (uint32_t pair : {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w})
            peak = __vmaxu2(peak, pair & EXPONENTS);
    }
    peak = __reduce_max_sync(ALL_LANES, max(peak << 16, peak & 0xffff0000));
    if (lane_id() == 0) of_warps[warp_id()] = peak;
    __syncthreads();
    peak = __reduce_max_sync(ALL_LANES, lane_id() < blockDim.x / WARP ? of_warps[lane_id()] : 0);
    const float scale = fmaxf(__uint_as_float(peak), FP8_LEAST_PEAK) * 0x1p-7F, factor = 1 / scale;
    if (threadIdx.x == 0) job.scales[blockIdx.x] = scale;
    for (int done = 0; done < count; done += blockDim.x) {
        const int i = done + threadIdx.x;
        if (done > 0 && i < count) low = in[2 * i], high = in[2 * i + 1];
        if (done > 0) __syncthreads(); // in place, others' results land on these
        const uint2 a = rounded(low, factor), b = rounded(high, factor);
        if (i < count) out[i] = {a.x, a.y, b.x, b.y};
    }
#endif
}

void round_inputs(CudaDevice *device, const Rounding &rounding) {
    const int chunks = (rounding.runs > 1 ? rounding.run : rounding.width) / FP8_CHUNK;
    launch<round_runs>(device, {rounding.rows * rounding.runs, MIN(ROUND_UP(chunks, WARP), MOST_THREADS)},
                       rounding);
}
