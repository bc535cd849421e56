// What a model's folder says about generating: defaults for requests, and end tokens.
#pragma once

#include "base/json.h"
#include "kernels/sampling.h"

// Of the stop strings of a request, and so of their default.
enum { MAX_STOP_STRINGS = 256, MAX_STOP_STRING_SIZE = 4096 };

// Neutral wherever the file is silent.
typedef struct {
    Sampling sampling;
    bool do_sample; // false asks for a temperature of 0, whatever `sampling` has
    bool skip_special_tokens;
    int max_new_tokens;        // 0 if not given
    const Json *stop_strings;  // a string or a list of them, or NULL
    const int32_t *suppressed; // tokens that are never drawn, each once; they may lie past the vocabulary
    int suppressed_count;
    const int32_t *end_tokens; // every eos_token_id of generation_config.json and config.json
    int end_token_count;
} GenerationConfig;

// Sets all but the end tokens, from the folder's generation_config.json, or its config.json where it has
// none. With a NULL folder they are neutral.
bool generation_config_load(Arena *arena, const char *folder, GenerationConfig *config, Error *error);
// Sets the end tokens. Either file may be missing. `hf_overrides` is JSON text that changes config.json, or
// NULL.
bool generation_config_load_end_tokens(Arena *arena, const char *folder, const char *hf_overrides,
                                       GenerationConfig *config, Error *error);
