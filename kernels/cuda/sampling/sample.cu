// Draws a token from each row as kernels/sampling.h defines it, in a few passes over the row and with no
// sort.
//
// Top-k finds its cut with a coarse histogram of the depth keys, then a fine one. Top-p needs no cut: the
// winner among more tokens is also the winner among fewer, if it is one of them. So it draws, checks the
// mass above the winner, and only if that is too much draws again from the likelier tokens.
#include "kernels/cuda/sampling/team.cuh"

constexpr int BINS = 2 * TEAM_THREADS;
static_assert(BINS * BINS == DEPTH_KEYS, "two histograms must resolve a key");

// Each [rows, vocabulary in whole runs].
struct Changes {
    float *logits;
    unsigned *tallies; // zero between kernels
};

// Writes this block's slice of the changed logits. Only the first pass touches every token.
static __device__ void change_logits(const Team &team, Changes out, const float *logits, const uint32_t *mask,
                                     const Draw &draw, const Batch &batch) {
    constexpr unsigned IN_PROMPT = 1, GENERATED = 2;
    auto is_ours = [&](int token) { return token >= team.begin && token < team.end; };
    team.for_each_run(logits, [&](int first, const float *run) {
        if (first >= team.end) return;
        const uint32_t allowed = mask ? mask[first / 32] >> first % 32 : ~0U;
        Team::Run changed;
#pragma unroll
        for (int i = 0; i < RUN; i++) changed.logits[i] = allowed >> i & 1 ? run[i] : -INFINITY;
        *(Team::Run *)(out.logits + first) = changed;
    });
    __syncthreads();
    for (int i = threadIdx.x; i < draw.bias_count; i += TEAM_THREADS) {
        const TokenBias entry = batch.biases[draw.first_bias + i];
        if (is_ours(entry.token)) out.logits[entry.token] += entry.bias;
    }

    const Span span = batch.spans[draw.span];
    auto for_each_seen = [&](auto visit) {
        for (int i = threadIdx.x; i < span.length && sampling_has_penalty(&draw.sampling);
             i += TEAM_THREADS) {
            int token = batch.history[slot_of(batch, span.first_block, i)];
            if (is_ours(token)) visit(token, i);
        }
        __syncthreads();
    };
    for_each_seen([&](int token, int position) {
        position < draw.prompt_count ? atomicOr(&out.tallies[token], IN_PROMPT)
                                     : atomicAdd(&out.tallies[token], GENERATED);
    });
    for_each_seen([&](int token, int) {
        unsigned tally = atomicExch(&out.tallies[token], 0); // only one of a token's places gets it
        if (tally)
            out.logits[token] =
                penalize(&draw.sampling, out.logits[token], tally & IN_PROMPT, tally / GENERATED);
    });
}

struct Crossing {
    int bin;    // the first at which the running count reaches the target, or else the last
    int target; // what that bin must still supply
};

// Thread t holds bins 2t and 2t + 1.
static __device__ Crossing find_crossing(int2 bins, int target) {
    __shared__ int warp_sums[WARP];
    __shared__ Crossing crossing;
    const int own = bins.x + bins.y, through = running_sum(own);
    if (lane_id() == WARP - 1) warp_sums[warp_id()] = through;
    __syncthreads();
    target -= __reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? warp_sums[lane_id()] : 0) + through - own;
    if (target > 0 && (own >= target || threadIdx.x == TEAM_THREADS - 1)) {
        crossing = bins.x >= target ? Crossing{2 * (int)threadIdx.x, target}
                                    : Crossing{2 * (int)threadIdx.x + 1, target - bins.x};
    }
    __syncthreads();
    return crossing;
}

struct Depths {
    const float *logits;
    float best, inverse_temperature;

    __device__ float of(float logit) const {
        return depth_of(logit, best, inverse_temperature);
    }

    // Against the best token; 0 if the key is over `limit`.
    __device__ float odds(float logit, int limit) const {
        return of(logit) < (float)(limit + 1) / KEYS_PER_DEPTH ? exp2_approx(-of(logit) * (float)M_LOG2E) : 0;
    }
};

// The key of the count-th likeliest token, or `limit` if that is lower.
static __device__ int key_of_place(const Team &team, const Depths &depths, int limit, int count) {
    __shared__ int histogram[BINS];
    int coarse = 0;
#pragma unroll 1
    for (bool fine = false;; fine = true) {
        histogram[2 * threadIdx.x] = histogram[2 * threadIdx.x + 1] = 0;
        __syncthreads();
        team.for_each(depths.logits, [&](int, float logit) {
            const unsigned key = depth_key(depths.of(logit));
            if (key <= limit && (!fine || key / BINS == coarse))
                atomicAdd(&histogram[fine ? key % BINS : key / BINS], 1);
        });
        team.sync();
        int2 bins = {team.sum_of_copies(&histogram[2 * threadIdx.x]),
                     team.sum_of_copies(&histogram[2 * threadIdx.x + 1])};
        team.sync();
        Crossing crossing = find_crossing(bins, count);
        if (fine) return min(coarse * BINS + crossing.bin, limit);
        coarse = crossing.bin;
        count = crossing.target;
    }
}

static __device__ Ranked find_best(const Team &team, const float *logits) {
    float best = -INFINITY;
    int best_token = 0;
    team.for_each(logits, [&](int token, float logit) {
        logit = fminf(logit, INFINITY); // NaN becomes infinity
        if (logit > best) best = logit, best_token = token;
    });
    return team.reduce(rank_token(best, best_token), Largest());
}

// The draw among one warp's tokens whose key is at most `limit`.
struct Contest {
    Ranked winner = 0;
    float mass = 0; // of this thread's

    // Noise is at most -log(fraction), so nearly every run is seen to lose without a logarithm. No token
    // matters that loses to the likeliest, which is in every draw.
    __device__ Contest(const Team &team, const Depths &depths, int limit, uint64_t seed, int likeliest) {
        auto just_under_exp = [](float value) { return 0.999F * __expf(value); };
        float bar = just_under_exp(draw_noise(seed, likeliest));
        team.for_each_run(depths.logits, [&](int first, const float *run) {
            bool may_win[RUN], any = false;
#pragma unroll
            for (int i = 0; i < RUN; i++) {
                const float odds = depths.odds(run[i], limit);
                mass += odds;
                any |= may_win[i] = odds > bar * draw_fraction(seed, first + i);
            }
            if (!__any_sync(ALL_LANES, any)) return;
#pragma unroll
            for (int i = 0; i < RUN; i++) {
                if (may_win[i])
                    winner =
                        max(winner, rank_token(draw_noise(seed, first + i) - depths.of(run[i]), first + i));
            }
            winner = reduce_lanes(winner, Largest());
            bar = fmaxf(bar, just_under_exp(ranked_value(winner)));
        });
    }
};

static __device__ int draw_token(const Team &team, const float *logits, const Sampling &sampling,
                                 int position) {
    const Ranked best = find_best(team, logits);
    if (!isfinite(ranked_value(best))) return NO_TOKEN;
    if (sampling_is_greedy(&sampling)) return ranked_token(best);

    const Depths depths = {logits, ranked_value(best), 1 / sampling.temperature};
    const uint64_t seed = draw_seed(&sampling, position);
    int limit = min_p_key(&sampling);
    if (sampling.top_k > 0) limit = key_of_place(team, depths, limit, sampling.top_k);
    Ranked own = 0;
    int own_key = INT_MAX;
    for (float nucleus = 0, mass = 0;;) { // each turn lowers the limit, and halves the mass on average
        if (own_key > limit) {            // other warps' winners still stand
            const Contest contest(team, depths, limit, seed, ranked_token(best));
            own = contest.winner, mass = contest.mass;
            own_key = own ? depth_key(depths.of(logits[ranked_token(own)])) : -1;
        }
        const int token = ranked_token(team.reduce(own, Largest()));
        if (sampling.top_p >= 1) return token;
        limit = depth_key(depths.of(logits[token])) - 1;
        if (limit < 0) return token;
        if (nucleus == 0) nucleus = sampling.top_p * team.reduce(mass, Sum());
        float above = 0;
        team.for_each(logits, [&](int, float logit) { above += depths.odds(logit, limit); });
        if (team.reduce(above, Sum()) < nucleus) return token;
    }
}

static __global__ __launch_bounds__(TEAM_THREADS) void sample(int32_t *tokens, const float *logits,
                                                              Changes scratch, int vocabulary,
                                                              const Draw *draws, const Batch batch) {
    pdl_launch_dependents();
    Team team(vocabulary);
    const Draw &draw = draws[team.row];
    const int position = batch.spans[draw.span].length;
    logits += (size_t)team.row * vocabulary;
    pdl_wait();
    if (draw_changes_logits(&draw)) {
        const size_t start = (size_t)team.row * ROUND_UP(vocabulary, RUN);
        change_logits(team, {scratch.logits + start, scratch.tallies + start}, logits,
                      draw_mask(&draw, &batch, vocabulary), draw, batch);
        logits = scratch.logits + start;
    }
    int token = draw_token(team, logits, draw.sampling, position);
    if (team.is_leader()) tokens[team.row] = token;
}

void cuda_sample(Device *base, int32_t *tokens, const float *logits, int rows, int vocabulary,
                 const Draw *draws, const Batch *batch) {
    CudaDevice *device = cuda_of(base);
    launch<sample>(device, team_grid(device, rows), tokens, logits,
                   Changes{device->scratch.changed_logits, device->scratch.tallies}, vocabulary, draws,
                   *batch);
}
