#include "tests/fuzz/fuzz.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>

#include "base/file.h"
#include "base/numbers.h"
#include "base/utf8.h"
#include "text/tokenizer/byte_level.h"

static Str take_until(Str *text, Str separator) {
    ptrdiff_t at = str_find(*text, separator);
    Str first = at < 0 ? *text : str_slice(*text, 0, at);
    *text = str_slice(*text, at < 0 ? text->size : at + separator.size, text->size);
    return first;
}

Str fuzz_take_part(Str *input) {
    return take_until(input, STR("\n--\n"));
}

Str fuzz_take_seed(Str *seeds) {
    return take_until(seeds, STR("\n====\n"));
}

Str fuzz_seeds(void) {
    static Arena arena;
    static Str seeds;
    Error error;
    if (!seeds.size &&
        !file_read(&arena, str_format(&arena, SEEDS_FOLDER "/%s.txt", fuzz_target.name), &seeds, &error))
        die("%s", error.message);
    return seeds;
}

void fuzz_run(Str input) {
    Arena arena = {0};
    fuzz_target.run(&arena, input);
    arena_free(&arena);
}

Random fuzz_random(Str input) {
    Random random = {0};
    for (size_t i = 0; i < input.size; i++) random.seed = random_at(random.seed, (uint8_t)input.data[i]);
    return random;
}

void fuzz_check_error(const Error *error) {
    INVARIANT(utf8_is_valid(str_from(error->message)) && !strchr(error->message, '\n'));
}

const Json *fuzz_json(Arena *arena, Str text) {
    Error error;
    const Json *value = json_parse(arena, text, &error);
    INVARIANT(value);
    return value;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

static void remove_folder(void) {
    nftw(fuzz_folder(), remove_entry, 1, FTW_DEPTH | FTW_PHYS);
}

const char *fuzz_folder(void) {
    static char folder[PATH_MAX];
    if (!folder[0]) {
        const char *parent = getenv("TMPDIR");
        snprintf(folder, sizeof folder, "%s/lockstep-fuzz-XXXXXX", parent ? parent : P_tmpdir);
        INVARIANT(mkdtemp(folder) && atexit(remove_folder) == 0);
    }
    return folder;
}

void fuzz_write(const char *name, Str contents) {
    char path[PATH_MAX];
    INVARIANT(snprintf(path, sizeof path, "%s/%s", fuzz_folder(), name) < PATH_MAX);
    remove(path);
    if (!contents.size) return;
    FILE *file = fopen(path, "wbe");
    INVARIANT(file && fwrite(contents.data, contents.size, 1, file) == 1 && fclose(file) == 0);
}

static void write_token(Buffer *file, Str bytes, size_t id) {
    Buffer spelled = {0};
    byte_level_spell(bytes, &spelled);
    if (id) buffer_append_char(file, ',');
    json_write_string(file, buffer_str(&spelled));
    buffer_printf(file, ":%zu", id);
    buffer_free(&spelled);
}

Tokenizer *fuzz_tokenizer(void) {
    static const char *const words[] = {"{\"", "\":",  "\",\"",    "\"}",    "}]",   "]}",   ", ",
                                        "\\u", "\\\"", "00",       "1.",     "e-",   "ab",   "é",
                                        "a中", "😀a",   "\xe4\xb8", "\xad\"", "true", "null", "\n\n"};
    static Tokenizer *tokenizer;
    if (tokenizer) return tokenizer;
    Buffer file = {0};
    buffer_append(&file,
                  STR("{\"added_tokens\": [\"<think>\", \"</think>\", \"<tool_call>\"],"
                      "\"pre_tokenizer\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false},"
                      "\"decoder\": {\"type\": \"ByteLevel\"}, \"model\": {\"merges\": [], \"vocab\": {"));
    for (size_t byte = 0; byte < 256; byte++) write_token(&file, (Str){&(char){(char)byte}, 1}, byte);
    for (size_t i = 0; i < COUNT_OF(words); i++) write_token(&file, str_from(words[i]), 256 + i);
    buffer_append(&file, STR("}}}"));
    fuzz_write("tokenizer.json", buffer_str(&file));
    fuzz_write("tokenizer_config.json", STR("{\"eos_token\": \"<end>\"}"));
    buffer_free(&file);
    Error error;
    tokenizer = tokenizer_load(fuzz_folder(), &error);
    if (!tokenizer) die("%s", error.message);
    return tokenizer;
}
