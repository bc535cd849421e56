// Reading a Linear's weights in either format. The tensor cores take bf16, so each FP8 weight is multiplied
// by its scale and rounded to bf16 on its way there.
#pragma once

#include "kernels/cuda/fp8.cuh"

constexpr int FP8_RUN = 128;

// An FP8 matrix is ragged unless its rows are whole chunks, and each FP8_RUN inputs share a scale. That is
// rare, and slower.
enum class Format { BF16, FP8, RAGGED_FP8 };

inline __host__ __device__ Format format_of(const Linear &linear) {
    if (linear.weight) return Format::BF16;
    const bool is_even = linear.fp8.span == FP8_RUN || linear.fp8.span == linear.inputs;
    return is_even && linear.inputs % FP8_CHUNK == 0 ? Format::FP8 : Format::RAGGED_FP8;
}

inline __device__ const float *scale_of(const Linear &linear, int output, int input) {
    const int shift = linear.fp8.span == linear.inputs ? 31 : log_2(linear.fp8.span);
    return linear.fp8.scales +
           scale_index((unsigned)output, input >> shift, ((linear.inputs - 1) >> shift) + 1);
}

// Some of its outputs, from a multiple of 8 on, as a Linear of their own. It has no bias.
inline __device__ Linear outputs_of(Linear linear, int first, int count) {
    if (linear.weight) {
        linear.weight += (size_t)first * linear.inputs;
    } else {
        linear.fp8.values += (size_t)first * linear.inputs;
        linear.fp8.scales = scale_of(linear, first, 0);
    }
    linear.outputs = count;
    return linear;
}

// In the two halves of bf16 that give a correctly rounded product. It must be below 256.
struct WeightScale {
    uint32_t high, low;

    __device__ explicit WeightScale(float scale) {
        scale *= FP8_SHRINK;
        high = pack(scale, scale);
        const float rest = scale - unpack(high).x;
        low = pack(rest, rest);
    }

    __device__ uint32_t operator()(uint32_t shrunk) const {
        return fma_bf16x2(shrunk, high, mul_bf16x2(shrunk, low));
    }
};

// Eight weights of an FP8 matrix, as a chunk of bf16.
inline __device__ uint4 widened_chunk(const Linear &linear, int output, int input) {
    const uint2 eight = *(const uint2 *)(linear.fp8.values + (size_t)output * linear.inputs + input);
    return widen_fp8(eight, WeightScale(*scale_of(linear, output, input)));
}
