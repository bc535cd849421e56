// Why a request gets an error. Each protocol has its own shape for it.
#pragma once

#include "server/http/server.h"

// Zero means that nothing is wrong.
typedef struct {
    int status;
    char field[96]; // empty if no field is to blame
    Error error;
    size_t prompt_tokens, most_prompt_tokens; // zero unless the context is too short for the prompt
} Refusal;

// Only the first refusal is kept, so a reader may go on and check once at its end. Returns false.
bool refuse(Refusal *refusal, int status, const char *field, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
// If the holding was refused memory, that replaces any other refusal, which may only be its consequence.
// `never` is the status for a request that cannot ever fit.
bool refusal_check_memory(Refusal *refusal, const Holding *holding, int never);
