#include "engine/pacing.h"

#include <limits.h>

#include "base/numbers.h"

// Fewer tokens than this cost a GPU about as much, since it reads all weights for them. Each expert needs as
// many.
enum { LEAST_CHUNK = 192 };
// The prompts at hand are spread over so many rounds of the pipeline, which lets steps grow and shrink
// gently.
enum { ROUNDS = 4 };

Pace pace_step(const EngineLimits *limits, const SequenceQueue *running, const SequenceQueue *waiting) {
    if (limits->stages <= 1) return (Pace){INT_MAX, INT_MAX};
    int decoding = 0, count = 0;
    int64_t prompt_tokens = 0;
    for (const Sequence *sequence = TAILQ_FIRST(running); sequence;
         sequence = TAILQ_NEXT(sequence, in_queue)) {
        int left = sequence_tokens_left(sequence);
        decoding += left <= 1;
        prompt_tokens += left > 1 ? left : 0;
        count++;
    }
    for (const Sequence *sequence = TAILQ_FIRST(waiting); sequence && count++ < limits->max_num_seqs;
         sequence = TAILQ_NEXT(sequence, in_queue))
        prompt_tokens += sequence_tokens_left(sequence);
    int64_t chunk =
        MAX(CEIL_DIV(prompt_tokens, ROUNDS * limits->stages), LEAST_CHUNK * MAX(limits->sparsity, 1));
    return (Pace){CEIL_DIV(decoding, limits->stages), (int)MIN(chunk, INT_MAX)};
}
