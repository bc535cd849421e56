#include "engine/pacing.h"

#include <limits.h>

#include "base/numbers.h"

// Fewer tokens than this cost a GPU about as much, since it reads all weights for them. Each expert needs as
// many.
enum { LEAST_CHUNK = 192 };
// The prompts at hand are spread over so many rounds of the pipeline, which lets steps grow and shrink
// gently.
enum { ROUNDS = 4 };
// At about this depth, a prompt token's attention costs as much as its products: 15,000 in Llama-3.2-1B, and
// 27,000 in Llama-3.1-8B.
enum { EVEN_DEPTH = 16384 };

typedef struct {
    int count, decoding;
    int64_t prompt_tokens; // that are left
    int deepest_prompt;    // the most tokens that an unfinished one has computed
} Work;

static Work work_of(const SequenceQueue *running) {
    Work work = {0};
    for (const Sequence *sequence = TAILQ_FIRST(running); sequence;
         sequence = TAILQ_NEXT(sequence, in_queue)) {
        int left = sequence_tokens_left(sequence);
        work.count++;
        if (left <= 1) {
            work.decoding++;
        } else {
            work.prompt_tokens += left;
            work.deepest_prompt = MAX(work.deepest_prompt, sequence->computed);
        }
    }
    return work;
}

static int least_chunk(const EngineLimits *limits) {
    return LEAST_CHUNK * MAX(limits->sparsity, 1);
}

// In the products of one token.
static double chunk_cost(int chunk, int depth) {
    return chunk * (1 + (depth + chunk / 2.0) / EVEN_DEPTH);
}

// It costs at most twice a full chunk at a prompt's start. Halving keeps attention's tiles whole.
static int chunk_beside_streams(const EngineLimits *limits, int depth) {
    int chunk = limits->max_num_batched_tokens;
    double most = 2 * chunk_cost(chunk, 0);
    while (chunk_cost(chunk, depth) > most && chunk / 2 >= least_chunk(limits)) chunk /= 2;
    return chunk;
}

Pace pace_step(const EngineLimits *limits, const SequenceQueue *running, const SequenceQueue *waiting) {
    Work work = work_of(running);
    int chunk = work.decoding ? chunk_beside_streams(limits, work.deepest_prompt) : INT_MAX;
    if (limits->stages <= 1) return (Pace){INT_MAX, chunk};
    for (const Sequence *sequence = TAILQ_FIRST(waiting); sequence && work.count++ < limits->max_num_seqs;
         sequence = TAILQ_NEXT(sequence, in_queue))
        work.prompt_tokens += sequence_tokens_left(sequence);
    int64_t even = MAX(CEIL_DIV(work.prompt_tokens, ROUNDS * limits->stages), least_chunk(limits));
    return (Pace){CEIL_DIV(work.decoding, limits->stages), (int)MIN(even, chunk)};
}
