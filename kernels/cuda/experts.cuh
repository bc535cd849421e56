// What the two forms of project_experts share: the job, and how a warp routes a row.
#pragma once

#include "kernels/cuda/matmul.cuh"
#include "kernels/cuda/ranking.cuh"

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
    Stream in;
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
        return rsqrtf(sum_of_squares<WARP>(squares, row, in.deferred.parts) / in.width + in.deferred.epsilon);
    }
};

// experts_few.cu. The whole op; false if the rows are too many.
bool stream_experts(CudaDevice *device, const ExpertsJob &job, const Linear &router, Stream *stream,
                    const Norm *norm);

// One warp's shared memory. Each lane looks after every 32nd entry.
struct Router {
    // Calls take(place, choice) on some lane, for each of the row's places.
    template <typename Take>
    __device__ void route(const ExpertsJob &job, int row, Take take) {
        const Routing &routing = job.routing;
        const float *logits = job.work.logits + (size_t)row * job.logits_a_row;
        const int lane = lane_id(), held_count = job.down.held_count;
        const bool is_padding = job.slots[row] < 0;
        const float shared_weight = job.logits_a_row > routing.count ? sigmoid(logits[routing.count]) : 1;
        score(routing, logits, job.bias);
        if (routing.kept_groups < routing.groups) close_weak_groups(routing);

        int own = 0;
        for (int place = 0; place < routing.chosen; place++) {
            const int best = take_best(merits, routing.count);
            if (place == lane) own = best;
        }
        __syncwarp();
        const float own_score = lane < routing.chosen ? scores[own] : 0;
        const float total = reduce_lanes(own_score, Sum()) + 1e-20F; // all the sigmoids may be 0
        own -= job.first_held;
        if (lane < routing.chosen) {
            take(lane, Choice{!is_padding && own >= 0 && own < held_count ? own : -1,
                              own_score * (routing.renormalize ? routing.scale / total : routing.scale)});
        }
        if (lane == 0)
            take(routing.chosen,
                 Choice{!is_padding && job.down.shared.outputs ? held_count : -1, shared_weight});
    }

  private:
    static constexpr uint32_t CLOSED = 0; // below the key of every float
    float scores[MAX_EXPERTS];
    uint32_t merits[MAX_EXPERTS], strengths[MAX_EXPERTS / 2]; // as keys

    static __device__ uint32_t key_of(float value) {
        return rank_token(value, 0) >> 32;
    }

    // Closes the highest of the open keys, the first on a tie, and returns its index.
    static __device__ int take_best(uint32_t *keys, int count) {
        uint32_t own_key = CLOSED, own = 0;
#pragma unroll 8
        for (int i = lane_id(); i < count; i += WARP) {
            if (keys[i] > own_key) own_key = keys[i], own = i;
        }
        const bool is_highest = __reduce_max_sync(ALL_LANES, own_key) == own_key;
        const int best = ~__reduce_max_sync(ALL_LANES, is_highest ? ~own : 0);
        if (best % WARP == lane_id()) keys[best] = CLOSED;
        return best;
    }

    __device__ void score(const Routing &routing, const float *logits, const float *bias) {
        float peak = -INFINITY, total = 0;
#pragma unroll 8
        for (int i = lane_id(); i < routing.count; i += WARP) {
            peak = fmaxf(peak, scores[i] = logits[i]);
            merits[i] = __float_as_uint(bias ? bias[i] : 0);
        }
        if (!routing.sigmoid) {
            peak = reduce_lanes(peak, Largest());
#pragma unroll 4
            for (int i = lane_id(); i < routing.count; i += WARP)
                total += scores[i] = __expf(scores[i] - peak);
            total = reduce_lanes(total, Sum());
        }
#pragma unroll 4
        for (int i = lane_id(); i < routing.count; i += WARP) {
            scores[i] = routing.sigmoid ? sigmoid(scores[i]) : __fdividef(scores[i], total);
            merits[i] = key_of(scores[i] + __uint_as_float(merits[i]));
        }
    }

    __device__ void close_weak_groups(const Routing &routing) {
        const int size = routing.count / routing.groups;
        __syncwarp();
        for (int group = lane_id(); group < routing.groups; group += WARP) {
            uint32_t first = CLOSED, second = CLOSED;
#pragma unroll 8
            for (int i = group * size; i < (group + 1) * size; i++)
                second = max(second, min(first, merits[i])), first = max(first, merits[i]);
            strengths[group] = key_of(ranked_value((Ranked)first << 32) + ranked_value((Ranked)second << 32));
        }
        for (int i = 0; i < routing.kept_groups; i++) take_best(strengths, routing.groups);
        __syncwarp();
#pragma unroll 4
        for (int i = lane_id(); i < routing.count; i += WARP) {
            if (strengths[i / size] != CLOSED) merits[i] = CLOSED;
        }
    }
};
