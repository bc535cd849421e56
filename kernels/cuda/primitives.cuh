// The conversions and small reductions that kernels are built from.
#pragma once

#include <cuda_bf16.h>

#include "kernels/cuda/instructions.cuh"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
// Memory moves in chunks of 16 bytes, which hold this many bf16.
constexpr int CHUNK = 8;

inline __device__ int lane_id() {
    return threadIdx.x % WARP;
}

inline __device__ int warp_id() {
    return threadIdx.x / WARP;
}

// Of a power of two.
inline __device__ int log_2(int value) {
    return __ffs(value) - 1;
}

// Where in the cache a position lies, given where its span's block table starts.
inline __device__ int slot_of(const Batch &batch, int first_block, int position) {
    int block = batch.blocks[first_block + (position >> log_2(batch.block_size))];
    return block * batch.block_size + (position & (batch.block_size - 1));
}

// The row and column of a grid's tile of that number. Neighbours go down a band of rows, so that they share
// weights while the band's tokens stay in L2.
inline __device__ int2 tile_in_bands(int number, int rows, int columns, int band) {
    const int first = number / (band * columns) * band, inside = number - first * columns,
              height = min(band, rows - first);
    return {first + inside % height, inside / height};
}

inline __device__ float to_float(Bf16 value) {
    return __uint_as_float((uint32_t)value << 16);
}

inline __device__ Bf16 to_bf16(float value) {
    return __bfloat16_as_ushort(__float2bfloat16(value));
}

inline __device__ float2 unpack(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

inline __device__ float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(-x));
}

inline __device__ float swiglu(float gate, float up) {
    return __fdividef(gate, 1 + __expf(-gate)) * up;
}

// Over each aligned run of LANES lanes; all of them get the result.
template <int LANES = WARP, typename T, typename Combine>
__device__ T reduce_lanes(T value, Combine combine) {
    for (int step = LANES / 2; step > 0; step /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// Of this lane and the lower ones.
template <typename T>
__device__ T running_sum(T value) {
    for (int step = 1; step < WARP; step *= 2) {
        T lower = __shfl_up_sync(ALL_LANES, value, step);
        if (lane_id() >= step) value += lower;
    }
    return value;
}

struct Sum {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct Largest {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return max(a, b);
    }
};

// Tells the compiler that all lanes hold the same value, and that it is not worth computing again.
template <typename T>
__device__ T uniform(T value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

// The block's dynamic shared memory, laid out as T.
template <typename T>
__device__ T &shared_as() {
    extern __shared__ __align__(1024) char shared_bytes[];
    return *(T *)__cvta_shared_to_generic(uniform(shared_address(shared_bytes)));
}

// Where this lane's element, from 0 to 3, lies in the 16 x 8 accumulator of an mma.
inline __device__ int fragment_row(int element) {
    return lane_id() / 4 + element / 2 * 8;
}

inline __device__ int fragment_column(int element) {
    return lane_id() % 4 * 2 + element % 2;
}
