// Whether a model generates or embeds, and how it embeds: by the final hidden state of a prompt's last token.
#pragma once

#include "base/json.h"

// In the order of --runner's choices.
typedef enum { RUNNER_AUTO, RUNNER_GENERATE, RUNNER_POOLING } RunnerKind;

// Zero if the model generates.
typedef struct {
    int size; // of an embedding
    bool normalize;
} Pooling;

// RUNNER_AUTO embeds with a model that sentence-transformers saved, or whose architecture has no lm_head.
// `changes` is the object of --pooler-config, or NULL.
bool pooling_load(const char *folder, const char *hf_overrides, RunnerKind runner, const Json *changes,
                  Pooling *pooling, Error *error);
