// How log-probabilities spell each token in JSON. A busy server writes a million of them a second, so each is
// made once, when it is first needed. The loop's thread only.
#pragma once

#include "text/tokenizer/tokenizer.h"

typedef struct {
    Str name;  // in quotes
    Str entry; // a chat's object for the token, up to its log-probability
} TokenLabel;

typedef struct TokenLabels TokenLabels;

// The tokenizer may be NULL.
TokenLabels *token_labels_new(const Tokenizer *tokenizer, int vocabulary);
// Lives as long as the labels. A token with no text is named by its id in any case.
TokenLabel token_label(TokenLabels *labels, int32_t token, bool by_id);
// Accepts NULL.
void token_labels_free(TokenLabels *labels);
