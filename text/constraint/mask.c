// Finds the tokens that a state allows, by walking the tries with derivatives that are kept as a table.
#include "base/numbers.h"
#include "base/random.h"
#include "text/constraint/grammar.h"

// A node of a trie is one step of work. Only a schema that is very ambiguous reaches MASK_WORK. It then gets
// the tokens of one byte, which can still spell every text, and those found so far.
enum { PREPARING_WORK = 3 * 1000 * 1000, MASK_WORK = 5 * 1000 * 1000, WORK_OF_WORDS = 1000 };
enum { TOP_FRAMES = 12 }; // of a stack, which may be far deeper

// Of the plain tokens that an automaton's state takes, those that leave it `distance` characters short of
// acceptance. It depends neither on the stack nor on the count, so one walk serves them all.
typedef struct Reach {
    int32_t distance;
    uint32_t *words;
    struct Reach *next;
} Reach;

static Term *transitions(Terms *terms, Term state) {
    TermNode *node = term_node(terms, state);
    if (!node->next) node->next = memset(ARENA_NEW(&terms->grown.arena, Term, 256), -1, 256 * sizeof(Term));
    return node->next;
}

static Term learn_transition(Terms *terms, Term state, uint8_t byte) {
    int32_t last = UINT8_MAX;
    Term next = term_derive(terms, state, byte, &last);
    for (int32_t same = byte; same <= last; same++) term_node(terms, state)->next[same] = next;
    return next;
}

static uint32_t *reach_words(Grammar *grammar, Reach **list, int32_t distance) {
    while (*list && (*list)->distance != distance) list = &(*list)->next;
    if (!*list) {
        Arena *arena = &grammar->terms.grown.arena;
        *list = ARENA_NEW(arena, Reach, 1);
        **list = (Reach){distance, ARENA_NEW(arena, uint32_t, grammar->index->word_count), NULL};
    }
    return (*list)->words;
}

static int32_t distance_to_acceptance(const Terms *terms, Term state) {
    TermKey key = term_node(terms, state)->key;
    return terms->automata.items[key.first]->shortest.items[key.second];
}

// Allows the trie's tokens that the state takes: in `words`, or if that is NULL in the state's Reach.
static void walk(Grammar *grammar, const TokenTrie *trie, Term start, uint32_t *words) {
    Terms *terms = &grammar->terms;
    Term states[LONGEST_TOKEN + 1] = {start};
    const Term *rows[LONGEST_TOKEN + 1] = {transitions(terms, start)};
    Term sorted = TERM_NOTHING; // the state that `target` is for
    uint32_t *target = words;
    Term latest = start; // the state that `row` is for
    const Term *row = rows[0];
    const TokenTrieNode *nodes = trie->items;
    int64_t work = WORK_OF_WORDS;
    for (int32_t at = 0, count = (int32_t)trie->count; at < count; work++) {
        TokenTrieNode node = nodes[at];
        Term next = rows[node.depth][node.byte];
        if (next < 0) {
            bool too_late = node.depth && terms->work > grammar->mask_limit;
            next = too_late ? TERM_NOTHING : learn_transition(terms, states[node.depth], node.byte);
        }
        if (next == TERM_NOTHING) {
            at = node.after;
            continue;
        }
        if (next != latest) row = transitions(terms, latest = next);
        if (!words && next != sorted && node.token >= 0) {
            target =
                reach_words(grammar, &term_node(terms, start)->reach, distance_to_acceptance(terms, next));
            sorted = next;
        }
        if (node.token >= 0) mask_allow(target, node.token);
        states[node.depth + 1] = next;
        rows[node.depth + 1] = row;
        at++;
    }
    terms->work += work;
}

// `tokens` is NULL for all the plain ones.
static void allow_up_to(Grammar *grammar, const uint32_t *tokens, int32_t length, uint32_t *words) {
    const TokenIndex *index = grammar->index;
    const uint32_t *short_enough = index->by_length + MIN(length, index->longest) * index->word_count;
    if (!tokens) tokens = short_enough;
#pragma omp simd
    for (size_t i = 0; i < index->word_count; i++) words[i] |= short_enough[i] & tokens[i];
    grammar->terms.work += WORK_OF_WORDS;
}

static const Reach *find_reach(Grammar *grammar, int32_t automaton, int32_t state) {
    Terms *terms = &grammar->terms;
    Term uncounted = term_automaton(terms, automaton, state, 0, UNBOUNDED);
    Reach **list = &term_node(terms, uncounted)->reach;
    if (*list || uncounted == TERM_NOTHING) return *list;
    uint32_t *words = reach_words(grammar, list, 0);
    walk(grammar, &grammar->index->plain, uncounted,
         terms->automata.items[automaton]->bounded ? NULL : words);
    return *list;
}

// Allows the plain tokens of a thread, if they all stay within the automaton at its head. False if not.
static bool allow_in_bulk(Grammar *grammar, Term thread, uint32_t *words) {
    Terms *terms = &grammar->terms;
    Term head = thread;
    while (term_node(terms, head)->key.kind == KIND_THEN) head = term_node(terms, head)->key.first;
    TermKey key = term_node(terms, head)->key;
    if (key.kind != KIND_AUTOMATON || terms->work > grammar->mask_limit) return false;
    const Automaton *automaton = terms->automata.items[key.first];
    if ((automaton->closing == TERM_EMPTY && head != thread) || (key.min && automaton->rigid)) return false;

    if (automaton->total && (key.max == UNBOUNDED || automaton->farthest == 0)) {
        allow_up_to(grammar, NULL, key.max, words);
        return true;
    }
    for (const Reach *reach = find_reach(grammar, key.first, key.second); reach; reach = reach->next) {
        allow_up_to(grammar, reach->words, count_after(key.max, reach->distance), words);
    }
    return true;
}

// Returns the threads that are left to walk.
static Term allow_threads_in_bulk(Grammar *grammar, Term state, uint32_t *words) {
    Terms *terms = &grammar->terms;
    Term left = TERM_NOTHING;
    bool any = false;
    for (Term rest = state; rest != TERM_NOTHING;) {
        TermKey key = term_node(terms, rest)->key;
        Term thread = key.kind == KIND_EITHER ? key.first : rest;
        rest = key.kind == KIND_EITHER ? key.second : TERM_NOTHING;
        if (!term_node(terms, thread)->live) continue;
        if (allow_in_bulk(grammar, thread, words)) {
            any = true;
        } else {
            left = term_either(terms, thread, left);
        }
    }
    return any ? left : state;
}

// The state without a maximum length that tokens cannot reach if they add at most `quoted` characters to a
// JSON string. It takes the same of those tokens.
static Term without_far_limit(Grammar *grammar, Term state, int quoted) {
    Terms *terms = &grammar->terms;
    TermKey key = term_node(terms, state)->key;
    if (key.kind == KIND_THEN)
        return term_then(terms, without_far_limit(grammar, key.first, quoted), key.second);
    if (key.kind != KIND_AUTOMATON || key.min || key.max == UNBOUNDED) return state;
    const Automaton *automaton = terms->automata.items[key.first];
    int longest = automaton->closing == TERM_EMPTY ? grammar->index->longest : quoted;
    if (key.max < longest + automaton->farthest) return state;
    return term_automaton(terms, key.first, key.second, 0, UNBOUNDED);
}

// The state with the counts of its top repeats cut to what one token can tell apart, so that the items of a
// long array share their masks. It takes the same tokens.
static Term without_far_counts(Grammar *grammar, Term state, int frames) {
    Terms *terms = &grammar->terms;
    TermKey key = term_node(terms, state)->key;
    if (key.kind == KIND_THEN && frames > 0) {
        return term_then(terms, without_far_counts(grammar, key.first, 0),
                         without_far_counts(grammar, key.second, frames - 1));
    }
    if (key.kind != KIND_REPEAT || term_node(terms, key.first)->fewest == 0) return state;
    int32_t far =
        grammar->index->longest / term_node(terms, key.first)->fewest + 1; // more than a token completes
    return key.max < far ? state : term_repeat(terms, key.first, MIN(key.min, far), UNBOUNDED);
}

static void find_allowed(Grammar *grammar, Term state, uint32_t *words) {
    const TokenIndex *index = grammar->index;
    grammar->mask_limit = grammar->terms.work + MASK_WORK;
    Term left = allow_threads_in_bulk(grammar, state, words);
    if (left != TERM_NOTHING) walk(grammar, &index->plain, left, words);
    walk(grammar, &index->others, without_far_limit(grammar, state, index->longest_quoted), words);
    const Tokens *lists[] = {&grammar->specials, &grammar->spelled, &index->end_tokens};
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        for (size_t i = 0; i < lists[list]->count; i++) {
            int32_t token = lists[list]->items[i];
            if (grammar_advance(grammar, state, token) != TERM_NOTHING) mask_allow(words, token);
        }
    }
}

// Unlike hash_bytes, it has no chain from word to word, and it passes over the zeros that fill most masks.
static uint64_t mask_id(const uint32_t *words, size_t count) {
    uint64_t seed = hash_bytes(0, STR("mask")), id = 0;
    for (size_t i = 0; i < count; i++) {
        if (words[i]) id += random_at(seed, (uint64_t)i << 32 | words[i]);
    }
    return id | 1;
}

// Equal masks are stored once.
static const TokenMask *make_mask(Grammar *grammar, Term state) {
    size_t word_count = grammar->index->word_count, size = word_count * sizeof(uint32_t);
    uint32_t *words = NEW(uint32_t, word_count);
    find_allowed(grammar, state, words);
    uint64_t id = mask_id(words, word_count);
    Term owner = map_get(&grammar->masks, (Str){(const char *)&id, sizeof id});
    const TokenMask *known = owner == MAP_ABSENT ? NULL : term_node(&grammar->terms, owner)->mask;
    if (!known) {
        Arena *arena = &grammar->terms.grown.arena;
        TokenMask *mask = ARENA_NEW(arena, TokenMask, 1);
        *mask = (TokenMask){id, memcpy(ARENA_NEW(arena, uint32_t, word_count), words, size)};
        *map_entry(&grammar->masks, (Str){(const char *)&mask->id, sizeof id}) = state;
        known = mask;
    }
    deallocate(words);
    return known;
}

const TokenMask *grammar_mask(Grammar *grammar, Term state) {
    TermNode *node = term_node(&grammar->terms, state);
    if (!node->mask) {
        Term alike = without_far_limit(grammar, state, grammar->index->longest);
        alike = without_far_counts(grammar, alike, TOP_FRAMES);
        node->mask = alike == state ? make_mask(grammar, state) : grammar_mask(grammar, alike);
    }
    return node->mask;
}

bool grammar_prepare(Grammar *grammar) {
    Terms *terms = &grammar->terms;
    int64_t limit = terms->work + PREPARING_WORK;
    terms->work_limit = terms->work + TOKEN_WORK;
    grammar_mask(grammar, grammar->start);
    // States are numbered breadth first, so every automaton has its start prepared before any goes deeper.
    bool more = true;
    for (int32_t state = 0; more; state++) {
        more = false;
        for (size_t i = 0; i < terms->automata.count && terms->work++ < limit; i++) {
            const Automaton *automaton = terms->automata.items[i];
            if (automaton->closing == TERM_EMPTY || automaton->total || state >= automaton->state_count)
                continue;
            find_reach(grammar, (int32_t)i, state);
            more = true;
        }
    }
    return terms->work < terms->work_limit;
}

bool grammar_spells(const Grammar *grammar, int32_t token) {
    for (size_t i = 0; i < grammar->spelled.count; i++) {
        if (grammar->spelled.items[i] == token) return true;
    }
    return false;
}

Term grammar_advance(Grammar *grammar, Term state, int32_t token) {
    Terms *terms = &grammar->terms;
    if (token < 0 || token >= grammar->index->size) return TERM_NOTHING;
    Str text = token_index_text(grammar->index, token);
    if (!text.size && grammar_spells(grammar, token))
        text = tokenizer_piece(grammar->index->tokenizer, token);
    if (text.size) return term_derive_bytes(terms, state, text);
    if (!token_index_is_end(grammar->index, token))
        return term_derive(terms, state, FIRST_SPECIAL + token, NULL);
    return term_node(terms, state)->nullable ? TERM_EMPTY : TERM_NOTHING;
}

void grammar_compact(Grammar *grammar, Term *const *states, size_t count) {
    map_free(&grammar->masks);
    terms_compact(&grammar->terms, states, count);
}
