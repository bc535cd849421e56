// Reads the files of sentence-transformers, and vLLM's --pooler-config, which wins over them.
#include "models/pooling.h"

#include "base/file.h"
#include "base/settings.h"
#include "models/config.h"

#define ONLY_LAST "only the last token is pooled"

// Its mode is either a switch each, or a name.
static bool check_pooling_mode(Arena *arena, const char *folder, Error *error) {
    const char *path = str_format(arena, "%s/1_Pooling/config.json", folder);
    const Json *file = settings_read_file(arena, path, error);
    JSON_FOR_EACH (member, file) {
        bool is_name = str_is(member->key, "pooling_mode") && member->type != JSON_NULL;
        bool is_switch = str_starts_with(member->key, STR("pooling_mode_")) && json_is_true(member);
        if (is_name && !str_is(json_string(member), "lasttoken"))
            return error_set(error, "%s: pooling_mode is %.40s, but " ONLY_LAST, path,
                             json_text(arena, member).data);
        if (is_switch && !str_is(member->key, "pooling_mode_lasttoken"))
            return error_set(error, "%s: %.40s is true, but " ONLY_LAST, path, member->key.data);
    }
    return file;
}

// A module's type is a Python class, whose package has changed between releases.
static bool read_modules(Arena *arena, const char *folder, const char *path, bool knows_mode,
                         Pooling *pooling, Error *error) {
    const Json *modules = json_parse_file(arena, path, error);
    if (!modules) return false;
    if (modules->type != JSON_ARRAY) return error_set(error, "%s must hold a list", path);
    pooling->normalize = false;
    JSON_FOR_EACH (module, modules) {
        Str type = json_string(json_get(module, "type"));
        if (str_ends_with(type, STR(".Normalize"))) {
            pooling->normalize = true;
        } else if (str_ends_with(type, STR(".Pooling"))) {
            if (!knows_mode && !check_pooling_mode(arena, folder, error)) return false;
        } else if (!str_ends_with(type, STR(".Transformer"))) {
            return error_set(
                error, "%s: the module '%.80s' is not supported, only Transformer, Pooling and Normalize",
                path, type.data);
        }
    }
    return true;
}

static bool apply_changes(const Json *changes, Pooling *pooling, Error *error) {
    Settings settings = {.object = changes, .error = error};
    JSON_FOR_EACH (member, changes) {
        const char *key = member->key.data;
        if (str_is(member->key, "pooling_type") || str_is(member->key, "seq_pooling_type")) {
            setting_require_text(&settings, key, "LAST", "LAST");
        } else if (str_is(member->key, "use_activation") || str_is(member->key, "normalize")) {
            pooling->normalize = setting_flag(&settings, key, pooling->normalize);
        } else if (str_is(member->key, "task")) {
            setting_require_text(&settings, key, "embed", "embed");
        } else if (member->type != JSON_NULL) {
            return error_set(error, "%.40s is not supported; leave it out", key);
        }
    }
    return !settings.failed;
}

bool pooling_load(const char *folder, const char *hf_overrides, RunnerKind runner, const Json *changes,
                  Pooling *pooling, Error *error) {
    *pooling = (Pooling){0};
    ModelConfig config;
    if (!model_config_load(folder, hf_overrides, &config, error)) return false;
    Arena arena = {0};
    const char *modules = str_format(&arena, "%s/modules.json", folder);
    bool has_modules = file_exists(modules), ok;
    if (runner == RUNNER_POOLING || (runner == RUNNER_AUTO && (has_modules || config.is_base_model))) {
        *pooling = (Pooling){config.hidden_size, .normalize = true};
        bool knows_mode = json_get(changes, "pooling_type") || json_get(changes, "seq_pooling_type");
        ok = (!has_modules || read_modules(&arena, folder, modules, knows_mode, pooling, error)) &&
             (apply_changes(changes, pooling, error) || error_prefix(error, "--pooler-config"));
    } else {
        ok = !changes || error_set(error, "--pooler-config needs --runner pooling");
    }
    arena_free(&arena);
    return ok;
}
