#include "server/flags/values.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>

#include "base/json_values.h"
#include "base/numbers.h"
#include "base/utf8.h"
#include "server/flags/words.h"

enum { LONGEST_PATH = 200 };

static double size_unit(const char *suffix) {
    static const char *const suffixes = "k K m M g G";
    static const double units[] = {1e3, 0x1p10, 1e6, 0x1p20, 1e9, 0x1p30};
    int index = word_index(suffixes, str_from(suffix));
    return index < 0 ? NAN : units[index];
}

static bool read_number(const Flag *flag, const char *text, double *number, Error *error) {
    char *end;
    *number = strtod(text, &end);
    if (flag->automatic && ((*number == -1 && !*end) || strcmp(text, "auto") == 0)) {
        *number = 0;
        return true;
    }
    if (*end) *number *= flag->kind == FLAG_SIZE || flag->kind == FLAG_BYTES ? size_unit(end) : NAN;
    if (end == text || isnan(*number)) return error_set(error, "it is not a number");

    bool whole = flag->kind != FLAG_NUMBER;
    double high = whole ? (double)INT_MAX : HUGE_VAL;
    if (flag->kind == FLAG_BYTES) high = 0x1p50;
    if (flag->high != 0) high = flag->high;
    if (*number < flag->low) return error_set(error, "the least is %.10g", flag->low);
    if (*number > high) return error_set(error, "the most is %.16g", high);
    // 16.1k is whole, though its product in binary is not quite.
    if (whole && fabs(*number - round(*number)) > 1e-6 + 1e-15 * *number)
        return error_set(error, "it is not a whole number");
    return true;
}

static bool read_seed(const char *text, uint64_t *seed, Error *error) {
    char *end;
    errno = 0;
    *seed = strtoull(text, &end, 10);
    return (end != text && !*end && !errno) || error_set(error, "it is not a 64-bit whole number");
}

static void list_append(Arena *arena, FlagList *list, const char *text) {
    bool full = (list->count & (list->count - 1)) == 0; // its room is a power of two
    if (full) {
        const char **items = ARENA_NEW(arena, const char *, MAX(2 * list->count, 1));
        for (size_t i = 0; i < list->count; i++) items[i] = list->items[i];
        list->items = items;
    }
    list->items[list->count++] = text;
}

bool flag_store(const Flag *flag, const char *text, Arena *arena, void *field, Error *error) {
    double number;
    switch (flag->kind) {
    case FLAG_SWITCH:
        *(bool *)field = strcmp(text, "on") == 0;
        break;
    case FLAG_INTEGER:
    case FLAG_SIZE:
        if (!read_number(flag, text, &number, error)) return false;
        *(int *)field = (int)round(number);
        break;
    case FLAG_BYTES:
        if (!read_number(flag, text, &number, error)) return false;
        *(size_t *)field = (size_t)round(number);
        break;
    case FLAG_SEED:
        return read_seed(text, field, error);
    case FLAG_NUMBER:
        return read_number(flag, text, field, error);
    case FLAG_TEXT:
        *(const char **)field = text;
        break;
    case FLAG_CHOICE: {
        int index = word_index(flag->choices, str_from(text));
        if (index < 0) return error_set(error, "the choices are: %s", flag->choices);
        *(int *)field = index;
        break;
    }
    case FLAG_LIST:
        list_append(arena, field, text);
        break;
    case FLAG_OBJECT: {
        const Json *object = json_parse(arena, str_from(text), error);
        if (!json_is(object, JSON_OBJECT)) return object && error_set(error, "it is not a JSON object");
        *(const Json **)field = object;
        break;
    }
    }
    return true;
}

static const Json *with_member(Arena *arena, const Json *object, const char *path, Json value) {
    Str key = str_copy(arena, (Str){path, strcspn(path, ".")});
    if (path[key.size]) value = *with_member(arena, json_get(object, key.data), path + key.size + 1, value);
    return json_with(arena, json_is(object, JSON_OBJECT) ? object : NULL, key.data, value);
}

bool flag_store_member(const char *path, const char *text, Arena *arena, const Json **object, Error *error) {
    size_t size = strlen(path);
    if (size > LONGEST_PATH) return error_set(error, "its key is longer than %d bytes", LONGEST_PATH);
    if (!size || path[0] == '.' || path[size - 1] == '.' || strstr(path, ".."))
        return error_set(error, "a key is empty");
    if (path[size - 1] == '+') return error_set(error, "+ is not supported; give the whole list as JSON");
    if (!utf8_is_valid(str_from(path)) || !utf8_is_valid(str_from(text)))
        return error_set(error, "it is not UTF-8");
    const Json *parsed = json_parse(arena, str_from(text), error);
    *object = with_member(arena, *object, path, parsed ? *parsed : json_of_text(text));
    return true;
}

const char *flag_value_text(Arena *arena, const Flag *flag, const void *field) {
    switch (flag->kind) {
    case FLAG_SWITCH:
        return *(const bool *)field ? "on" : "off";
    case FLAG_BYTES:
        return *(const size_t *)field ? str_format(arena, "%zu", *(const size_t *)field) : "none";
    case FLAG_SEED:
        return str_format(arena, "%" PRIu64, *(const uint64_t *)field);
    case FLAG_NUMBER:
        return str_format(arena, "%.15g", *(const double *)field);
    case FLAG_CHOICE: {
        const char *rest = flag->choices;
        for (int i = 0; i < *(const int *)field; i++) take_word(&rest);
        return str_copy(arena, first_word(rest)).data;
    }
    default:
        INVARIANT(flag->kind == FLAG_INTEGER || flag->kind == FLAG_SIZE);
        return *(const int *)field ? str_format(arena, "%d", *(const int *)field) : "none";
    }
}
