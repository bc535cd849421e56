// A sequence's birth and death.
#include "engine/sequence.h"

#include "base/map.h"

static void *copy_of(const void *items, int count, size_t size) {
    return count ? memcpy(allocate(count, size), items, count * size) : NULL;
}

static uint64_t digest_of(uint64_t seed, const int32_t *tokens, int count) {
    return hash_bytes(seed, (Str){(const char *)tokens, count * sizeof *tokens});
}

Sequence *sequence_new(const GenerationRequest *request) {
    Sequence *sequence = NEW(Sequence, 1);
    sequence->holders = 1;
    ARRAY_APPEND(&sequence->tokens, request->prompt, request->prompt_count);

    GenerationRequest *own = &sequence->request;
    *own = *request;
    own->prompt = NULL;
    own->cache_salt = (Str){0};
    own->stop_tokens = copy_of(request->stop_tokens, request->stop_token_count, sizeof(int32_t));
    own->allowed_tokens = copy_of(request->allowed_tokens, request->allowed_token_count, sizeof(int32_t));
    own->biases = copy_of(request->biases, request->bias_count, sizeof(TokenBias));

    if (request->cache_salt.size) sequence->salt = hash_bytes(0, request->cache_salt);
    if (request->constraint) sequence->matcher = constraint_matcher_new(request->constraint);
    if (own->allowed_tokens) sequence->filter = digest_of(0, own->allowed_tokens, own->allowed_token_count);
    sequence->early_filter = own->stop_tokens
                                 ? digest_of(~sequence->filter, own->stop_tokens, own->stop_token_count)
                                 : sequence->filter;
    return sequence;
}

void sequence_drop(Sequence *sequence) {
    if (--sequence->holders > 0) return;
    INVARIANT(sequence->state == SEQUENCE_FINISHED);
    free((void *)sequence->request.stop_tokens);
    free((void *)sequence->request.allowed_tokens);
    free((void *)sequence->request.biases);
    constraint_matcher_free(sequence->matcher);
    free(sequence->tokens.items);
    free(sequence->table.ids.items);
    free(sequence);
}

void sequence_discard(Sequence *sequence) {
    sequence->state = SEQUENCE_FINISHED;
    sequence_drop(sequence);
}

bool sequence_stops_at(const Sequence *sequence, int32_t token) {
    for (int i = 0; i < sequence->request.stop_token_count; i++) {
        if (sequence->request.stop_tokens[i] == token) return true;
    }
    return false;
}
