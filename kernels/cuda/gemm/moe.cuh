// What the two forms of moe share: the job, and how a row is routed.
#pragma once

#include "kernels/cuda/argmax.cuh"
#include "kernels/cuda/gemm/gemm.cuh"

// One of the two matrices of every expert that is held.
struct Matrices {
    Linear first, shared;
    ptrdiff_t weight_stride, scale_stride; // from one expert to the next, in their own types
    int held_count;

    // As a Choice numbers them.
    __device__ Linear of(int expert) const {
        if (expert == held_count) return shared;
        Linear linear = first;
        if (linear.weight) {
            linear.weight += expert * weight_stride;
        } else {
            linear.fp8.values += expert * weight_stride;
            linear.fp8.scales += expert * scale_stride;
        }
        return linear;
    }
};

struct ExpertsJob {
    Bf16 *out, *gated;
    int gated_width;
    Residual in;
    const float *squares; // that in.deferred refers to
    const int32_t *slots; // the batch's
    Routing routing;
    int logits_a_row, first_held;
    const float *bias;
    Matrices gate_up, down;
    ExpertsWork work;

    __host__ __device__ int choices_a_row() const {
        return routing.chosen + 1;
    }

    // Where a row's choice of that place starts in `gated`.
    __device__ size_t gated_at(size_t row, int place) const {
        return row * gated_width + place * down.first.inputs;
    }

    // What finishes the row's norm. The whole warp calls it.
    __device__ float scale_of_row(int row) const {
        if (!in.deferred.parts) return 1;
        return rsqrtf(sum_of_squares<WARP>(squares, row, in.deferred.parts) / in.hidden_size +
                      in.deferred.epsilon);
    }
};

// experts_few.cu. The whole op; false if the rows are too many, or it cannot take this shape.
bool stream_experts(CudaDevice *device, const ExpertsJob &job, const Linear &router, Residual *residual,
                    const RmsNorm *norm);

// The shared memory of one warp that routes a row, or of a whole block. Bound by latency.
struct Router {
    // One warp reads the row's logits, and calls take(place, choice) on some lane for each of its places.
    template <typename Take>
    __device__ void route(const ExpertsJob &job, int row, Take take) {
        const float *logits = job.work.logits + (size_t)row * job.logits_a_row;
        decide<1>(
            job, job.slots[row] < 0, job.bias, [&](int i) { return logits[i]; }, take);
    }

    // The same by WARPS. Each logit is asked for once.
    template <int WARPS, typename Logit, typename Take>
    __device__ void decide(const ExpertsJob &job, bool is_padding, const float *bias, Logit logit,
                           Take take) {
        const Routing &routing = job.routing;
        const int lane = lane_id(), held_count = job.down.held_count;
        const bool has_groups = routing.kept_groups < routing.groups;
        // Then the logits are in the order of the merits, and a softmax of the chosen ones is all it takes.
        const bool is_plain = !routing.sigmoid && routing.renormalize && !bias && !has_groups;
        share<WARPS>(routing.count, [&](int i) { merits[i] = key_of(scores[i] = logit(i)); });
        if (!is_plain) score<WARPS>(routing, bias);
        share<WARPS>(-routing.count & 3, [&](int i) { merits[routing.count + i] = CLOSED; });
        meet<WARPS>();
        if (has_groups) close_weak_groups<WARPS>(routing);
        if (!is_padding) choose<WARPS>(routing); // whose logits may all tie, which is slow

        if (threadIdx.x % (WARPS * WARP) == WARPS * WARP - 1) {
            take(routing.chosen,
                 Choice{!is_padding && job.down.shared.outputs ? held_count : -1,
                        job.logits_a_row > routing.count ? sigmoid(logit(routing.count)) : 1});
        }
        if (warp_id() % WARPS > 0) return;
        const bool has_winner = lane < routing.chosen && !is_padding;
        const int own = has_winner ? winners[lane] - job.first_held : -1;
        float weight = has_winner ? scores[winners[lane]] : 0;
        if (is_plain && has_winner) weight = __expf(weight - scores[winners[0]]);
        const float total = reduce_lanes(weight, Sum()) + 1e-20F; // all the sigmoids may be 0
        weight *= routing.renormalize ? __fdividef(routing.scale, total) : routing.scale;
        if (lane < routing.chosen) take(lane, Choice{own >= 0 && own < held_count ? own : -1, weight});
    }

  private:
    static constexpr uint32_t CLOSED = 0; // below the key of every float
    float scores[MAX_EXPERTS];
    alignas(16) uint32_t merits[MAX_EXPERTS]; // as keys
    union {
        float of_warps[2][WARP];
        uint32_t strengths[MAX_EXPERTS / 2]; // of the groups, as keys
        uint16_t candidates[MAX_EXPERTS];
    };
    uint32_t least_merit;
    int candidate_count, winners[MAX_CHOSEN_EXPERTS];

    static __device__ uint32_t key_of(float value) {
        return pack_argmax(value, 0) >> 32;
    }

    static __device__ float value_of(uint32_t key) {
        return argmax_value((PackedArgmax)key << 32);
    }

    template <int WARPS>
    static __device__ void meet() {
        WARPS > 1 ? __syncthreads() : __syncwarp();
    }

    // Calls visit(i) for this thread's share of the indices below `count`.
    template <int WARPS, int AT_ONCE = (WARPS > 1 ? 1 : 4), typename Visit>
    static __device__ void share(int count, Visit visit) {
#pragma unroll AT_ONCE
        for (int i = threadIdx.x % (WARPS * WARP); i < count; i += WARPS * WARP) visit(i);
    }

    template <int WARPS, typename Combine>
    static __device__ float reduce(float value, float *of_warps, Combine combine) {
        value = reduce_lanes(value, combine);
        if (WARPS == 1) return value;
        if (lane_id() == 0) of_warps[warp_id()] = value;
        __syncthreads();
        return reduce_lanes<WARPS>(of_warps[lane_id() % WARPS], combine);
    }

    // Ranks the keys at index(0) to index(count - 1), and calls found(index, place) for each: on a whole
    // warp, where there are several.
    template <int WARPS, typename Index, typename Found>
    static __device__ void rank(const uint32_t *keys, int count, Index index, Found found) {
        constexpr int LANES = WARPS > 1 ? WARP : 1;
#pragma unroll 1
        for (int i = threadIdx.x % (WARPS * WARP) / LANES; i < count; i += WARPS * WARP / LANES) {
            const int own = index(i);
            int place = 0;
#pragma unroll(WARPS > 1 ? 1 : 4)
            for (int rival = threadIdx.x % LANES; rival < count; rival += LANES)
                place += keys[index(rival)] > keys[own] - (index(rival) < own);
            found(own, WARPS > 1 ? __reduce_add_sync(ALL_LANES, place) : place);
        }
        meet<WARPS>();
    }

    // From logits to scores and merits.
    template <int WARPS>
    __device__ void score(const Routing &routing, const float *bias) {
        float peak = -INFINITY, total = 0;
        if (!routing.sigmoid) {
            share<WARPS>(routing.count, [&](int i) { peak = fmaxf(peak, scores[i]); });
            peak = reduce<WARPS>(peak, of_warps[0], Largest());
            share<WARPS>(routing.count, [&](int i) { total += scores[i] = __expf(scores[i] - peak); });
            total = reduce<WARPS>(total, of_warps[1], Sum());
        }
        share<WARPS>(routing.count, [&](int i) {
            const float own = routing.sigmoid ? sigmoid(scores[i]) : __fdividef(scores[i], total);
            merits[i] = key_of(own + (bias ? bias[i] : 0)), scores[i] = own;
        });
    }

    template <int WARPS>
    __device__ void close_weak_groups(const Routing &routing) {
        const int size = (unsigned)routing.count / routing.groups;
#pragma unroll 1
        for (int group = warp_id() % WARPS; group < routing.groups; group += WARPS) {
            uint32_t first = CLOSED, second = CLOSED;
            share<1, 1>(size, [&](int i) {
                const uint32_t merit = merits[group * size + i];
                second = max(second, min(first, merit)), first = max(first, merit);
            });
            const uint32_t best = __reduce_max_sync(ALL_LANES, first);
            const bool has_best = lane_id() == log_2(__ballot_sync(ALL_LANES, first == best));
            second = __reduce_max_sync(ALL_LANES, has_best ? second : first);
            if (lane_id() == 0) strengths[group] = key_of(value_of(best) + value_of(second));
        }
        meet<WARPS>();
        auto close_if_weak = [&](int group, int place) {
            if (place < routing.kept_groups) return;
#pragma unroll 1
            for (int i = WARPS > 1 ? lane_id() : 0; i<size; i += WARPS> 1 ? WARP : 1)
                merits[group * size + i] = CLOSED;
        };
        rank<WARPS>(
            strengths, routing.groups, [](int i) { return i; }, close_if_weak);
    }

    // Each lane of a warp finds the best of its share of the merits. All the winners reach the worst of the
    // `chosen` best of those, and few others do: only they need ranking.
    template <int WARPS>
    __device__ void choose(const Routing &routing) {
        if (warp_id() % WARPS == 0) {
            uint32_t best = CLOSED;
            share<1, 1>(CEIL_DIV(routing.count, 4), [&](int i) {
                const uint4 four = ((const uint4 *)merits)[i];
                best = max(max(best, four.x), max(max(four.y, four.z), four.w));
            });
            int better = 0;
#pragma unroll
            for (int lane = 0; lane < WARP; lane++) better += __shfl_sync(ALL_LANES, best, lane) > best;
            const uint32_t least = ~__reduce_max_sync(ALL_LANES, better < routing.chosen ? ~best : 0);
            if (lane_id() == 0) least_merit = max(least, CLOSED + 1), candidate_count = 0;
        }
        meet<WARPS>();
        share<WARPS>(routing.count, [&](int i) {
            if (merits[i] >= least_merit) candidates[atomicAdd(&candidate_count, 1)] = i;
        });
        meet<WARPS>();
        auto keep_if_chosen = [&](int expert, int place) {
            if (place < routing.chosen && (WARPS == 1 || lane_id() == 0)) winners[place] = expert;
        };
        rank<WARPS>(
            merits, candidate_count, [&](int i) { return candidates[i]; }, keep_if_chosen);
    }
};
