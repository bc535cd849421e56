// The model's tokens as the file spells them, by text and by id.
#pragma once

#include "base/json.h"
#include "base/map.h"

enum { NO_TOKEN = MAP_ABSENT, MOST_TOKENS = 1 << 22 };

typedef struct {
    Map ids;      // release with map_free
    Str *texts;   // an unused id's data is NULL
    int32_t size; // one more than the largest id
} Vocabulary;

bool vocabulary_load(Vocabulary *vocabulary, const Json *vocab, Arena *arena, Error *error);
