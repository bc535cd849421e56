// Finds stop strings in text that arrives in pieces, in time linear in the text (Knuth-Morris-Pratt).
#pragma once

#include "base/str.h"

typedef struct {
    Str text;
    const int *fallback; // [i]: the longest proper prefix of the text's first i bytes that also ends them
} StopString;

typedef struct {
    const StopString *items;
    size_t count;
} StopStrings;

typedef struct {
    const StopString *found; // or NULL
    // How many bytes at the end of all the text so far lie from the found string's start on; or else, how
    // many might yet turn out to begin one.
    size_t tail;
} StopSearch;

// Copies the text, which is not empty.
StopString stop_string_prepare(Arena *arena, Str text);
// `matched` has a zeroed int for each string, and carries the search from piece to piece. Of the strings
// that the piece completes, the one that starts first is found. Without `may_stop` none is, but the piece may
// still begin one.
StopSearch stop_strings_search(StopStrings strings, int *matched, Str piece, bool may_stop);
bool stop_strings_have(StopStrings strings, Str text);
