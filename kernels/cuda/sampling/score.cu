// Log-probabilities of a row's target and of its likeliest tokens, in two passes over the row.
#include "kernels/cuda/sampling/team.cuh"

// One thread's two best tokens below a ceiling; 0 where it has none.
struct Rivals {
    Ranked first = 0, second = 0;

    __device__ Rivals(const Team &team, const float *logits, Ranked ceiling) {
        team.for_each(logits, [&](int token, float logit) {
            Ranked ranked = rank_token(logit, token);
            if (ranked >= ceiling) return;
            second = max(second, min(first, ranked));
            first = max(first, ranked);
        });
    }
};

static __global__ __launch_bounds__(TEAM_THREADS) void score(Score *scores, const float *logits,
                                                             int vocabulary, const int32_t *targets,
                                                             const int32_t *top_counts) {
    pdl_launch_dependents();
    pdl_wait();
    Team team(vocabulary);
    const int target = targets[team.row], top_count = top_counts[team.row];
    if (target < 0 || top_count < 0) return;
    logits += (size_t)team.row * vocabulary;
    Score &out = scores[team.row];

    Rivals rivals(team, logits, ~(Ranked)0);
    Ranked winner = team.reduce(rivals.first, Largest());
    const float best = ranked_value(winner);
    float mass = 0;
    team.for_each(logits, [&](int, float logit) { mass += __expf(logit - best); });
    const float log_mass = logf(team.reduce(mass, Sum()));
    if (team.is_leader()) out.logprob = logits[target] - best - log_mass;

    for (int place = 0; place < top_count; place++) {
        if (place > 0) winner = team.reduce(rivals.first, Largest());
        if (rivals.first != winner) continue;
        out.top_tokens[place] = ranked_token(winner);
        out.top_logprobs[place] = ranked_value(winner) - best - log_mass;
        // Only a thread that wins twice reads its tokens again.
        rivals.first = rivals.second;
        rivals.second = 0;
        if (!rivals.first) rivals = Rivals(team, logits, winner);
    }
}

void cuda_score(Device *base, Score *scores, const float *logits, int rows, int vocabulary,
                const int32_t *targets, const int32_t *top_counts) {
    CudaDevice *device = cuda_of(base);
    launch<score>(device, team_grid(device, rows), scores, logits, vocabulary, targets, top_counts);
}
