// One warp's tile of the cache in decode attention, and its Q K^T and P V, in bf16 or FP8.
#pragma once

#include "kernels/cuda/attention/attention.cuh"

template <int D, int KEYS>
struct Bf16Tile : KeysAndValues<D, KEYS> {
    using Stored = uint4;
    using Scores = float[KEYS / 8][4];

    __device__ void fetch(const Attention &attention, const Batch &batch, int first_block, int kv_head,
                          int first_position, int end, Reuse reuse) {
        copy_positions<KEYS>(*this, 0, attention, batch, first_block, kv_head, first_position, end, reuse);
    }

    __device__ void insert(bool is_value, int row, int chunk, Stored stored) {
        *(is_value ? this->values : this->keys).at(row, chunk) = stored;
    }

    template <typename Queries>
    static __device__ void place_query(Queries &queries, int row, int chunk, uint4 values) {
        *queries.at(row, chunk) = values;
    }

    template <typename Queries>
    __device__ void score(Scores &scores, Queries &queries) {
        const int lane = lane_id();
#pragma unroll
        for (int chunk = 0; chunk < D / CHUNK; chunk += 4) {
            const uint4 first = ldmatrix(queries.at(lane % 16, chunk + lane / 16)),
                        second = ldmatrix(queries.at(lane % 16, chunk + 2 + lane / 16));
#pragma unroll
            for (int n = 0; n < KEYS / 8; n++) {
                const uint4 k = ldmatrix(this->keys.at(8 * n + lane % 8, chunk + lane / 8));
                mma(scores[n], first, k.x, k.y);
                mma(scores[n], second, k.z, k.w);
            }
        }
    }

    __device__ void add_values(float (&outputs)[D / 8][4], Scores &probabilities) {
        if constexpr (KEYS == 8) {
            const uint4 a_fragment = as_a_fragment(probabilities[0], {0, 0, 0, 0});
#pragma unroll
            for (int chunk = 0; chunk < D / CHUNK; chunk += 4) {
                const uint4 v = ldmatrix_trans(this->values.at(lane_id() % 8, chunk + lane_id() / 8));
                const uint32_t columns[] = {v.x, v.y, v.z, v.w};
#pragma unroll
                for (int i = 0; i < 4; i++) mma(outputs[chunk + i], a_fragment, columns[i], 0);
            }
        } else {
#pragma unroll
            for (int n = 0; n < KEYS / 8; n += 2)
                mma_nn(outputs, as_a_fragment(probabilities[n], probabilities[n + 1]), this->values, 8 * n,
                       0);
        }
    }

    // A lane's four of the 16 dimensions in outputs n and n + 1: two neighbours at each of these places.
    static __device__ int2 places() {
        return {fragment_column(0), fragment_column(0) + 8};
    }
    static __device__ float4 four_outputs(const float *first, const float *second) {
        return {first[0], first[1], second[0], second[1]};
    }
};

// ldmatrix moves two values as one, and shifts alone make them operands. The keys' scales go to the
// scores and the values' to the probabilities. A lane gets four neighbouring dimensions of a key, so the
// queries are ordered to match. Of values it gets two keys' even dimension and their odd one, for an mma
// each.
template <int D, int KEYS>
struct Fp8Tile : Fp8Positions<D, KEYS> {
    using Stored = Fp8Eight;
    using Scores = float[KEYS / 8][4];
    // The probabilities make up for half of FP8_SHRINK, which keeps them and the outputs far from both ends
    // of their range.
    static constexpr float HALF_SHRINK = 0x1p60F;
    static_assert(HALF_SHRINK * HALF_SHRINK == FP8_SHRINK, "the outputs make up for the rest");

    __device__ void insert(bool is_value, int row, int chunk, Stored stored) {
        Fp8CacheRows<D, KEYS> &rows = is_value ? this->values : this->keys;
        rows.eight(row, chunk) = stored.values;
        if (chunk == 0) rows.scales[row] = stored.scale;
    }

    template <typename Queries>
    static __device__ void place_query(Queries &queries, int row, int chunk, uint4 values) {
        ((uint2 *)queries.at(row, chunk & ~1))[chunk % 2] = {values.x, values.z};
        ((uint2 *)queries.at(row, chunk | 1))[chunk % 2] = {values.y, values.w};
    }

    template <typename Queries>
    __device__ void score(Scores &scores, Queries &queries) {
        const int lane = lane_id();
#pragma unroll
        for (int chunk = 0; chunk < D / FP8_CHUNK; chunk += 2) {
            const uint4 first = ldmatrix(queries.at(lane % 16, 2 * chunk + lane / 16)),
                        second = ldmatrix(queries.at(lane % 16, 2 * chunk + 2 + lane / 16));
#pragma unroll
            for (int n = 0; n < KEYS / 8; n += 2) {
                const uint4 k = ldmatrix(this->keys.b_fragment_address(n, chunk));
                auto add = [](float(&accumulator)[4], uint4 q, uint32_t four) {
                    mma(accumulator, q, fp8_shrunk_pair(four, 0, 1), fp8_shrunk_pair(four, 2, 3));
                };
                add(scores[n], first, k.x), add(scores[n + 1], first, k.z);
                add(scores[n], second, k.y), add(scores[n + 1], second, k.w);
            }
        }
        apply_scales(scores, FP8_SHRINK, this->keys.scales);
    }

    __device__ void add_values(float (&outputs)[D / 8][4], Scores &probabilities) {
        apply_scales(probabilities, HALF_SHRINK, this->values.scales);
#pragma unroll
        for (int n = 0; n < KEYS / 8; n += 2) {
            const uint4 a_fragment = as_a_fragment(probabilities[n], probabilities[n + 1]);
            auto add = [&](int chunk, uint32_t early, uint32_t late) {
                mma(outputs[2 * chunk], a_fragment, fp8_shrunk_pair(early, 0, 2),
                    fp8_shrunk_pair(late, 0, 2));
                mma(outputs[2 * chunk + 1], a_fragment, fp8_shrunk_pair(early, 1, 3),
                    fp8_shrunk_pair(late, 1, 3));
            };
#pragma unroll
            for (int chunk = 0; chunk < D / FP8_CHUNK; chunk += 2) {
                const uint4 v =
                    ldmatrix_trans(this->values.at(8 * n + lane_id() % 16, chunk + lane_id() / 16));
                add(chunk, v.x, v.y), add(chunk + 1, v.z, v.w);
            }
        }
    }

    static __device__ int2 places() {
        return {2 * fragment_column(0), 2 * fragment_column(1)};
    }
    static __device__ float4 four_outputs(const float *even, const float *odd) {
        return {even[0] * HALF_SHRINK, odd[0] * HALF_SHRINK, even[1] * HALF_SHRINK, odd[1] * HALF_SHRINK};
    }

  private:
    static __device__ void apply_scales(Scores &scores, float factor, const float *scales) {
#pragma unroll
        for (int n = 0; n < KEYS / 8; n++) {
            const float2 two = ((const float2 *)scales)[4 * n + lane_id() % 4];
#pragma unroll
            for (int element = 0; element < 4; element++)
                scores[n][element] = scores[n][element] * factor * (element % 2 ? two.y : two.x);
        }
    }
};
