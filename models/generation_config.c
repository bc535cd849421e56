#include "models/generation_config.h"

#include "base/file.h"
#include "base/map.h"
#include "base/numbers.h"
#include "models/config.h"

enum { MAX_END_TOKENS = 256 };

// Each changes what transformers generates.
static const Unsupported UNSUPPORTED[] = {
    {"num_beams", "1"},
    {"penalty_alpha", "0"},
    {"dola_layers", NULL},
    {"guidance_scale", "1"},
    {"typical_p", "1"},
    {"top_h", NULL},
    {"epsilon_cutoff", "0"},
    {"eta_cutoff", "0"},
    {"no_repeat_ngram_size", "0"},
    {"encoder_no_repeat_ngram_size", "0"},
    {"encoder_repetition_penalty", "1"},
    {"exponential_decay_length_penalty", NULL},
    {"min_length", "0"},
    {"min_new_tokens", "0"},
    {"begin_suppress_tokens", "[]"},
    {"sequence_bias", "[]"},
    {"forced_bos_token_id", NULL},
    {"forced_eos_token_id", NULL},
    {"force_words_ids", "[]"},
    {"constraints", "[]"},
    {"token_healing", "false"},
    {"watermarking_config", NULL},
};

// A lone value stands for a list of one.
static Json as_list(const Json *value) {
    return json_is(value, JSON_ARRAY) ? *value : (Json){JSON_ARRAY, .items = value, .count = value != NULL};
}

static void add_end_tokens(Settings *settings, int32_t *tokens, int *count) {
    const Json *given = json_get(settings->object, "eos_token_id");
    Json list = as_list(given);
    JSON_FOR_EACH (id, &list) {
        if (!json_is(id, JSON_INTEGER) || id->integer > INT32_MAX || list.count > MAX_END_TOKENS) {
            settings_refuse(settings, "eos_token_id", given, "a token id, or a list of at most 256");
            return;
        }
        bool wanted = id->integer >= 0; // some files say "none" with -1
        for (int i = 0; i < *count; i++) wanted = wanted && tokens[i] != id->integer;
        if (wanted) tokens[(*count)++] = (int32_t)id->integer;
    }
}

static Sampling read_sampling(Settings *settings) {
    int top_k = setting_integer(settings, "top_k", 0, -1, INT32_MAX);
    return (Sampling){
        .temperature = (float)setting_number(settings, "temperature", 1, 0, 1e6),
        .top_p = (float)setting_number(settings, "top_p", 1, 0, 1),
        .min_p = (float)setting_number(settings, "min_p", 0, 0, 1),
        .top_k = top_k < 0 ? 0 : top_k,
        .repetition_penalty = (float)setting_number(settings, "repetition_penalty", 1, 1e-6, 1e6),
        .presence_penalty = (float)setting_number(settings, "presence_penalty", 0, -2, 2),
        .frequency_penalty = (float)setting_number(settings, "frequency_penalty", 0, -2, 2),
    };
}

static const Json *read_stop_strings(Settings *settings) {
    const Json *given = json_get(settings->object, "stop_strings");
    Json list = as_list(given);
    JSON_FOR_EACH (item, &list) {
        size_t size = json_string(item).size;
        if (!size || size > MAX_STOP_STRING_SIZE || list.count > MAX_STOP_STRINGS)
            settings_refuse(settings, "stop_strings", given, "at most 256 strings of 1 to 4096 bytes");
    }
    return given;
}

// A bad word of one token is a suppressed token. Longer ones would need a search of each sequence's end.
static void read_suppressed(Arena *arena, Settings *settings, GenerationConfig *config) {
    const char *keys[] = {"suppress_tokens", "bad_words_ids"};
    Json lists[] = {as_list(json_get(settings->object, keys[0])),
                    as_list(json_get(settings->object, keys[1]))};
    int32_t *tokens = ARENA_NEW(arena, int32_t, lists[0].count + lists[1].count);
    config->suppressed = tokens;
    Map seen = {0};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        JSON_FOR_EACH (item, &lists[i]) {
            const Json *id = json_is(item, JSON_ARRAY) && item->count == 1 ? item->items : item;
            if (!json_is(id, JSON_INTEGER) || id->integer < 0 || id->integer > INT32_MAX) {
                settings_refuse(settings, keys[i], &lists[i], "a list of single token ids");
                continue;
            }
            int32_t *place = map_entry(&seen, (Str){(const char *)&id->integer, sizeof id->integer});
            if (*place == MAP_ABSENT) tokens[ *place = config->suppressed_count++] = (int32_t)id->integer;
        }
    }
    map_free(&seen);
}

bool generation_config_load(Arena *arena, const char *folder, GenerationConfig *config, Error *error) {
    Settings settings = {.error = error};
    const char *name = "generation_config.json";
    if (folder) {
        // Older models keep these settings in config.json, where transformers and vLLM still look.
        if (!file_exists(str_format(arena, "%s/%s", folder, name))) name = "config.json";
        settings.object = settings_read_optional(arena, folder, name, error);
        if (!settings.object) return false;
    }
    *config = (GenerationConfig){.sampling = read_sampling(&settings)};
    config->do_sample = setting_flag(&settings, "do_sample", true);
    config->skip_special_tokens = setting_flag(&settings, "skip_special_tokens", true);
    config->max_new_tokens = setting_integer(&settings, "max_new_tokens", 0, 1, INT32_MAX);
    config->stop_strings = read_stop_strings(&settings);
    read_suppressed(arena, &settings, config);
    settings_require_neutral(&settings, UNSUPPORTED, COUNT_OF(UNSUPPORTED));
    return !settings.failed ||
           error_set(error, "%s/%s: %s; pass --generation-config vllm to serve without its defaults", folder,
                     name, error->message);
}

bool generation_config_load_end_tokens(Arena *arena, const char *folder, const char *hf_overrides,
                                       GenerationConfig *config, Error *error) {
    int32_t *tokens = ARENA_NEW(arena, int32_t, (size_t)2 * MAX_END_TOKENS);
    config->end_tokens = tokens;
    config->end_token_count = 0;

    Settings settings = {settings_read_optional(arena, folder, "generation_config.json", error),
                         .error = error};
    if (!settings.object) return false;
    add_end_tokens(&settings, tokens, &config->end_token_count);
    if (settings.failed) return error_prefix(error, "%s/generation_config.json", folder);

    const Json *file = settings_read_optional(arena, folder, "config.json", error);
    settings.object = file ? config_with_overrides(arena, file, hf_overrides, error) : NULL;
    if (!settings.object) return false;
    add_end_tokens(&settings, tokens, &config->end_token_count);
    return !settings.failed || error_prefix(error, "%s/config.json", folder);
}
