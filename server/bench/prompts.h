// Random prompts of a given length, from whatever is known of the model's vocabulary.
#pragma once

#include "base/random.h"
#include "server/bench/client.h"
#include "text/tokenizer/tokenizer.h"

typedef struct {
    Client *client;
    Tokenizer *tokenizer; // NULL leaves tokenizing to the server
    Tokens alphabet;      // the ids that prompts are drawn from
    bool as_text;
    bool as_words; // there is no tokenizer here or there, so ids stand for short English words
    Tokens prefix;
} Prompts;

// `vocabulary` is the size that the server states, or 0. Close it even after an error.
bool prompts_open(Prompts *prompts, Client *client, const BenchOptions *options, int vocabulary,
                  Error *error);
void prompts_close(Prompts *prompts);

// Appends, as JSON, the prefix and `length` more tokens: a string if `as_text`, else an array of ids.
bool prompts_write(Prompts *prompts, Random *random, int length, Buffer *out, Error *error);
