// The regular expressions of tokenizer.json, which are written for Oniguruma, run on PCRE2.
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/error.h"
#include "base/str.h"

typedef pcre2_code Pattern; // release with pcre2_code_free

// The members of \w as Unicode defines it, to be put in brackets.
#define WORD_CHARACTERS                                                                                      \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{200c}\\x{200d}\\x{24b6}-\\x{24e9}\\x{1f130}-\\x{1f149}"            \
    "\\x{1f150}-\\x{1f169}\\x{1f170}-\\x{1f189}"

// Syntax that the two engines read differently is refused, as is a pattern that can match nothing.
Pattern *pattern_compile(Str source, Error *error);
Pattern *pattern_literal(Str text, Error *error);

// One thread's memory for matching.
typedef struct {
    pcre2_match_data *match;
    pcre2_match_context *context;
    pcre2_jit_stack *stack;
    int failure; // PCRE2's code once it has given up; nothing matches after that
} Matcher;

typedef struct {
    size_t begin, end;
} TextRange;

// The work that one match may take grows with `text_size`.
Matcher matcher_start(size_t text_size);
// The first match at or after `from`, in valid UTF-8.
bool matcher_find(Matcher *matcher, const Pattern *pattern, Str text, size_t from, TextRange *found);
// Releases the matcher. False if it gave up.
bool matcher_finish(Matcher *matcher, Error *error);
