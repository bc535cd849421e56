#include "server/generate/stop_strings.h"

#include "base/numbers.h"

// How many of the string's bytes match after one more byte of text.
static int extend_match(const StopString *string, int matched, char next) {
    while (matched > 0 && string->text.data[matched] != next) matched = string->fallback[matched];
    return matched + (string->text.data[matched] == next);
}

StopString stop_string_prepare(Arena *arena, Str text) {
    int *fallback = ARENA_NEW(arena, int, text.size + 1);
    StopString string = {str_copy(arena, text), fallback};
    for (size_t i = 1; i < text.size; i++) fallback[i + 1] = extend_match(&string, fallback[i], text.data[i]);
    return string;
}

StopSearch stop_strings_search(StopStrings strings, int *matched, Str piece, bool may_stop) {
    StopSearch first = {0};
    size_t longest_partial = 0;
    for (size_t i = 0; i < strings.count; i++) {
        const StopString *string = &strings.items[i];
        size_t read = 0;
        while (read < piece.size && (size_t)matched[i] < string->text.size) {
            matched[i] = extend_match(string, matched[i], piece.data[read++]);
            if (!may_stop && (size_t)matched[i] == string->text.size)
                matched[i] = string->fallback[matched[i]];
        }
        size_t tail = (size_t)matched[i] + piece.size - read;
        if ((size_t)matched[i] == string->text.size && tail > first.tail) first = (StopSearch){string, tail};
        longest_partial = MAX(longest_partial, tail);
    }
    return first.found ? first : (StopSearch){NULL, longest_partial};
}

bool stop_strings_have(StopStrings strings, Str text) {
    for (size_t i = 0; i < strings.count; i++)
        if (str_equal(strings.items[i].text, text)) return true;
    return false;
}
