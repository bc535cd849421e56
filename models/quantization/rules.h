// Quantisers' settings come down to one list of rules, each of which gives some modules an encoding.
#pragma once

#include "base/settings.h"
#include "models/quantization/quantization.h"
#include "text/tokenizer/pattern.h"

typedef enum {
    MATCH_PROJECTIONS, // all of them
    MATCH_WORDS,       // the text is a run of the dotted name's words
    MATCH_PATTERN,     // it is a regular expression for the name's start
    MATCH_GLOB,
} Match;

// What a rule says of its modules. Zero is bf16.
typedef struct {
    Encoding encoding;
    bool quantizes_inputs;
} Treatment;

struct Rule {
    Match match;
    Str text;
    Pattern *pattern;
    Treatment treatment;
};

// A bad pattern fails the settings.
void rules_add(Quantization *quantization, Settings *settings, Match match, Str text, Treatment treatment);
