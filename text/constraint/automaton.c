// Explores every derivative of a term over code points. Knowing all the states is what tells the dead ends
// of an intersection or a complement, and how many characters each state still needs.
#include "base/numbers.h"
#include "base/utf8.h"
#include "text/constraint/compiler.h"

enum { MOST_STATES = 50000 };

typedef struct {
    int32_t target;
    SymbolRange range;
} Move;

typedef struct {
    Compiler *compiler;
    Automaton *automaton; // until spell_edges, an edge's spelling is its set of code points
    Set alphabet;
    ARRAY(Term) states;
    Map numbers; // of the states
    ARRAY(Move) moves;
    Ranges ranges;
} Explorer;

static int32_t state_number(Explorer *explorer, Term state) {
    int32_t *number = compiler_entry(explorer->compiler, &explorer->numbers, &state, sizeof state);
    if (*number != MAP_ABSENT) return *number;
    if (explorer->states.count == MOST_STATES) {
        compiler_fail(
            explorer->compiler,
            "the regex, pattern or multipleOf needs more than the limit of %d states: use smaller counts",
            MOST_STATES);
    }
    ARRAY_PUSH(&explorer->states, state);
    return *number = (int32_t)explorer->states.count - 1;
}

static void find_moves(Explorer *explorer, Term state) {
    explorer->moves.count = 0;
    for (size_t i = 0; i < explorer->alphabet.count; i++) {
        SymbolRange all = explorer->alphabet.items[i], range = all;
        for (; range.first <= all.last && !explorer->compiler->failed;
             range = (SymbolRange){range.last + 1, all.last}) {
            Term next = term_derive(explorer->compiler->characters, state, range.first, &range.last);
            if (next != TERM_NOTHING) {
                ARRAY_PUSH(&explorer->moves, (Move){state_number(explorer, next), range});
            } else if (range.last >= ' ' && (range.first < range.last || is_plain_character(range.first))) {
                explorer->automaton->total = false;
            }
        }
    }
}

static int by_target(const void *a, const void *b) {
    return ((const Move *)a)->target - ((const Move *)b)->target;
}

static void add_edges(Explorer *explorer) {
    Move *moves = explorer->moves.items;
    size_t count = explorer->moves.count;
    compiler_spend(explorer->compiler, 20 * count);
    if (count) qsort(moves, count, sizeof(Move), by_target);
    for (size_t i = 0; i < count;) {
        int32_t target = moves[i].target;
        explorer->ranges.count = 0;
        for (; i < count && moves[i].target == target; i++) ARRAY_PUSH(&explorer->ranges, moves[i].range);
        Term set = term_set(explorer->compiler->characters, ranges_set(&explorer->ranges));
        ARRAY_PUSH(&explorer->automaton->edges, (Edge){set, target});
    }
    ARRAY_PUSH(&explorer->automaton->first_edge, (int32_t)explorer->automaton->edges.count);
}

// Breadth first, backwards from the accepting states.
static void find_shortest(const Explorer *explorer) {
    Automaton *automaton = explorer->automaton;
    typedef struct {
        int32_t source, next;
    } Arrival; // lists, by target, that end in 0
    Arrival *arrivals = NEW(Arrival, automaton->edges.count + 1);
    int32_t *first_arrival = NEW(int32_t, automaton->state_count),
            *queue = NEW(int32_t, automaton->state_count);
    int32_t queued = 0;
    for (int32_t state = 0; state < automaton->state_count; state++) {
        bool accepts = term_node(explorer->compiler->characters, explorer->states.items[state])->nullable;
        ARRAY_PUSH(&automaton->shortest, accepts ? 0 : UNBOUNDED);
        if (accepts) queue[queued++] = state;
        for (int32_t i = automaton->first_edge.items[state]; i < automaton->first_edge.items[state + 1];
             i++) {
            int32_t *first = &first_arrival[automaton->edges.items[i].target];
            arrivals[i + 1] = (Arrival){state, *first};
            *first = i + 1;
        }
    }
    int32_t *shortest = automaton->shortest.items;
    for (int32_t done = 0; done < queued; done++) {
        automaton->farthest = shortest[queue[done]];
        for (int32_t i = first_arrival[queue[done]]; i; i = arrivals[i].next) {
            if (shortest[arrivals[i].source] != UNBOUNDED) continue;
            shortest[arrivals[i].source] = automaton->farthest + 1;
            queue[queued++] = arrivals[i].source;
        }
    }
    if (queued < automaton->state_count) automaton->total = false;
    deallocate(arrivals);
    deallocate(first_arrival);
    deallocate(queue);
}

static void spell_edges(Compiler *compiler, Automaton *automaton, Quoting quoting) {
    for (size_t i = 0; i < automaton->edges.count && !compiler->failed; i++) {
        Edge *edge = &automaton->edges.items[i];
        edge->spelling = spell_character(compiler, edge->spelling, quoting);
    }
    automaton->closing = quoting == QUOTED ? term_bytes(compiler->bytes, STR("\"")) : TERM_EMPTY;
}

static void add_automaton(Compiler *compiler, Term start, Quoting quoting) {
    Automaton *automaton = NEW(Automaton, 1);
    ARRAY_PUSH(&compiler->bytes->automata, automaton); // NOLINT(bugprone-sizeof-expression)
    ARRAY_PUSH(&automaton->first_edge, 0);
    automaton->total = true;
    Explorer explorer = {.compiler = compiler, .automaton = automaton};
    explorer.alphabet = quoting == QUOTED ? unicode_scalars : token_index_writable(compiler->grammar->index);
    state_number(&explorer, start);
    for (size_t state = 0; state < explorer.states.count && !compiler->failed; state++) {
        find_moves(&explorer, explorer.states.items[state]);
        add_edges(&explorer);
    }
    automaton->state_count = (int32_t)explorer.states.count;
    if (!compiler->failed) find_shortest(&explorer);
    spell_edges(compiler, automaton, quoting);
    map_free(&explorer.numbers);
    deallocate(explorer.states.items);
    deallocate(explorer.moves.items);
    deallocate(explorer.ranges.items);
}

// Extends the table of shortest texts to those of at least `min` characters.
static void allow_minimum(Compiler *compiler, Automaton *automaton, int32_t min) {
    size_t states = automaton->state_count;
    for (size_t k = automaton->shortest.count / states; k <= (size_t)min; k++) {
        if (!compiler_spend(compiler, automaton->edges.count + 4 * states)) return;
        for (size_t state = 0; state < states; state++) {
            const int32_t *previous = automaton->shortest.items + (k - 1) * states;
            int32_t best = UNBOUNDED;
            for (int32_t i = automaton->first_edge.items[state]; i < automaton->first_edge.items[state + 1];
                 i++) {
                int32_t rest = previous[automaton->edges.items[i].target];
                if (rest != UNBOUNDED) best = MIN(best, rest + 1);
            }
            if (best != MAX((int32_t)k, automaton->shortest.items[state])) automaton->rigid = true;
            ARRAY_PUSH(&automaton->shortest, best);
        }
    }
}

Term language_spell(Compiler *compiler, Language language, Quoting quoting) {
    if (language.min > language.max) return TERM_NOTHING;
    int32_t key[] = {language.term, quoting};
    int32_t *number = compiler_entry(compiler, &compiler->automata, key, sizeof key);
    if (*number == MAP_ABSENT) {
        *number = (int32_t)compiler->bytes->automata.count;
        add_automaton(compiler, language.term, quoting);
    }
    Automaton *automaton = compiler->bytes->automata.items[*number];
    if (!compiler->failed) allow_minimum(compiler, automaton, language.min);
    if (compiler->failed) return TERM_NOTHING;
    if (language.max != UNBOUNDED) automaton->bounded = true;
    Term text = term_automaton(compiler->bytes, *number, 0, language.min, language.max);
    return term_then(compiler->bytes, automaton->closing, text); // the opening quote is the same
}

void language_restrict(Compiler *compiler, Language *language, Term term) {
    Terms *terms = compiler->characters;
    TermKey key = term_node(terms, term)->key;
    if (key.kind == KIND_REPEAT && term_node(terms, key.first)->key.kind == KIND_SET) {
        language->min = MAX(language->min, key.min);
        language->max = MIN(language->max, key.max);
        term = term_repeat(terms, key.first, 0, UNBOUNDED);
    }
    language->term = term_both(terms, language->term, term);
}

bool language_has(Compiler *compiler, Language language, Str text) {
    compiler_spend(compiler, text.size);
    size_t length = utf8_length(text);
    if (length < (size_t)language.min || length > (size_t)language.max) return false;
    while (text.size && language.term != TERM_NOTHING && language.term != TERM_ANYTHING) {
        int32_t character;
        text = str_after(text, utf8_decode(text, &character));
        language.term = term_derive(compiler->characters, language.term, character, NULL);
    }
    return term_node(compiler->characters, language.term)->nullable;
}

Term characters_of(Compiler *compiler, Str text) {
    Terms *terms = compiler->characters;
    Term term = TERM_EMPTY;
    for (size_t at = text.size; at-- && compiler_spend(compiler, 1);) {
        int32_t character;
        utf8_decode(str_after(text, at), &character); // invalid in the middle of one
        if (character >= 0) term = term_then(terms, term_range(terms, character, character), term);
    }
    return term;
}
