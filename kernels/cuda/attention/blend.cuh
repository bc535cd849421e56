// Joining the softmaxes that warps or blocks took over different keys.
#pragma once

#include "kernels/cuda/attention/attention.cuh"

// A weighted sum of four values, with weights relative to 2^peak.
struct Blend {
    float peak = NO_SCORE, weight = 0;
    float4 sum = {};

    template <int COUNT, typename Part>
    __device__ void add(Part part) {
        Blend all = {peak};
#pragma unroll
        for (int i = 0; i < COUNT; i++) all.peak = fmaxf(all.peak, part(i).peak);
#pragma unroll
        for (int i = -1; i < COUNT; i++) {
            const Blend other = i < 0 ? *this : part(i);
            const float share = exp2_approx(other.peak - all.peak);
            all.weight += share * other.weight;
            all.sum = {all.sum.x + share * other.sum.x, all.sum.y + share * other.sum.y,
                       all.sum.z + share * other.sum.z, all.sum.w + share * other.sum.w};
        }
        *this = all;
    }

    __device__ float4 mean() const {
        float scale = __fdividef(1, weight);
        return {sum.x * scale, sum.y * scale, sum.z * scale, sum.w * scale};
    }
};
