// Reads the "vocab" object.
#include "text/tokenizer/vocabulary.h"

#include "base/numbers.h"

bool vocabulary_load(Vocabulary *vocabulary, const Json *vocab, Arena *arena, Error *error) {
    if (!json_is(vocab, JSON_OBJECT)) return error_set(error, "\"vocab\" must map tokens to ids");
    size_t bytes = 0;
    JSON_FOR_EACH (entry, vocab) {
        if (!json_is(entry, JSON_INTEGER) || entry->integer < 0 || entry->integer >= MOST_TOKENS) {
            return error_set(error, "the id of \"%.*s\" must be a whole number from 0 to %d",
                             STR_ARGS(entry->key), MOST_TOKENS - 1);
        }
        vocabulary->size = MAX(vocabulary->size, (int32_t)entry->integer + 1);
        bytes += entry->key.size;
    }
    vocabulary->texts = ARENA_NEW(arena, Str, (size_t)vocabulary->size);
    char *packed = ARENA_NEW(arena, char, bytes + 1); // close together, for the cache's sake
    JSON_FOR_EACH (entry, vocab) {
        Str *text = &vocabulary->texts[entry->integer];
        if (text->data) return error_set(error, "two tokens have the id %d", (int)entry->integer);
        *text = (Str){memcpy(packed, entry->key.data, entry->key.size), entry->key.size};
        packed += text->size;
        *map_entry(&vocabulary->ids, *text) = (int32_t)entry->integer;
    }
    return true;
}
