// What the two halves of the regex parser share.
#pragma once

#include "text/constraint/compiler.h"

typedef struct {
    Compiler *compiler;
    Str pattern, rest;
    int depth;
    bool wide; // flips under each negation; see REGEX_WIDE
    bool ignores_case, dot_takes_all;
} RegexParser;

// Also skips the rest of the pattern, so that every loop ends.
void regex_fail(RegexParser *parser, const char *problem);
// Skips the text if it comes next.
bool regex_take(RegexParser *parser, const char *text);
// A literal, an escape, a dot or a class in brackets.
Term regex_parse_character(RegexParser *parser);
