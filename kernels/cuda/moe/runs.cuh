// One warp's GEMV of a single row's inputs with a run of an expert's weights, which is a few units of one
// strip. The weights land in shared memory, so that they need neither registers nor L1 on their way.
#pragma once

#include "kernels/cuda/gemm/units.cuh"

constexpr int LANDING_BYTES = 4608;

// As many as fit a landing, and as a warp has inputs for with a chunk in each lane.
constexpr __host__ __device__ int run_units(WeightFormat format) {
    return MIN(LANDING_BYTES / (unit_bytes(format) + unit_scale_bytes(format)), WARP * CHUNK / UNIT_INPUTS);
}

// What is known of it before routing. With no inputs it gives zeros.
struct Run {
    int output;
    uint16_t first_unit;
    uint16_t first_chunk; // in the row's normed or gated values
    uint16_t chunks;      // of inputs
    uint16_t place;       // among the row's choices

    // That run of a strip, of a matrix whose inputs start at `offset`.
    static __device__ Run of(const Linear &linear, int units_a_run, int strip, int number, int place,
                             int offset) {
        const int unit = number * units_a_run, input = unit * UNIT_INPUTS;
        if (input >= linear.inputs) return {};
        return {strip * UNIT_OUTPUTS, (uint16_t)unit, uint16_t((offset + input) / CHUNK),
                uint16_t(min(linear.inputs - input, units_a_run * UNIT_INPUTS) / CHUNK), (uint16_t)place};
    }

    __device__ Run of_lane(int lane) const {
        Run run;
        uint32_t words[sizeof run / sizeof(uint32_t)];
        memcpy(words, this, sizeof run);
#pragma unroll
        for (uint32_t &word : words) word = __shfl_sync(ALL_LANES, word, lane);
        memcpy(&run, words, sizeof run);
        return run;
    }

    __device__ bool has_unit(int number) const {
        return number * UNIT_INPUTS < chunks * CHUNK;
    }
};

// One warp's shared memory. The whole warp calls both functions, in turn.
struct Landing {
    // Returns the row scales of this lane's two outputs.
    __device__ float2 start_copies(const Run &run, const Linear &linear) {
        __syncwarp();
        if (!run.chunks) return {};
        with_format(linear.format, [&](auto format) {
            constexpr WeightFormat FORMAT = decltype(format)::value;
            const StripFetcher<FORMAT> strip(linear, run.output);
#pragma unroll
            for (int i = 0; i < run_units(FORMAT); i++) {
                if (run.has_unit(i))
                    strip.fetch((uint4 *)(units + i * STAGED_UNIT_BYTES<FORMAT>)+lane_id(),
                                run.first_unit + i, Reuse::NONE);
            }
        });
        cp_async_commit();
        return linear.row_scales ? ((const float2 *)(linear.row_scales + run.output))[fragment_row(0)]
                                 : float2{1, 1};
    }

    // Given each lane's chunk of the inputs, the sums of its two outputs. Every column of the mma has that
    // row.
    __device__ float2 multiply(const Run &run, WeightFormat run_format, uint4 input) {
        if (!run.chunks) return {};
        inputs[lane_id()] = input;
        cp_async_wait<0>();
        __syncwarp();
        float accumulators[2][4] = {};
        with_format(run_format, [&](auto format) {
            constexpr WeightFormat FORMAT = decltype(format)::value;
#pragma unroll
            for (int i = 0; i < run_units(FORMAT); i++) {
                if (i > 0 && !run.has_unit(i)) break;
                const char *start = units + i * STAGED_UNIT_BYTES<FORMAT>;
                UnitRegisters<FORMAT> unit;
                unit.load(start, UnitValues<FORMAT>::lane_offset(),
                          start + unit_bytes(FORMAT) + UnitScales<FORMAT>::lane_offset());
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    const uint4 x = ldmatrix(&inputs[i * UNIT_INPUTS / CHUNK + 4 * half + lane_id() / 8]);
                    mma(accumulators[0], unit.fragment(2 * half), x.x, x.y);
                    mma(accumulators[1], unit.fragment(2 * half + 1), x.z, x.w);
                }
            }
        });
        return {accumulators[0][0] + accumulators[1][0], accumulators[0][2] + accumulators[1][2]};
    }

  private:
    uint4 inputs[WARP];
    char units[LANDING_BYTES];
};
