// A choice's log-probabilities, kept as the JSON that they will be sent as.
#pragma once

#include "server/openai/request.h"

// Set the first two fields; zero the rest.
typedef struct {
    const Request *request;
    TokenLabels *labels;
    // The insides of lists. A chat has only the first, of objects; a completion has all four.
    Buffer tokens, values, rivals, offsets;
} Logprobs;

// `score` is NULL for a prompt's first token. `offset` is where the token's text starts, in characters.
void logprobs_add(Logprobs *logprobs, int32_t token, const Score *score, size_t offset);
// Writes what was added since the last call, or null if the request wants none.
void logprobs_write(Logprobs *logprobs, Buffer *out);
void logprobs_free(Logprobs *logprobs);
