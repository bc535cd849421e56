// Finds a tensor by its name, with its scales, and checks it against the shape that the model expects.
#include "base/numbers.h"
#include "models/safetensors/tensor.h"

// A model that also sees has its text side one level further down, and a base model has no such level.
static Tensor *tensor_named(Checkpoint *checkpoint, const char *name) {
    int32_t index = map_get(&checkpoint->names, str_from(name));
    if (index == MAP_ABSENT && str_starts_with(str_from(name), STR("model."))) {
        const char *rest = name + strlen("model.");
        name = str_format(&checkpoint->arena, "model.language_model.%s", rest);
        index = map_get(&checkpoint->names, str_from(name));
        if (index == MAP_ABSENT) index = map_get(&checkpoint->names, str_from(rest));
    }
    return index == MAP_ABSENT ? NULL : &checkpoint->tensors.items[index];
}

bool checkpoint_has(Checkpoint *checkpoint, const char *name) {
    return tensor_named(checkpoint, name) != NULL;
}

static const char *shape_text(Arena *arena, int rows, int columns) {
    return columns ? str_format(arena, "[%d,%d]", rows, columns) : str_format(arena, "[%d]", rows);
}

static bool has_shape(const Tensor *tensor, const char *expected) {
    const Json *shape = json_get(tensor->entry, "shape");
    Buffer found = {0};
    if (shape) json_write(&found, shape);
    bool same = str_is(buffer_str(&found), expected);
    buffer_free(&found);
    return same;
}

// `wanted_shape` is NULL if its shape is right.
static bool check_tensor(Tensor *tensor, Arena *arena, bool may_be_fp8, const char *wanted_shape,
                         Error *error) {
    Settings entry = {.object = tensor->entry, .error = error};
    if (tensor->type == TYPE_OTHER || (tensor->type == TYPE_FP8 && !may_be_fp8)) {
        settings_refuse(&entry, "its type", json_get(entry.object, "dtype"),
                        may_be_fp8 ? "BF16, F16, F32 or F8_E4M3" : "BF16, F16 or F32");
    }
    if (wanted_shape) settings_refuse(&entry, "its shape", json_get(entry.object, "shape"), wanted_shape);
    size_t bytes = type_size(tensor->type) * tensor->rows * tensor->columns;
    if (tensor->bytes != bytes) {
        settings_refuse(&entry, "data_offsets", json_get(entry.object, "data_offsets"),
                        str_format(arena, "%zu bytes apart", bytes));
    }
    return !entry.failed ||
           error_prefix(error, "%s: tensor %.*s", tensor->file.path, STR_ARGS(tensor->entry->key));
}

// Both names mean a factor. The scales' shape tells what each of them covers.
static bool find_scales(Checkpoint *checkpoint, Tensor *tensor, const char *name, Error *error) {
    Arena *arena = &checkpoint->arena;
    Tensor *scales = tensor_named(checkpoint, str_format(arena, "%s_scale_inv", name));
    if (!scales) scales = tensor_named(checkpoint, str_format(arena, "%s_scale", name));
    if (!scales) {
        return error_set(error, "tensor %s is in FP8, but the weights in %s lack its _scale or _scale_inv",
                         name, checkpoint->folder);
    }
    const char *blocks =
        shape_text(arena, CEIL_DIV(tensor->rows, FP8_BLOCK), CEIL_DIV(tensor->columns, FP8_BLOCK));
    const char *wanted = NULL;
    tensor->block_columns = tensor->columns;
    if (has_shape(scales, "[]") || has_shape(scales, "[1]") || has_shape(scales, "[1,1]")) {
        tensor->block_rows = tensor->rows;
    } else if (has_shape(scales, shape_text(arena, tensor->rows, 1)) ||
               has_shape(scales, shape_text(arena, tensor->rows, 0))) {
        tensor->block_rows = 1;
    } else {
        tensor->block_rows = tensor->block_columns = FP8_BLOCK;
        if (!has_shape(scales, blocks)) {
            wanted = str_format(arena, "[1], [%d,1] for each row, or %s for blocks of 128 x 128",
                                tensor->rows, blocks);
        }
    }
    scales->rows = CEIL_DIV(tensor->rows, tensor->block_rows);
    scales->columns = CEIL_DIV(tensor->columns, tensor->block_columns);
    tensor->scales = scales;
    return check_tensor(scales, arena, false, wanted, error);
}

// A layer's experts may be stacked in gate_up_proj [experts, 2 * rows, columns] and down_proj [experts, rows,
// columns]. If `name` is a projection in such a stack, returns its part; else NULL.
static Tensor *stacked_expert(Checkpoint *checkpoint, const char *name, int rows, int columns) {
    Arena *arena = &checkpoint->arena;
    const char *number = strstr(name, ".experts.");
    if (!number) return NULL;
    number += strlen(".experts.");
    char *module;
    long expert = strtol(number, &module, 10);
    int parts = strcmp(module, ".down_proj.weight") == 0 ? 1 : 2;
    const Tensor *stack = tensor_named(checkpoint, str_format(arena, "%.*s%s_proj", (int)(number - name),
                                                              name, parts == 1 ? "down" : "gate_up"));
    const Json *shape = stack ? json_get(stack->entry, "shape") : NULL;
    long count = json_is(shape, JSON_ARRAY) && shape->count && shape->items[0].type == JSON_INTEGER
                     ? shape->items[0].integer
                     : 0;
    if (!stack || count < 1 || expert >= count ||
        !has_shape(stack, str_format(arena, "[%ld,%d,%d]", count, parts * rows, columns)))
        return NULL;
    Tensor *part = ARENA_NEW(arena, Tensor, 1);
    *part = *stack;
    part->bytes = stack->bytes / count / parts;
    part->offset += (expert * parts + (strcmp(module, ".up_proj.weight") == 0)) * part->bytes;
    return part;
}

const Tensor *checkpoint_find(Checkpoint *checkpoint, const char *name, int rows, int columns, Error *error) {
    Arena *arena = &checkpoint->arena;
    Tensor *whole = tensor_named(checkpoint, name);
    Tensor *tensor = whole ? whole : stacked_expert(checkpoint, name, rows, columns);
    if (!tensor) {
        error_set(error, "the weights in %s lack tensor %s, which config.json calls for", checkpoint->folder,
                  name);
        return NULL;
    }
    tensor->rows = rows;
    tensor->columns = MAX(columns, 1);
    const char *shape = shape_text(arena, rows, columns);
    // A depthwise convolution has an axis of one between the two.
    bool fits = !whole || has_shape(tensor, shape) ||
                has_shape(tensor, str_format(arena, "[%d,1,%d]", rows, columns));
    const char *wanted = fits ? NULL : str_format(arena, "%s to match config.json", shape);
    bool ok = check_tensor(tensor, arena, columns > 0, wanted, error) &&
              (tensor->type != TYPE_FP8 || find_scales(checkpoint, tensor, name, error));
    return ok ? tensor : NULL;
}

int tensor_scale_span(const Tensor *tensor) {
    return tensor->type == TYPE_FP8 ? tensor->block_columns : 0;
}
