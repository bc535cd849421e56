// The stage that rewrites text before it is cut into words.
#pragma once

#include "text/tokenizer/component.h"

typedef struct {
    enum { NORMALIZE_NFC, NORMALIZE_PREPEND, NORMALIZE_REPLACE } kind;
    Str prefix;
    Replacement replacement;
} NormalizerStep;

// Zero changes nothing.
typedef struct {
    NormalizerStep steps[MOST_COMPONENTS];
    size_t count;
    bool lengthens; // a Replace does
} Normalizer;

bool normalizer_load(Normalizer *normalizer, const Json *component, Arena *arena, Error *error);
// The result is the text itself, or lives in `storage`.
Str normalizer_apply(const Normalizer *normalizer, Str text, Buffer *storage);
