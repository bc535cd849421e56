// The stages of tokenizer.json share one shape: an object with a "type", or a Sequence of them.
#pragma once

#include "base/json.h"

// In bytes. With the limits on repeated steps, it keeps a file from making a text grow without bound.
enum { LONGEST_INSERTION = 8 };
enum { MOST_COMPONENTS = 16 }; // bounds how deep a stage recurses

// A stage keeps what is of a fixed size in the arena, which is the tokenizer's.
typedef bool ComponentReader(void *stage, Str type, const Json *component, Arena *arena, Error *error);

// Calls `read` on each component in order. A Sequence keeps its members under `list_key`.
bool components_read(const Json *component, const char *list_key, ComponentReader *read, void *stage,
                     Arena *arena, Error *error);
bool component_refuse(Str type, const char *supported, Error *error);

static inline bool component_flag(const Json *component, const char *key, bool fallback) {
    const Json *flag = json_get(component, key);
    return flag ? json_is_true(flag) : fallback;
}

// Replace, which is both a normalizer and a decoder.
typedef struct {
    Str from, to;
} Replacement;

bool replacement_read(Replacement *replacement, const Json *component, Arena *arena, Error *error);
void replacement_apply(Replacement replacement, Str text, Buffer *out);

// Metaspace, which is both a pre-tokenizer and a decoder.
typedef struct {
    Str mark; // stands for a space
    enum { PREPEND_ALWAYS, PREPEND_FIRST, PREPEND_NEVER } prepend;
} Metaspace;

bool metaspace_read(Metaspace *metaspace, const Json *component, Arena *arena, Error *error);
