// A compiled shape, and the masks of its states.
#pragma once

#include "text/constraint/term.h"
#include "text/constraint/token_index.h"

// The most work for one mask, or for following one token.
enum { TOKEN_WORK = 10 * 1000 * 1000 };

typedef struct {
    const TokenIndex *index;
    Terms terms; // over bytes
    Term start;
    Tokens specials;    // those that the shape spells
    Tokens spelled;     // the special tokens that count as their text
    int64_t mask_limit; // on terms.work; past it, the mask being made takes no more tokens of several bytes
    Map masks;          // by id, a state that has the mask
} Grammar;

// Release the grammar even if it fails.
bool grammar_compile(Grammar *grammar, const TokenIndex *index, const Shape *shape, Error *error);
void grammar_free(Grammar *grammar);

// Does the slowest work of the likeliest masks now, within a budget, to spare the matchers' thread.
// False if even the first mask takes too much.
bool grammar_prepare(Grammar *grammar);
// Valid until the next compaction.
const TokenMask *grammar_mask(Grammar *grammar, Term state);
// The state after the token, or TERM_NOTHING.
Term grammar_advance(Grammar *grammar, Term state, int32_t token);
// Forgets every mask, and every state but those given, which are renumbered.
void grammar_compact(Grammar *grammar, Term *const *states, size_t count);
bool grammar_spells(const Grammar *grammar, int32_t token);
