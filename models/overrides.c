#include "models/overrides.h"

#include "base/json_values.h"
#include "base/numbers.h"

static const Json *without(Arena *arena, const Json *object, const char *key) {
    Json *members = ARENA_NEW(arena, Json, json_count(object));
    size_t count = 0;
    JSON_FOR_EACH (member, object) {
        if (!str_is(member->key, key)) members[count++] = *member;
    }
    Json rest = json_of_items(JSON_OBJECT, members, count);
    return ARENA_COPY(arena, &rest, 1);
}

// As json_merge, but where both have an object under one key, those are merged in turn.
static const Json *merge_deeply(Arena *arena, const Json *base, const Json *changes) {
    Json *members = ARENA_NEW(arena, Json, json_count(changes));
    for (size_t i = 0; i < json_count(changes); i++) {
        const Json *change = &changes->items[i];
        const Json *old = change->type == JSON_OBJECT ? json_member(base, change->key) : NULL;
        members[i] = json_is(old, JSON_OBJECT) ? *merge_deeply(arena, old, change) : *change;
        members[i].key = change->key;
    }
    Json merged = json_of_items(JSON_OBJECT, members, json_count(changes));
    return json_merge(arena, base, &merged);
}

// Moves the members of `rope` that may also stand in the config itself there, so that each has one place.
// Where both places have one, the same prevails as in transformers.
static const Json *with_rope(Arena *arena, const Json *config, const Json *rope) {
    static const struct {
        const char *key;
        bool inner_prevails;
    } HOISTED[] = {
        {"rope_theta", true}, {"partial_rotary_factor", true}, {"original_max_position_embeddings", false}};
    for (size_t i = 0; i < COUNT_OF(HOISTED); i++) {
        const char *key = HOISTED[i].key;
        const Json *inner = json_get(rope, key);
        if (inner && (HOISTED[i].inner_prevails || !json_get(config, key)))
            config = json_with(arena, config, key, *inner);
        rope = without(arena, rope, key);
    }
    const Json *old_type = json_get(rope, "type");
    if (old_type && !json_get(rope, "rope_type")) rope = json_with(arena, rope, "rope_type", *old_type);
    return json_with(arena, config, "rope_scaling", *without(arena, rope, "type"));
}

// transformers 5 renamed rope_scaling to rope_parameters, and moved rope_theta into it.
static const Json *in_hub_spelling(Arena *arena, const Json *config) {
    const Json *modern = json_member(config, STR("rope_parameters")),
               *rope = json_get(config, "rope_scaling");
    if (modern) config = without(arena, config, "rope_parameters");
    if (json_is(modern, JSON_OBJECT)) config = with_rope(arena, config, modern);
    if (json_is(rope, JSON_OBJECT)) return with_rope(arena, config, rope);
    if (!rope && !json_is(modern, JSON_OBJECT)) rope = modern;
    return rope ? json_with(arena, config, "rope_scaling", *rope) : config;
}

// A model that also sees nests the settings of its text side. They prevail, but for those of the whole.
static const Json *flattened(Arena *arena, const Json *config) {
    const Json *text = json_get(config, "text_config");
    config = in_hub_spelling(arena, config);
    if (!json_is(text, JSON_OBJECT)) return config;
    static const char *const OF_THE_WHOLE[] = {"architectures", "model_type", "tie_word_embeddings"};
    const Json *merged = json_merge(arena, config, in_hub_spelling(arena, text));
    for (size_t i = 0; i < COUNT_OF(OF_THE_WHOLE); i++) {
        const Json *own = json_get(config, OF_THE_WHOLE[i]);
        if (own) merged = json_with(arena, merged, OF_THE_WHOLE[i], *own);
    }
    return without(arena, merged, "text_config");
}

static const Json *read_overrides(Arena *arena, const char *text, Error *error) {
    const Json *overrides = json_parse(arena, str_from(text ? text : "{}"), error);
    if (json_is(overrides, JSON_OBJECT)) return flattened(arena, overrides);
    if (overrides) error_set(error, "it must be a JSON object");
    error_prefix(error, "--hf-overrides");
    return NULL;
}

const Json *config_with_overrides(Arena *arena, const Json *file, const char *hf_overrides, Error *error) {
    const Json *overrides = read_overrides(arena, hf_overrides, error);
    if (!overrides) return NULL;
    file = flattened(arena, file);
    // To switch the scaling off is to drop its factor too.
    if (str_is(json_string(json_get(json_get(overrides, "rope_scaling"), "rope_type")), "default"))
        file = without(arena, file, "rope_scaling");
    return merge_deeply(arena, file, overrides);
}

// Or, as with the last two, only asks vLLM for what is always allowed here.
static bool is_read_elsewhere(Str key) {
    return str_is(key, "architectures") || str_is(key, "model_type") || str_is(key, "quantization_config") ||
           str_is(key, "eos_token_id") || str_is(key, "is_matryoshka") ||
           str_is(key, "matryoshka_dimensions");
}

static bool refuse_key(const char *parent, Str key, Error *error) {
    return error_set(
        error,
        "--hf-overrides: %s%.*s is not in config.json and has no effect on this model; check its "
        "spelling, or leave it out",
        parent, STR_ARGS(key));
}

// A key is read if the config is refused once that key has a value that no setting takes. So no list of keys
// has to be kept in step with the architectures.
bool overrides_check_keys(Arena *arena, const Json *file, const char *hf_overrides,
                          bool (*accepts)(const Json *config), Error *error) {
    static const Json IMPOSSIBLE = {JSON_INTEGER, .integer = INT64_MIN, .number = (double)INT64_MIN};
    const Json *overrides = read_overrides(arena, hf_overrides, error);
    const Json *config = config_with_overrides(arena, file, hf_overrides, error);
    file = flattened(arena, file);
    JSON_FOR_EACH (member, overrides) {
        if (json_member(file, member->key) || is_read_elsewhere(member->key)) continue;
        if (accepts(json_with(arena, config, member->key.data, IMPOSSIBLE)))
            return refuse_key("", member->key, error);
    }
    JSON_FOR_EACH (member, json_get(overrides, "rope_scaling")) {
        if (json_member(json_get(file, "rope_scaling"), member->key)) continue;
        const Json *rope = json_with(arena, json_get(config, "rope_scaling"), member->key.data, IMPOSSIBLE);
        if (accepts(json_with(arena, config, "rope_scaling", *rope)))
            return refuse_key("rope_scaling.", member->key, error);
    }
    return true;
}
