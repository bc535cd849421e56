// Reads the settings of each quantisation method into rules.
#include <strings.h>

#include "base/file.h"
#include "base/numbers.h"
#include "models/quantization/rules.h"

enum { NVFP4_GROUP = 16, MXFP4_GROUP = 32, LARGEST_GROUP = 1 << 20 };

static const Treatment UNQUANTIZED = {0};

// The index of the setting's value among the choices, which NULL ends. Case does not matter.
static int read_choice(Settings *settings, const char *key, const char *fallback,
                       const char *const *choices) {
    Str value = setting_text(settings, key, fallback);
    for (int i = 0; choices[i]; i++) {
        if (value.size == strlen(choices[i]) && strncasecmp(value.data, choices[i], value.size) == 0)
            return i;
    }
    Buffer all = {0};
    for (int i = 0; choices[i]; i++)
        buffer_printf(&all, "%s%s", i == 0 ? "" : choices[i + 1] ? ", " : " or ", choices[i]);
    settings_refuse(settings, key, json_get(settings->object, key), all.data);
    buffer_free(&all);
    return 0;
}

#define CHOICES(...) ((const char *const[]){__VA_ARGS__, NULL})

// Of a setting that has two names.
static const char *key_given(const Settings *settings, const char *key, const char *other) {
    return !json_get(settings->object, key) && json_get(settings->object, other) ? other : key;
}

static void require_bits(Settings *settings, const char *key, int bits) {
    const Json *value = json_get(settings->object, key);
    if (!json_is_number(value) || value->number != bits)
        settings_refuse(settings, key, value, bits == 4 ? "4" : "8");
}

// -1 stands for a whole row.
static int read_group_size(Settings *settings, const char *key, double fallback) {
    int size = setting_integer(settings, key, fallback, -1, LARGEST_GROUP);
    if (size != -1 && (size < 8 || size & (size - 1)))
        settings_refuse(settings, key, json_get(settings->object, key), "-1 or a power of two from 8 up");
    return MAX(size, 0);
}

// The list holds parts of names, globs, "re:" and a pattern, or "Linear" for all.
static void add_listed(Quantization *quantization, Settings *settings, const char *key, Treatment treatment) {
    const Json *list = json_get(settings->object, key);
    if (list && list->type != JSON_ARRAY) settings_refuse(settings, key, list, "a list of modules");
    for (size_t i = 0; !settings->failed && i < json_count(list); i++) {
        Str text = json_string(&list->items[i]);
        if (str_is(text, "Linear")) {
            rules_add(quantization, settings, MATCH_GLOB, STR("*"), treatment);
        } else if (str_starts_with(text, STR("re:"))) {
            rules_add(quantization, settings, MATCH_PATTERN, str_slice(text, 3, text.size), treatment);
        } else {
            bool is_glob = str_find(text, STR("*")) >= 0;
            rules_add(quantization, settings, is_glob ? MATCH_GLOB : MATCH_WORDS, text, treatment);
        }
        if (settings->failed) error_prefix(settings->error, "%s", key);
    }
}

static void add_projections(Quantization *quantization, Settings *settings, Treatment treatment) {
    rules_add(quantization, settings, MATCH_PROJECTIONS, STR(""), treatment);
    add_listed(quantization, settings, "modules_to_not_convert", UNQUANTIZED);
}

static int read_fp8_block(Settings *settings, const char *key) {
    const Json *block = json_get(settings->object, key);
    if (!block) return 0;
    bool usual = block->type == JSON_ARRAY && block->count == 2;
    for (size_t i = 0; usual && i < 2; i++)
        usual = block->items[i].type == JSON_INTEGER && block->items[i].integer == FP8_BLOCK;
    if (!usual) settings_refuse(settings, key, block, "[128,128]");
    return FP8_BLOCK;
}

static void read_fp8(Quantization *quantization, Settings *settings) {
    setting_require_text(settings, "fmt", "e4m3", "e4m3");
    Treatment treatment = {{FORMAT_FP8, read_fp8_block(settings, "weight_block_size")},
                           json_get(settings->object, "activation_scheme") != NULL};
    add_projections(quantization, settings, treatment);
    add_listed(quantization, settings, "ignored_layers", UNQUANTIZED);
}

static void read_mxfp4(Quantization *quantization, Settings *settings) {
    rules_add(quantization, settings, MATCH_WORDS, STR("experts"),
              (Treatment){.encoding = {FORMAT_FP4, MXFP4_GROUP}});
    add_listed(quantization, settings, "modules_to_not_convert", UNQUANTIZED);
}

static void read_awq(Quantization *quantization, Settings *settings) {
    require_bits(settings, key_given(settings, "bits", "w_bit"), 4);
    read_choice(settings, key_given(settings, "version", "format"), "gemm", CHOICES("gemm"));
    setting_require_flag(settings, "zero_point", true);
    int group_size = read_group_size(settings, key_given(settings, "group_size", "q_group_size"), 128);
    add_projections(quantization, settings, (Treatment){.encoding = {FORMAT_INT4, group_size}});
}

// Of the whole model, or of an entry of `dynamic` that is merged into that.
static Treatment read_gptq_treatment(Settings *settings) {
    require_bits(settings, "bits", 4);
    int group_size = read_group_size(settings, "group_size", 128);
    if (group_size && setting_flag(settings, "desc_act", false) &&
        !setting_flag(settings, "static_groups", false))
        settings_refuse(settings, "desc_act", json_get(settings->object, "desc_act"),
                        "false: act-order is not supported");
    return (Treatment){.encoding = {FORMAT_INT4, group_size}};
}

static void read_gptq(Quantization *quantization, Settings *settings) {
    static const Unsupported UNSUPPORTED[] = {
        {"is_marlin_format", "false"}, {"rotation", NULL}, {"adapter", NULL}, {"pack_dtype", "\"int32\""}};
    settings_require_neutral(settings, UNSUPPORTED, COUNT_OF(UNSUPPORTED));
    const char *format = key_given(settings, "checkpoint_format", "format");
    quantization->is_gptq_v2 = read_choice(settings, format, "gptq", CHOICES("gptq", "gptq_v2"));
    Treatment treatment = read_gptq_treatment(settings);
    add_projections(quantization, settings, treatment);
    if (setting_flag(settings, "lm_head", false))
        rules_add(quantization, settings, MATCH_WORDS, STR("lm_head"), treatment);

    const Json *whole = settings->object, *dynamic = json_get(whole, "dynamic");
    if (dynamic && dynamic->type != JSON_OBJECT) settings_refuse(settings, "dynamic", dynamic, "an object");
    for (size_t i = json_count(dynamic); !settings->failed && i-- > 0;) { // here the first that fits holds
        const Json *entry = &dynamic->items[i];
        Str pattern = entry->key;
        bool excludes = str_starts_with(pattern, STR("-:"));
        if (excludes || str_starts_with(pattern, STR("+:"))) pattern = str_slice(pattern, 2, pattern.size);
        settings->object =
            entry->type == JSON_OBJECT ? json_merge(&quantization->arena, whole, entry) : whole;
        rules_add(quantization, settings, MATCH_PATTERN, pattern,
                  excludes ? UNQUANTIZED : read_gptq_treatment(settings));
        if (settings->failed) error_prefix(settings->error, "dynamic");
    }
}

// compressed-tensors.

static Encoding read_compressed_weights(Settings *settings) {
    bool is_float = read_choice(settings, "type", "int", CHOICES("int", "float"));
    const Json *bits = json_get(settings->object, "num_bits");
    if (is_float) setting_require_flag(settings, "symmetric", true);
    if (is_float && json_is_number(bits) && bits->number == 8) {
        read_choice(settings, "strategy", "tensor", CHOICES("tensor", "channel", "block"));
        return (Encoding){FORMAT_FP8, read_fp8_block(settings, "block_structure")};
    }
    if (!json_is_number(bits) || bits->number != 4)
        settings_refuse(settings, "num_bits", bits, is_float ? "4 or 8" : "4 for integers");
    // These two change only the order in which the quantiser worked.
    const Json *order = json_get(settings->object, "actorder");
    bool keeps_order = !order || (order->type == JSON_BOOL && !order->boolean) ||
                       str_is(json_string(order), "weight") || str_is(json_string(order), "static");
    if (!keeps_order)
        settings_refuse(settings, "actorder", order, "weight or static: act-order is not supported");
    int group_size = read_group_size(settings, "group_size", is_float ? REQUIRED : -1);
    read_choice(settings, "strategy", group_size ? "group" : "channel",
                is_float ? CHOICES("group", "tensor_group") : CHOICES("group", "channel"));
    return (Encoding){is_float ? FORMAT_FP4 : FORMAT_INT4, group_size};
}

static void read_compressed_group(Quantization *quantization, Settings *settings, const Json *group,
                                  Str format) {
    settings->object = json_get(group, "weights");
    Treatment treatment = {read_compressed_weights(settings), json_get(group, "input_activations") != NULL};
    const char *const *formats[FORMAT_COUNT] = {
        [FORMAT_FP8] = CHOICES("float-quantized", "naive-quantized"),
        [FORMAT_INT4] = CHOICES("pack-quantized"),
        [FORMAT_FP4] = CHOICES("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    };
    const char *const *allowed = formats[treatment.encoding.format];
    if (str_is(format, "mixed-precision")) format = str_from(allowed[0]);
    Json shared = {JSON_STRING, .string = format};
    settings->object =
        json_get(group, "format") ? group : json_with(&quantization->arena, NULL, "format", shared);
    read_choice(settings, "format", "", allowed);
    settings->object = group;
    add_listed(quantization, settings, "targets", treatment);
}

static bool targets_all(const Json *group) {
    JSON_FOR_EACH (target, json_get(group, "targets")) {
        if (str_is(json_string(target), "Linear")) return true;
    }
    return false;
}

static void read_compressed_tensors(Quantization *quantization, Settings *settings) {
    const Json *object = settings->object, *groups = json_get(object, "config_groups");
    Str format = setting_text(settings, "format", "");
    const Json *transforms = json_get(object, "transform_config");
    if (json_count(transforms))
        settings_refuse(settings, "transform_config", transforms, "empty: rotations are not supported");
    if (!json_count(groups)) settings_refuse(settings, "config_groups", groups, "at least one group");
    for (int all = 1; all >= 0; all--) { // a group that names its modules prevails
        JSON_FOR_EACH (group, groups) {
            if (targets_all(group) == all) read_compressed_group(quantization, settings, group, format);
        }
    }
    const Json *sparsity = json_get(json_get(object, "sparsity_config"), "format");
    if (sparsity && !str_is(json_string(sparsity), "dense"))
        settings_refuse(settings, "the format of sparsity_config", sparsity, "dense");
    settings->object = object;
    add_listed(quantization, settings, "ignore", UNQUANTIZED);
}

// ModelOpt.

static Treatment read_modelopt_algorithm(Settings *settings) {
    static const struct {
        const char *name;
        Treatment treatment;
    } ALGORITHMS[] = {
        {"FP8", {{FORMAT_FP8, 0}, true}},
        {"FP8_PER_CHANNEL_PER_TOKEN", {{FORMAT_FP8, 0}, true}},
        {"FP8_PB_WO", {{FORMAT_FP8, FP8_BLOCK}, false}},
        {"NVFP4", {{FORMAT_FP4, NVFP4_GROUP}, false}},
        {"W4A16_NVFP4", {{FORMAT_FP4, NVFP4_GROUP}, false}},
    };
    const char *names[COUNT_OF(ALGORITHMS) + 1] = {0};
    for (size_t i = 0; i < COUNT_OF(ALGORITHMS); i++) names[i] = ALGORITHMS[i].name;
    Treatment treatment = ALGORITHMS[read_choice(settings, "quant_algo", "", names)].treatment;
    if (treatment.encoding.format == FORMAT_FP4)
        treatment.encoding.group_size = read_group_size(settings, "group_size", NVFP4_GROUP);
    return treatment;
}

static void read_modelopt(Quantization *quantization, Settings *settings) {
    const Json *inner = json_get(settings->object, "quantization");
    const Json *object = settings->object = inner ? inner : settings->object;
    if (str_is(json_string(json_get(object, "quant_algo")), "MIXED_PRECISION")) {
        const Json *layers = json_get(object, "quantized_layers");
        if (!json_is(layers, JSON_OBJECT)) settings_refuse(settings, "quantized_layers", layers, "an object");
        for (size_t i = 0; !settings->failed && i < json_count(layers); i++) {
            const Json *layer = settings->object = &layers->items[i];
            rules_add(quantization, settings, MATCH_WORDS, layer->key, read_modelopt_algorithm(settings));
            if (settings->failed) error_prefix(settings->error, "%.*s", STR_ARGS(layer->key));
        }
    } else {
        rules_add(quantization, settings, MATCH_GLOB, STR("*"), read_modelopt_algorithm(settings));
    }
    settings->object = object;
    add_listed(quantization, settings, key_given(settings, "ignore", "exclude_modules"), UNQUANTIZED);
}

static const struct {
    const char *name;
    void (*read)(Quantization *quantization, Settings *settings);
    const char *own_key; // by which it is known where quant_method is missing, or NULL
} METHODS[] = {
    {"fp8", read_fp8, NULL},
    {"compressed-tensors", read_compressed_tensors, NULL},
    {"modelopt", read_modelopt, "quant_algo"},
    {"modelopt_fp4", read_modelopt, "quantization"},
    {"modelopt_mixed", read_modelopt, NULL},
    {"awq", read_awq, "w_bit"},
    {"gptq", read_gptq, "desc_act"},
    {"mxfp4", read_mxfp4, NULL},
};

static void read_method(Quantization *quantization, Settings *settings) {
    const char *names[COUNT_OF(METHODS) + 1] = {0}, *implied = "";
    for (size_t i = 0; i < COUNT_OF(METHODS); i++) {
        names[i] = METHODS[i].name;
        if (METHODS[i].own_key && json_get(settings->object, METHODS[i].own_key)) implied = names[i];
    }
    int method = read_choice(settings, "quant_method", implied, names);
    if (!settings->failed) METHODS[method].read(quantization, settings);
}

bool quantization_read(Quantization *quantization, const char *folder, const Json *config, Error *error) {
    static const char *const OWN_FILES[] = {"hf_quant_config.json", "quantize_config.json",
                                            "quant_config.json"};
    Arena arena = {0};
    Settings settings = {json_get(config, "quantization_config"), .error = error};
    const char *source = str_format(&arena, "%s/config.json: quantization_config", folder);
    for (size_t i = 0; !settings.failed && !settings.object && i < COUNT_OF(OWN_FILES); i++) {
        source = str_format(&arena, "%s/%s", folder, OWN_FILES[i]);
        if (!file_exists(source)) continue;
        settings.object = settings_read_file(&arena, source, error);
        settings.failed = !settings.object;
    }
    if (settings.object) {
        read_method(quantization, &settings);
        if (settings.failed) error_prefix(error, "%s", source);
    }
    arena_free(&arena);
    return !settings.failed;
}
