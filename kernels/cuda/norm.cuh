// The residual add and RMSNorm of one row by one block, for whichever kernel produces the addend.
#pragma once

#include "kernels/cuda/primitives.cuh"

// A chunk's values in fp32.
struct alignas(16) Eight {
    float values[CHUNK];

    static __device__ Eight all(float value) {
        return {value, value, value, value, value, value, value, value};
    }

    static __device__ Eight of(uint4 chunk) {
        Eight eight = all(-0.0F);
        eight.add(chunk);
        return eight;
    }

    __device__ void add(uint4 chunk) {
        const uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (int i = 0; i < CHUNK; i += 2) {
            values[i] += unpack(pairs[i / 2]).x;
            values[i + 1] += unpack(pairs[i / 2]).y;
        }
    }

    __device__ float squares() const {
        float sum = 0;
#pragma unroll
        for (float value : values) sum += value * value;
        return sum;
    }

    __device__ void scale(const Eight &gain, float factor) {
#pragma unroll
        for (int i = 0; i < CHUNK; i++) values[i] *= factor * gain.values[i];
    }

    __device__ uint4 packed() const {
        return {pack(values[0], values[1]), pack(values[2], values[3]), pack(values[4], values[5]),
                pack(values[6], values[7])};
    }
};

// A block a row, with a thread for each chunk where they suffice.
inline Grid grid_of_rows(const Residual &residual) {
    return {residual.rows, MIN(ROUND_UP(residual.hidden_size / CHUNK, WARP), 1024)};
}

// If it `adds`, addend(chunk) is called once for each chunk of the row. A thread keeps its first chunk in
// registers, so a block with a thread for every chunk makes one trip to memory.
template <bool ZERO_CENTRED, typename Addend>
__device__ void add_rmsnorm_row(Bf16 *normed, float *residual, int width, const RmsNorm &norm, bool adds,
                                Addend addend) {
    __shared__ float warp_squares[WARP];
    const int chunks = width / CHUNK;
    const uint4 *gains = (const uint4 *)norm.gain;
    const uint4 first_gain = gains[min(threadIdx.x, chunks - 1)];
    Eight first = {};
    float squares = 0;
#pragma unroll 1
    for (int chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x) {
        Eight x = ((Eight *)residual)[chunk];
        if (adds) {
            x.add(addend(chunk));
            ((Eight *)residual)[chunk] = x;
        }
        if (chunk == threadIdx.x) first = x;
#pragma unroll
        for (float value : x.values) squares += value * value;
    }
    squares = reduce_lanes(squares, Sum());
    if (lane_id() == 0) warp_squares[warp_id()] = squares;
    __syncthreads();
    squares = reduce_lanes(lane_id() < blockDim.x / WARP ? warp_squares[lane_id()] : 0, Sum());

    const float scale = rsqrtf(squares / width + norm.epsilon);
#pragma unroll 1
    for (int chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x) {
        Eight x = first, gain = Eight::all(ZERO_CENTRED);
        if (chunk != threadIdx.x) x = ((Eight *)residual)[chunk];
        gain.add(chunk == threadIdx.x ? first_gain : gains[chunk]);
        x.scale(gain, scale);
        ((uint4 *)normed)[chunk] = x.packed();
    }
}
