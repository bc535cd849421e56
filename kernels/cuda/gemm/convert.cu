// Converts whole matrices: into their format's layout when they are loaded, and back to bf16 for cuBLASLt. A
// block takes a strip. Bound by memory.
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/gemm/units.cuh"

// A warp takes a row for its scales, and then a step at a time.
static __global__ __launch_bounds__(UNIT_OUTPUTS *WARP) void repack_strips(const Linear linear,
                                                                           const WeightRows rows) {
    __shared__ float peaks[UNIT_OUTPUTS];
    const int first_row = blockIdx.x * UNIT_OUTPUTS, row = first_row + warp_id(), lane = lane_id();
    pdl_wait();
    float peak = 1;
    if (row < rows.count) {
        peak = __uint_as_float(__reduce_max_sync(ALL_LANES, row_peak_bits(&linear, &rows, row, lane, WARP)));
        const RowCensus own = row_census(&linear, &rows, row, peak, lane, WARP);
        const RowCensus all = {reduce_lanes(own.nonzero, Sum()), reduce_lanes(own.near_peak, Sum()),
                               reduce_lanes(own.changed, Sum())};
        if (lane == 0 && rows.is_lossy && row_is_lossy(peak, all)) *rows.is_lossy = 1;
    }
    if (lane == 0) peaks[warp_id()] = peak, repack_row_scale(&linear, &rows, row, peak);
    for (int group = lane; linear.scales && group < linear_groups(&linear); group += WARP)
        repack_scale(&linear, &rows, row, group, peak);
    __syncthreads();
    for (int step = warp_id(); step < linear_units(&linear) * UNIT_STEPS; step += UNIT_OUTPUTS)
        repack_step(&linear, &rows, first_row, step * STEP_INPUTS, lane, peaks);
}

void cuda_repack(Device *device, const Linear *linear, const WeightRows *rows) {
    launch<repack_strips>(cuda_of(device), {CEIL_DIV(rows->count, UNIT_OUTPUTS), UNIT_OUTPUTS * WARP},
                          *linear, *rows);
}

constexpr int WARPS = 8;

// A warp takes a unit at a time, and turns its fragments into rows in shared memory.
static __global__ __launch_bounds__(WARPS *WARP) void dequantize_strips(Bf16 *out, const Linear linear) {
    constexpr int CHUNKS = UNIT_INPUTS / CHUNK;
    __shared__ uint4 units[WARPS][UNIT_OUTPUTS][CHUNKS + 1];
    const int first_output = blockIdx.x * UNIT_OUTPUTS, even_row = 2 * fragment_row(0), lane = lane_id();
    auto &rows = units[warp_id()];
    pdl_launch_dependents();
    pdl_wait();
    for (int first = warp_id() * UNIT_INPUTS; first < linear.inputs; first += WARPS * UNIT_INPUTS) {
        uint4 fragments[UNIT_STEPS];
        load_fragments(fragments, linear, [&](int step) {
            return int2{first_output + even_row, first + step * STEP_INPUTS};
        });
#pragma unroll
        for (int step = 0; step < UNIT_STEPS; step++) {
#pragma unroll
            for (int pair = 0; pair < 4; pair++)
                ((uint32_t *)&rows[even_row + pair % 2][2 * step + pair / 2])[lane % 4] =
                    word_of(fragments[step], pair);
        }
        __syncwarp();
        for (int row = lane / CHUNKS; row < UNIT_OUTPUTS; row += WARP / CHUNKS) {
            const int output = first_output + row, input = first + lane % CHUNKS * CHUNK;
            if (output < linear.outputs && input < linear.inputs)
                *(uint4 *)(out + (size_t)output * linear.inputs + input) = rows[row][lane % CHUNKS];
        }
        __syncwarp();
    }
}

Linear dequantized(CudaDevice *device, const Linear &linear) {
    Bf16 *values = (Bf16 *)device->scratch.converted;
    launch<dequantize_strips>(device, {linear_strips(&linear), WARPS * WARP}, values, linear);
    return {values, linear.bias, linear.outputs, linear.inputs};
}
