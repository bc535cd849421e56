// The parts are config.json, generation_config.json, the index, a safetensors header, and two numbers: how
// far the header's stated size is off, and how many bytes follow it. What is accepted can be read.
#include "base/numbers.h"
#include "models/generation_config.h"
#include "models/model.h"
#include "tests/fuzz/fuzz.h"

static void write_files(Arena *arena, Str input) {
    fuzz_write("config.json", fuzz_take_part(&input));
    fuzz_write("generation_config.json", fuzz_take_part(&input));
    Str index = fuzz_take_part(&input), header = fuzz_take_part(&input);
    char *rest;
    uint64_t stated_size = header.size + strtoull(str_copy(arena, input).data, &rest, 10);
    size_t data_size = strtoull(rest, NULL, 10) % (1 << 16);

    Buffer file = {0};
    buffer_append(&file, (Str){(const char *)&stated_size, sizeof stated_size});
    buffer_append(&file, header);
    memset(buffer_extend(&file, data_size), 0x7c, data_size);
    fuzz_write("model.safetensors.index.json", index);
    fuzz_write("model.safetensors", index.size ? STR("") : buffer_str(&file));
    fuzz_write("part", index.size ? buffer_str(&file) : STR(""));
    buffer_free(&file);
}

static void read_slice(Arena *arena, const Slice *slice) {
    size_t columns = slice->taken_columns.count;
    Bf16 *values = ARENA_NEW(arena, Bf16, slice->taken_rows.count * columns);
    Error error;
    // Only a quantised matrix has values that may be refused.
    INVARIANT(tensor_read(slice->tensor, slice->taken_rows, slice->taken_columns, values, columns, &error) ||
              slice->encoding.format != FORMAT_BF16);
}

static bool read_weights(Arena *arena, Weights *weights, Error *error) {
    Checkpoint checkpoint;
    bool ok = checkpoint_open(&checkpoint, fuzz_folder(), error) && weights_find(weights, &checkpoint, error);
    for (size_t i = 0; ok && i < weights->count; i++) {
        for (int j = 0; j < weights->items[i].slice_count; j++)
            read_slice(arena, &weights->items[i].slices[j]);
    }
    checkpoint_close(&checkpoint);
    return ok;
}

static void check_numbers(const Model *model) {
    const Rope *rope = &model->config.rope;
    weights_choose_formats(&model->weights, true);
    INVARIANT(weights_bytes(&model->weights) > 0 && model_cache_bytes_a_token(model) > 0);
    INVARIANT(rope->max_length >= 2 && isfinite(rope->gain));
    for (size_t i = 0; i < COUNT_OF(rope->frequencies) && 2 * i < (size_t)model->config.head_size; i++)
        INVARIANT(isfinite(rope->frequencies[i]));
}

static void run(Arena *arena, Str input) {
    write_files(arena, input);
    Error error;
    GenerationConfig defaults;
    if (!generation_config_load(arena, fuzz_folder(), &defaults, &error)) fuzz_check_error(&error);
    if (!generation_config_load_end_tokens(arena, fuzz_folder(), NULL, &defaults, &error))
        fuzz_check_error(&error);
    for (int rank_count = 1; rank_count <= 2; rank_count++) {
        Model *model =
            model_open(fuzz_folder(), NULL, (Place){rank_count - 1, rank_count, .stage_count = 1}, &error);
        if (model) check_numbers(model);
        if (!model || !read_weights(arena, &model->weights, &error)) fuzz_check_error(&error);
        model_close(model);
    }
}

const FuzzTarget fuzz_target = {"checkpoint", run, 1500};
