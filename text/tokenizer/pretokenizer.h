// The stage that cuts text into words, across which no token reaches.
#pragma once

#include "base/json.h"
#include "text/tokenizer/pattern.h"

// Zero leaves the text as one word.
typedef struct {
    ARRAY(struct PretokenizerStep) steps;
} Pretokenizer;

bool pretokenizer_load(Pretokenizer *pretokenizer, const Json *component, Arena *arena, Error *error);
void pretokenizer_free(Pretokenizer *pretokenizer);

// `take` is given each word in order, never an empty one, and may not keep it.
typedef struct {
    void (*take)(void *context, Str word);
    void *context;
} WordSink;

// `at_start` says that nothing, not even an added token, comes before this text.
void pretokenizer_split(const Pretokenizer *pretokenizer, Matcher *matcher, Str text, bool at_start,
                        WordSink sink);
