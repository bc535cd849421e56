#include "text/tokenizer/config.h"

#include "base/file.h"
#include "base/json_values.h"
#include "base/settings.h"

static const Json *read_if_present(Arena *arena, const char *folder, const char *name, Error *error) {
    static const Json empty = {.type = JSON_OBJECT};
    const char *path = str_format(arena, "%s/%s", folder, name);
    return file_exists(path) ? settings_read_file(arena, path, error) : &empty;
}

const Json *tokenizer_config_read(Arena *arena, const char *folder, Error *error) {
    const Json *config = read_if_present(arena, folder, "tokenizer_config.json", error);
    // transformers reads the other file only beside a config of the old form, which it then overrides.
    if (!config || json_get(config, "added_tokens_decoder")) return config;
    const Json *legacy = read_if_present(arena, folder, "special_tokens_map.json", error);
    return legacy ? json_merge(arena, config, legacy) : NULL;
}

const Json *tokenizer_config_token(const Json *entry) {
    const Json *text = json_is(entry, JSON_OBJECT) ? json_get(entry, "content") : entry;
    return json_is(text, JSON_STRING) ? text : NULL;
}

static const Json *tokens_of(Arena *arena, const Json *object, Str key_suffix) {
    Json *tokens = ARENA_NEW(arena, Json, json_count(object));
    size_t count = 0;
    JSON_FOR_EACH (member, json_is(object, JSON_OBJECT) ? object : NULL) {
        const Json *text = tokenizer_config_token(member);
        if (text && str_ends_with(member->key, key_suffix))
            tokens[count++] = (Json){JSON_STRING, member->key, .string = text->string};
    }
    Json result = json_of_items(JSON_OBJECT, tokens, count);
    return ARENA_COPY(arena, &result, 1);
}

const Json *tokenizer_config_named_tokens(Arena *arena, const Json *config) {
    return json_merge(arena, tokens_of(arena, config, STR("_token")),
                      tokens_of(arena, json_get(config, "extra_special_tokens"), STR("")));
}
