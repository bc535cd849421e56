#include "models/quantization.h"

#include "models/config.h"
#include "text/tokenizer/pattern.h"

// Routers and the head are left out: they are small, and decide most.
static bool is_projection(const Weight *weight) {
    return weight->fp8 && strstr(weight->slices[0].name, "_proj");
}

// Whether `part` is a run of the dotted name's words.
static bool has_words(Str name, Str part) {
    for (size_t at = 0; at + part.size <= name.size; at++) {
        size_t end = at + part.size;
        if ((at == 0 || name.data[at - 1] == '.') && (end == name.size || name.data[end] == '.') &&
            str_equal(str_slice(name, at, end), part))
            return true;
    }
    return false;
}

static void allow_rounded_inputs(Weights *weights) {
    for (Weight *weight = weights->items; weight < weights->items + weights->count; weight++) {
        if (is_projection(weight)) weight->fp8->rounds_inputs = true;
    }
}

// `modules` is part of a name, "re:" and a pattern for a name's start, or "Linear" for all.
static void mark_modules(Settings *settings, Weights *weights, Str modules, int block_columns) {
    Pattern *pattern = NULL;
    if (str_starts_with(modules, STR("re:"))) {
        pattern = pattern_compile(str_slice(modules, 3, modules.size), settings->error);
        settings->failed = !pattern;
    }
    Matcher matcher = matcher_start(0);
    for (Weight *weight = weights->items; !settings->failed && weight < weights->items + weights->count;
         weight++) {
        for (int i = 0; i < weight->slice_count && is_projection(weight); i++) {
            Str name = str_from(weight->slices[i].name);
            if (str_ends_with(name, STR(".weight"))) name.size -= strlen(".weight");
            TextRange found;
            if (pattern ? matcher_find(&matcher, pattern, name, 0, &found) && found.begin == 0
                        : str_is(modules, "Linear") || has_words(name, modules))
                weight_set_span(weight, block_columns);
        }
    }
    if (!matcher_finish(&matcher, settings->error)) settings->failed = true;
    pcre2_code_free(pattern);
}

static void mark_listed(Settings *settings, const char *key, Weights *weights, int block_columns) {
    const Json *list = json_get(settings->object, key);
    if (list && list->type != JSON_ARRAY) settings_refuse(settings, key, list, "a list of modules");
    for (size_t i = 0; !settings->failed && i < json_count(list); i++) {
        mark_modules(settings, weights, json_string(&list->items[i]), block_columns);
        if (settings->failed) error_prefix(settings->error, "%s", key);
    }
}

static int read_block_columns(Settings *settings, const char *key) {
    const Json *block = json_get(settings->object, key);
    if (!block) return WHOLE_ROWS;
    bool usual = block->type == JSON_ARRAY && block->count == 2;
    for (size_t i = 0; usual && i < 2; i++)
        usual = block->items[i].type == JSON_INTEGER && block->items[i].integer == FP8_BLOCK;
    if (!usual) settings_refuse(settings, key, block, "[128,128]");
    return FP8_BLOCK;
}

static void read_fp8(Settings *settings, Weights *weights) {
    setting_require_text(settings, "fmt", "e4m3", "e4m3");
    mark_modules(settings, weights, STR("Linear"), read_block_columns(settings, "weight_block_size"));
    mark_listed(settings, "modules_to_not_convert", weights, 0);
    mark_listed(settings, "ignored_layers", weights, 0);
    if (json_get(settings->object, "activation_scheme")) allow_rounded_inputs(weights);
}

static void read_group(Settings *settings, const Json *group, Weights *weights) {
    settings->object = json_get(group, "weights");
    setting_require_text(settings, "type", "", "float");
    setting_integer(settings, "num_bits", REQUIRED, 8, 8);
    setting_require_flag(settings, "symmetric", true);
    Str strategy = setting_text(settings, "strategy", "tensor");
    if (!str_is(strategy, "tensor") && !str_is(strategy, "channel") && !str_is(strategy, "block")) {
        settings_refuse(settings, "strategy", json_get(settings->object, "strategy"),
                        "tensor, channel or block");
    }
    int block_columns = read_block_columns(settings, "block_structure");
    settings->object = group;
    mark_listed(settings, "targets", weights, block_columns);
}

static void read_compressed_tensors(Settings *settings, Weights *weights) {
    const Json *object = settings->object, *groups = json_get(object, "config_groups");
    if (!str_is(setting_text(settings, "format", ""), "naive-quantized"))
        setting_require_text(settings, "format", "", "float-quantized");
    const Json *transforms = json_get(object, "transform_config");
    if (json_count(transforms)) settings_refuse(settings, "transform_config", transforms, "empty");
    if (!json_count(groups)) settings_refuse(settings, "config_groups", groups, "at least one group");
    bool all_round_inputs = true;
    for (size_t i = 0; i < json_count(groups); i++) {
        read_group(settings, &groups->items[i], weights);
        all_round_inputs &= json_get(&groups->items[i], "input_activations") != NULL;
    }
    if (all_round_inputs) allow_rounded_inputs(weights);
    settings->object = json_get(object, "sparsity_config");
    setting_require_text(settings, "format", "dense", "dense");
    settings->object = object;
    mark_listed(settings, "ignore", weights, 0);
}

bool quantization_read(const char *folder, const char *hf_overrides, Weights *weights, Error *error) {
    Arena arena = {0};
    const char *path = str_format(&arena, "%s/config.json", folder);
    const Json *file = settings_read_file(&arena, path, error);
    const Json *config = file ? config_with_overrides(&arena, file, hf_overrides, error) : NULL;
    Settings settings = {json_get(config, "quantization_config"), error, .failed = !config};
    const Json *method = json_get(settings.object, "quant_method");
    if (str_is(json_string(method), "fp8")) {
        read_fp8(&settings, weights);
    } else if (str_is(json_string(method), "compressed-tensors")) {
        read_compressed_tensors(&settings, weights);
    } else if (settings.object) {
        settings_refuse(&settings, "quant_method", method,
                        "fp8 or compressed-tensors: use the model's bf16 or FP8 checkpoint");
    }
    if (config && settings.failed) error_prefix(error, "%s: quantization_config", path);
    arena_free(&arena);
    return !settings.failed;
}

void quantization_impose(Weights *weights) {
    if (weights_have_fp8(weights)) return;
    allow_rounded_inputs(weights);
    for (Weight *weight = weights->items; weight < weights->items + weights->count; weight++) {
        weight->rounds_to_fp8 = is_projection(weight);
        if (weight->rounds_to_fp8) weight_set_span(weight, WHOLE_ROWS);
    }
}
