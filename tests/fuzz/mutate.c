// Changing single bytes rarely gets past a parser's first check, so this moves whole words and items.
#include <ctype.h>

#include "base/numbers.h"
#include "tests/fuzz/fuzz.h"

// clang-format off
static const char *const odd_values[] = {
    "0", "1", "-1", "2", "3", "16", "255", "1000", "65536", "2147483647", "2147483648", "-2147483649",
    "9223372036854775807", "-9223372036854775808", "0.5", "-0.0", "1e308", "1e-320", "1e999", "NaN",
    "null", "true", "false", "[]", "{}", "[[]]", "[null]", "[1,\"a\"]", "{\"\":0}",
    "\"\"", "\" \"", "\"a\"", "\"\\u0000\"", "\"\\ud800\"", "\"\\n\"", "\"é中😀\"", "\"%s%n\"",
};
// clang-format on

static size_t below(Random *random, size_t limit) {
    return limit ? random_next(random) % limit : 0;
}

static bool is_among(char c, const char *set) {
    return c && strchr(set, c);
}

static bool is_letter(char c) {
    return isalnum((unsigned char)c) || c == '_';
}

static Str pick_bytes(Random *random, Str text, size_t most) {
    size_t begin = below(random, text.size + 1);
    return str_slice(text, begin, begin + below(random, MIN(text.size - begin, most) + 1));
}

static Str pick_word(Random *random, Str text) {
    size_t begin = below(random, text.size);
    while (begin < text.size && !is_letter(text.data[begin])) begin++;
    size_t end = begin;
    while (begin > 0 && is_letter(text.data[begin - 1])) begin--;
    while (end < text.size && is_letter(text.data[end])) end++;
    return str_slice(text, begin, end);
}

// What follows one of the openers, up to a comma or a closing bracket that is not its own.
static Str pick_item(Random *random, Str text, const char *openers) {
    size_t begin = below(random, text.size), depth = 0;
    while (begin < text.size && !is_among(text.data[begin++], openers)) continue;
    size_t end = begin;
    for (bool quoted = false; end < text.size; end++) {
        char c = text.data[end];
        quoted ^= c == '"' && (end == 0 || text.data[end - 1] != '\\');
        if (quoted) continue;
        if (depth == 0 && is_among(c, ",)]}\n")) break;
        depth += is_among(c, "([{") - is_among(c, ")]}");
    }
    return str_slice(text, begin, end);
}

typedef struct {
    Str old, new; // `old` lies in the input
    bool adds_item;
} Change;

static Change pick_change(Random *random, Str input, Str donor) {
    Str odd = str_from(odd_values[below(random, COUNT_OF(odd_values))]);
    const char *openers = below(random, 2) ? ":=" : below(random, 2) ? "{," : "[(|";
    Str item = pick_item(random, input, openers), word = pick_word(random, input);
    switch (below(random, 8)) {
    case 0:
        return (Change){pick_item(random, input, ":=[("), odd, false};
    case 1:
        return (Change){word, isdigit(word.size ? (uint8_t)word.data[0] : 0) ? odd : pick_word(random, donor),
                        false};
    case 2:
    case 3:
        return (Change){item, pick_item(random, donor, openers), false};
    case 4:
    case 5:
        openers = below(random, 2) ? "{," : "[(";
        item = pick_item(random, input, openers);
        return (Change){str_slice(item, 0, 0), pick_item(random, donor, openers), true};
    case 6:
        item = pick_item(random, input, ",");
        return (Change){item.size ? (Str){item.data - 1, item.size + 1} : item, STR(""), false};
    default:
        word = pick_bytes(random, input, 4);
        return (Change){word, pick_bytes(random, donor, 32), false};
    }
}

void fuzz_mutate(Random *random, Str input, Str donor, Buffer *out) {
    Change change = pick_change(random, input, below(random, 4) ? donor : input);
    size_t begin = (size_t)(change.old.data - input.data);
    buffer_append(out, str_slice(input, 0, begin));
    for (size_t times = below(random, 64) ? 1 : below(random, 300); times > 0; times--) {
        buffer_append(out, change.new);
        if (change.adds_item) buffer_append_char(out, ',');
    }
    buffer_append(out, str_after(input, begin + change.old.size));
}
