#include "text/tokenizer/config.h"

#include "base/json_values.h"
#include "base/numbers.h"
#include "base/settings.h"

// Each class has a twin whose name ends in Fast.
static bool has_class(const Json *config, const char *name) {
    Str given = json_string(json_get(config, "tokenizer_class"));
    if (str_ends_with(given, STR("Fast"))) given.size -= strlen("Fast");
    return str_is(given, name);
}

static const Json *parse_constant(Arena *arena, const char *text) {
    Error unused;
    const Json *value = json_parse(arena, str_from(text), &unused);
    INVARIANT(value);
    return value;
}

// Where the files are silent, transformers takes these from the class, and chat templates print them.
static const Json *with_default_tokens(Arena *arena, const Json *config) {
    static const struct {
        const char *name, *tokens;
    } CLASSES[] = {
        {"LlamaTokenizer", "{\"bos_token\": \"<s>\", \"eos_token\": \"</s>\"}"},
        {"GPT2Tokenizer", "{\"bos_token\": \"<|endoftext|>\", \"eos_token\": \"<|endoftext|>\"}"},
        {"Qwen2Tokenizer", "{\"eos_token\": \"<|endoftext|>\"}"},
    };
    for (size_t i = 0; i < COUNT_OF(CLASSES); i++) {
        if (has_class(config, CLASSES[i].name))
            return json_merge(arena, parse_constant(arena, CLASSES[i].tokens), config);
    }
    return config;
}

const Json *tokenizer_config_read(Arena *arena, const char *folder, Error *error) {
    const Json *config = settings_read_optional(arena, folder, "tokenizer_config.json", error);
    if (!config) return NULL;
    config = with_default_tokens(arena, config);
    // transformers reads the other file only beside a config of the old form, which it then overrides.
    if (json_get(config, "added_tokens_decoder")) return config;
    const Json *legacy = settings_read_optional(arena, folder, "special_tokens_map.json", error);
    return legacy ? json_merge(arena, config, legacy) : NULL;
}

static bool is_false(const Json *value) {
    return json_is(value, JSON_BOOL) && !value->boolean;
}

// Byte-level vocabularies, such as DeepSeek's, also go by the name of LlamaTokenizer. These stages would lose
// their spaces, so only a SentencePiece vocabulary, with its byte fallback, gets them.
const Json *tokenizer_config_apply(Arena *arena, const Json *config, const Json *file) {
    if (!has_class(config, "LlamaTokenizer") || !is_false(json_get(config, "legacy")) ||
        !json_is_true(json_get(json_get(file, "model"), "byte_fallback")))
        return file;
    bool prefixed = !is_false(json_get(config, "add_prefix_space"));
    const char *stages = str_format(
        arena,
        "{\"normalizer\": null, \"pre_tokenizer\": "
        "{\"type\": \"Metaspace\", \"replacement\": \"▁\", \"prepend_scheme\": \"%s\", \"split\": false}, "
        "\"decoder\": {\"type\": \"Sequence\", \"decoders\": ["
        "{\"type\": \"Replace\", \"pattern\": {\"String\": \"▁\"}, \"content\": \" \"}, "
        "{\"type\": \"ByteFallback\"}, {\"type\": \"Fuse\"}%s]}}",
        prefixed ? "first" : "never",
        prefixed ? ", {\"type\": \"Strip\", \"content\": \" \", \"start\": 1, \"stop\": 0}" : "");
    return json_merge(arena, file, parse_constant(arena, stages));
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
