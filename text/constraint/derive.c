// Derivatives. A state is a choice among threads, and a thread is a stack: its head, then its tail. A step
// touches only the tops of the stacks. Threads with one head are merged, so that an ambiguous schema costs
// no more as it nests.
#include "base/numbers.h"
#include "text/constraint/term.h"

// What follows the term being stepped. It becomes a term only if the symbol matches.
typedef struct Frame {
    Term term;
    const struct Frame *below;
} Frame;

typedef struct {
    Terms *terms;
    int32_t symbol, last;
} Step;

static Term derive(Step *step, Term term);

static Term stack_term(Terms *terms, const Frame *top) {
    return top ? term_then(terms, top->term, stack_term(terms, top->below)) : TERM_EMPTY;
}

static void add_parts(Terms *terms, Term term) {
    for (; terms->work++ < terms->work_limit; term = term_node(terms, term)->key.second) {
        const TermNode *node = term_node(terms, term);
        if (node->key.kind != KIND_EITHER) {
            if (node->live) ARRAY_PUSH(&terms->parts, term);
            return;
        }
        add_parts(terms, node->key.first);
    }
}

static void add_threads(Terms *terms, const Frame *stack) {
    add_parts(terms, stack_term(terms, stack));
    while (terms->parts.count) {
        Term part = terms->parts.items[--terms->parts.count];
        TermKey key = term_node(terms, part)->key;
        Thread thread = key.kind == KIND_THEN ? (Thread){key.first, key.second} : (Thread){part, TERM_EMPTY};
        ARRAY_PUSH(&terms->threads, thread);
    }
}

static void step_into(Step *step, Term term, const Frame *below);

static void step_set(Step *step, Set set, const Frame *below) {
    const SymbolRange *range = set_seek(set, step->symbol);
    if (!range) return;
    bool inside = range->first <= step->symbol;
    step->last = MIN(step->last, inside ? range->last : range->first - 1);
    if (inside) add_threads(step->terms, below);
}

static void step_automaton(Step *step, TermKey key, const Frame *below) {
    const Automaton *automaton = step->terms->automata.items[key.first];
    if (key.min == 0 && automaton->shortest.items[key.second] == 0)
        step_into(step, automaton->closing, below);
    const int32_t *first_edge = &automaton->first_edge.items[key.second];
    for (int32_t i = first_edge[0]; key.max && i < first_edge[1]; i++) {
        Edge edge = automaton->edges.items[i];
        Term rest = term_automaton(step->terms, key.first, edge.target, count_after(key.min, 1),
                                   count_after(key.max, 1));
        if (rest != TERM_NOTHING) step_into(step, edge.spelling, &(Frame){rest, below});
    }
}

// Steps all but a last part that needs no frame, and returns that part.
static Term step_once(Step *step, const TermNode *node, const Frame *below) {
    Terms *terms = step->terms;
    TermKey key = node->key;
    switch (key.kind) {
    case KIND_THEN:
        step_into(step, key.first, &(Frame){key.second, below});
        return term_node(terms, key.first)->nullable ? key.second : TERM_NOTHING;
    case KIND_EITHER:
        step_into(step, key.first, below);
        return key.second;
    case KIND_RULE:
        return key.first;
    case KIND_SET:
        step_set(step, node->set, below);
        break;
    case KIND_REPEAT: {
        Term rest = term_repeat(terms, key.first, count_after(key.min, 1), count_after(key.max, 1));
        step_into(step, key.first, &(Frame){rest, below});
        break;
    }
    case KIND_BOTH: {
        Term first = derive(step, key.first);
        if (first == TERM_NOTHING) break;
        add_threads(terms, &(Frame){term_both(terms, first, derive(step, key.second)), below});
        break;
    }
    case KIND_NOT:
        add_threads(terms, &(Frame){term_not(terms, derive(step, key.first)), below});
        break;
    case KIND_AUTOMATON:
        step_automaton(step, key, below);
        break;
    default:
        break;
    }
    return TERM_NOTHING;
}

// Adds a thread for each way in which the term can begin with the symbol.
static void step_into(Step *step, Term term, const Frame *below) {
    Terms *terms = step->terms;
    while (term_node(terms, term)->live && terms->work++ < terms->work_limit) {
        term = step_once(step, term_node(terms, term), below);
    }
}

// Orders terms, and threads by their heads.
static int by_number(const void *a, const void *b) {
    return *(const Term *)a - *(const Term *)b;
}

// Takes the parts from `base` on, and makes a choice of them that does not depend on their order.
static Term unite_parts(Terms *terms, size_t base) {
    Term *parts = terms->parts.items, choice = TERM_NOTHING;
    if (terms->parts.count > base + 1)
        qsort(parts + base, terms->parts.count - base, sizeof(Term), by_number);
    for (size_t i = base; i < terms->parts.count; i++) {
        if (i == base || parts[i] != parts[i - 1]) choice = term_either(terms, parts[i], choice);
    }
    terms->parts.count = base;
    return choice;
}

static Term derive(Step *step, Term term) {
    Terms *terms = step->terms;
    size_t base = terms->threads.count;
    step_into(step, term, NULL);
    size_t end = terms->threads.count;
    Thread *threads = terms->threads.items;
    if (end > base + 1) qsort(threads + base, end - base, sizeof(Thread), by_number);
    for (size_t i = base; i < end;) {
        Term head = threads[i].head;
        size_t tails = terms->parts.count;
        for (; i < end && threads[i].head == head; i++) add_parts(terms, threads[i].tail);
        Term merged = term_then(terms, head, unite_parts(terms, tails));
        ARRAY_PUSH(&terms->parts, merged);
    }
    terms->threads.count = base;
    return unite_parts(terms, 0);
}

Term term_derive(Terms *terms, Term term, int32_t symbol, int32_t *last) {
    Step step = {terms, symbol, last ? *last : symbol};
    Term rest = derive(&step, term);
    if (last) *last = step.last;
    return rest;
}

Term term_derive_bytes(Terms *terms, Term term, Str bytes) {
    for (size_t i = 0; i < bytes.size && term != TERM_NOTHING; i++) {
        uint8_t byte = (uint8_t)bytes.data[i];
        Term *next = term_node(terms, term)->next;
        term = next && next[byte] >= 0 ? next[byte] : term_derive(terms, term, byte, NULL);
    }
    return term;
}
