// A term is a language: a regular expression that may also recurse. Equal terms have one number. The
// derivative of a term by a symbol is the term for what may follow that symbol, so a term is also a
// matcher's whole state, stack included.
//
// There are two tables. While compiling, terms over code points describe strings and numbers, and become
// automata. The constraint itself is a term over bytes. That one has no BOTH or NOT, which is why a glance
// tells whether it can still be completed.
#pragma once

#include "base/map.h"
#include "text/constraint/constraint.h"
#include "text/constraint/set.h"

typedef int32_t Term;
// No text, the empty text and every text.
enum { TERM_NOTHING, TERM_EMPTY, TERM_ANYTHING };

enum { UNBOUNDED = INT32_MAX };
// Among bytes, special token t is the symbol FIRST_SPECIAL + t.
enum { FIRST_SPECIAL = 256 };

typedef enum {
    KIND_NOTHING,
    KIND_EMPTY,
    KIND_SET,       // one symbol
    KIND_THEN,      // first, then second
    KIND_EITHER,    // first or second
    KIND_BOTH,      // first and second
    KIND_NOT,       // anything but first
    KIND_REPEAT,    // first, min to max times
    KIND_RULE,      // first, which was defined later and may contain the rule
    KIND_AUTOMATON, // min to max characters, from state `second` of automaton number `first`
} TermKind;

typedef struct {
    TermKind kind;
    int32_t first, second, min, max;
} TermKey;

typedef struct {
    TermKey key;
    bool nullable;  // it takes the empty text
    bool live;      // it takes some text; exact for terms over bytes
    int16_t fewest; // no text of it has fewer symbols
    Set set;
    // What masks have learnt, until the next compaction. NULL where nothing is known.
    Term *next; // by byte; -1 where unknown
    const TokenMask *mask;
    struct Reach *reach;
} TermNode;

// One character, as the bytes that may spell it.
typedef struct {
    Term spelling;
    int32_t target;
} Edge;

// Deterministic, over characters. State 0 starts.
typedef struct {
    int32_t state_count;
    ARRAY(Edge) edges;
    ARRAY(int32_t) first_edge; // by state, and one more
    // [k * state_count + state]: the fewest characters, but at least k, that lead to acceptance, or UNBOUNDED
    ARRAY(int32_t) shortest;
    int32_t farthest; // the most that any live state needs
    Term closing;     // follows acceptance: the closing quote, or TERM_EMPTY
    bool total;       // no plain text (see token_index.h) leads to a dead end
    bool rigid;       // some state cannot stretch its shortest way to just any greater length
    bool bounded;     // some term gives it a maximum
} Automaton;

typedef struct {
    Arena arena;
    Map numbers;
} TermStore;

typedef struct {
    Term head, tail;
} Thread;

typedef struct {
    ARRAY(TermNode *) nodes;
    ARRAY(Automaton *) automata;
    Map sets;
    TermStore compiled, grown; // before and after terms_freeze
    size_t compiled_count;     // 0 until then
    size_t compiled_size;      // in bytes, with the automata; 0 until then
    int64_t work;              // in steps of a few nanoseconds; past the limit, derivatives are wrong
    int64_t work_limit;
    ARRAY(Thread) threads; // scratch for derivatives
    ARRAY(Term) parts;
} Terms;

void terms_start(Terms *terms, int64_t work_limit);
void terms_free(Terms *terms);
// Works out which of the terms from `first` on are live, once their rules are defined.
void terms_settle(Terms *terms, Term first);
// Ends the compilation and lifts the limit on work.
void terms_freeze(Terms *terms);
// Forgets all that grew since, but for the roots, which are renumbered.
void terms_compact(Terms *terms, Term *const *roots, size_t root_count);
// In bytes.
size_t terms_size(const Terms *terms);

static inline TermNode *term_node(const Terms *terms, Term term) {
    return terms->nodes.items[term];
}

Term term_set(Terms *terms, Set set);
Term term_range(Terms *terms, int32_t first, int32_t last);
// Each byte is a symbol.
Term term_bytes(Terms *terms, Str bytes);
// Both should nest to the right, where derivatives loop rather than recurse.
Term term_then(Terms *terms, Term first, Term second);
Term term_either(Terms *terms, Term first, Term second);
Term term_both(Terms *terms, Term first, Term second);
Term term_not(Terms *terms, Term term);
Term term_repeat(Terms *terms, Term term, int32_t min, int32_t max);
// Its body must take a symbol before it comes to the rule again.
Term term_rule(Terms *terms, bool nullable);
void term_define(Terms *terms, Term rule, Term body);
Term term_automaton(Terms *terms, int32_t automaton, int32_t state, int32_t min, int32_t max);

Term term_sequence(Terms *terms, const Term *parts, size_t count);
#define SEQUENCE(terms, ...)                                                                                 \
    term_sequence(terms, (const Term[]){__VA_ARGS__}, sizeof((const Term[]){__VA_ARGS__}) / sizeof(Term))

// A bound on a count, after `used` of it.
static inline int32_t count_after(int32_t bound, int32_t used) {
    if (bound == UNBOUNDED) return bound;
    return bound > used ? bound - used : 0;
}

// What may follow the symbol. Lowers *last, which may be NULL, so that all symbols up to it give the same.
Term term_derive(Terms *terms, Term term, int32_t symbol, int32_t *last);
// By each byte in turn.
Term term_derive_bytes(Terms *terms, Term term, Str bytes);
