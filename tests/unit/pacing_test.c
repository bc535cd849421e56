// The size of a long prompt's chunks, with and without a stream beside it.
#include "engine/pacing.h"

#include "tests/unit/check.h"

enum { FULL = 8192, PROMPT = 1 << 20 };

static int chunk_at(int depth, bool beside_stream, EngineLimits limits) {
    Sequence stream = {{.prompt_count = 8, .max_tokens = 8}, .tokens.count = 9, .computed = 8};
    Sequence prompt = {{.prompt_count = PROMPT, .max_tokens = 8}, .tokens.count = PROMPT, .computed = depth};
    SequenceQueue running = TAILQ_HEAD_INITIALIZER(running), waiting = TAILQ_HEAD_INITIALIZER(waiting);
    if (beside_stream) TAILQ_INSERT_TAIL(&running, &stream, in_queue);
    TAILQ_INSERT_TAIL(&running, &prompt, in_queue);
    limits.max_num_batched_tokens = FULL;
    int bound = pace_step(&limits, &running, &waiting).prompt_tokens;
    return bound < FULL ? bound : FULL;
}

int main(void) {
    for (int stages = 1; stages <= 2; stages++) {
        EngineLimits dense = {.stages = stages}, sparse = {.stages = stages, .sparsity = 16};
        CHECK(chunk_at(0, true, dense) == FULL && chunk_at(20000, true, dense) == FULL);
        CHECK(chunk_at(30000, true, dense) == FULL / 2 && chunk_at(100000, true, dense) == FULL / 4);
        CHECK(chunk_at(900000, true, dense) == 256 && chunk_at(900000, true, sparse) == FULL / 2);
        CHECK(chunk_at(100000, false, dense) == FULL);
    }
}
