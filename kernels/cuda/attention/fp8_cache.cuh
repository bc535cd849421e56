// Writing and reading a cache in FP8, whose pages are as cache_row_bytes describes. Rows are numbered as they
// would lie in a cache of bf16. Scales are powers of two, so dequantizing is exact.
#pragma once

#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/shared_rows.cuh"

// Eight values of a row, and its scale.
struct Fp8Eight {
    uint2 values;
    float scale;

    // The bits of the largest power of two in a chunk's values.
    static __device__ uint32_t max_exponent_of(uint4 chunk) {
        constexpr uint32_t EXPONENT = 0x7f800000;
        const Eight all = Eight::of(chunk);
        uint32_t max_exponent = __float_as_uint(FP8_LEAST_PEAK);
#pragma unroll
        for (float value : all.values) max_exponent = max(max_exponent, __float_as_uint(value) & EXPONENT);
        return max_exponent;
    }

    static __device__ Fp8Eight of(uint4 chunk, uint32_t row_exponent) {
        const float scale = __uint_as_float(row_exponent) * 0x1p-7F, inverse = __fdividef(1, scale);
        auto two = [&](uint32_t pair) {
            return two_in_fp8(unpack(pair).x * inverse, unpack(pair).y * inverse);
        };
        return {{two(chunk.x) | two(chunk.y) << 16, two(chunk.z) | two(chunk.w) << 16}, scale};
    }

    __device__ uint4 dequantized() const {
        const uint32_t growth = pack(FP8_SHRINK, FP8_SHRINK), scales = pack(scale, scale);
        auto pair = [&](uint32_t four, int first) {
            return mul_bf16x2(mul_bf16x2(fp8_shrunk_pair(four, first, first + 1), growth), scales);
        };
        return {pair(values.x, 0), pair(values.x, 2), pair(values.y, 0), pair(values.y, 2)};
    }
};

struct Fp8Cache {
    Bf16 *memory;
    int size, block_size;

    __device__ Fp8 *values(uint32_t row) const {
        return page(row) + offset(row) * size;
    }
    __device__ float *scale(uint32_t row) const {
        return (float *)(page(row) + block_size * size) + offset(row);
    }
    // Otherwise rows start only at whole words.
    __device__ bool has_whole_chunks() const {
        return size % FP8_CHUNK == 0 && block_size * sizeof(float) % FP8_CHUNK == 0;
    }

    __device__ void store(uint32_t row, int chunk, Fp8Eight eight) const {
        uint32_t *words = (uint32_t *)(values(row) + chunk * CHUNK);
        words[0] = eight.values.x, words[1] = eight.values.y;
        if (chunk == 0) *scale(row) = eight.scale;
    }

  private:
    __device__ uint32_t offset(uint32_t row) const {
        return row & (block_size - 1);
    }
    __device__ Fp8 *page(uint32_t row) const {
        return (Fp8 *)memory + (size_t)(row - offset(row)) * (size + (int)sizeof(float));
    }
};

inline __device__ Fp8Cache fp8_cache_of(const Attention &attention, const Batch &batch) {
    return {attention.cache, attention.head_size, batch.block_size};
}

// One warp's rows of such a cache in shared memory, padded with zeros to D values.
template <int D, int ROWS>
struct Fp8CacheRows : SharedRows<D / 2, ROWS> {
    static constexpr int CHUNKS = D / FP8_CHUNK;
    float scales[ROWS];

    __device__ uint2 &eight(int row, int number) {
        return ((uint2 *)this->at(row, number / 2))[number % 2];
    }

    // Lane i names the cache's row for row i. Those from `count` on become zeros.
    __device__ void fetch(const Fp8Cache &cache, uint32_t own_row, int count, Reuse reuse) {
        if (lane_id() < ROWS) cp_async_4(&scales[lane_id()], cache.scale(own_row), lane_id() < count);
        if (!cache.has_whole_chunks()) return fetch_words(cache, own_row, count);
        const uint32_t own_chunk = (uint4 *)cache.values(own_row) - (uint4 *)cache.memory;
#pragma unroll
        for (int first = 0; first < ROWS * CHUNKS; first += WARP) {
            const uint32_t rest = first % CHUNKS + lane_id(); // so that what is constant folds
            const int row = first / CHUNKS + rest / CHUNKS, chunk = rest % CHUNKS;
            const uint4 *from = (uint4 *)cache.memory + (__shfl_sync(ALL_LANES, own_chunk, row) + chunk);
            if (row < ROWS)
                cp_async_16(this->at(row, chunk), from, row < count && chunk * FP8_CHUNK < cache.size, reuse);
        }
    }

    // Once the warp has waited for its copies, and synchronised.
    template <typename Rows>
    __device__ void dequantize_into(Rows &to, int first_row) {
        static_assert(ROWS * Rows::CHUNKS % WARP == 0, "all lanes have a share");
#pragma unroll 8
        for (int first = 0; first < ROWS * Rows::CHUNKS; first += WARP) {
            const int row = (first + lane_id()) / Rows::CHUNKS, chunk = (first + lane_id()) % Rows::CHUNKS;
            *to.at(first_row + row, chunk) = Fp8Eight{eight(row, chunk), scales[row]}.dequantized();
        }
    }

  private:
    __device__ void fetch_words(const Fp8Cache &cache, uint32_t own_row, int count) {
#pragma unroll 1
        for (int row = 0; row < ROWS; row++) {
            const Fp8 *from = cache.values(__shfl_sync(ALL_LANES, own_row, row));
#pragma unroll 1
            for (int i = 4 * lane_id(); i < D; i += 4 * WARP)
                cp_async_4(&this->pair(row, i / 2), from + i, row < count && i < cache.size);
        }
    }
};
