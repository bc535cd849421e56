// Makes terms, each once, and forgets those that matchers have left behind.
#include "text/constraint/term.h"

#include "base/numbers.h"
#include "base/quota.h"

// High, so that the limit on work also bounds memory.
enum { WORK_OF_NEW_TERM = 64, WORK_OF_LOOKUP = 4 };
enum { TABLE_GROWTH_A_TERM = 72 }; // in bytes, when the map of terms next doubles

static int32_t shortest_text(const Terms *terms, TermKey key) {
    const Automaton *automaton = terms->automata.items[key.first];
    return automaton->shortest.items[(size_t)key.min * automaton->state_count + key.second];
}

static bool is_nullable(const Terms *terms, TermKey key) {
    TermNode *const *nodes = terms->nodes.items;
    switch (key.kind) {
    case KIND_THEN:
    case KIND_BOTH:
        return nodes[key.first]->nullable && nodes[key.second]->nullable;
    case KIND_EITHER:
        return nodes[key.first]->nullable || nodes[key.second]->nullable;
    case KIND_NOT:
        return !nodes[key.first]->nullable;
    case KIND_REPEAT:
        return key.min == 0;
    case KIND_AUTOMATON:
        return shortest_text(terms, key) == 0 && terms->automata.items[key.first]->closing == TERM_EMPTY;
    default:
        return key.kind == KIND_EMPTY;
    }
}

static bool is_live(const Terms *terms, TermKey key) {
    TermNode *const *nodes = terms->nodes.items;
    switch (key.kind) {
    case KIND_THEN:
        return nodes[key.first]->live && nodes[key.second]->live;
    case KIND_EITHER:
        return nodes[key.first]->live || nodes[key.second]->live;
    case KIND_REPEAT:
        return key.min == 0 || nodes[key.first]->live;
    case KIND_RULE:
        return nodes[key.first]->live;
    default:
        return key.kind != KIND_NOTHING;
    }
}

// A lower bound, since a rule may not be defined yet.
static int64_t fewest_symbols(const Terms *terms, TermKey key) {
    TermNode *const *nodes = terms->nodes.items;
    switch (key.kind) {
    case KIND_THEN:
        return nodes[key.first]->fewest + nodes[key.second]->fewest;
    case KIND_EITHER:
        return MIN(nodes[key.first]->fewest, nodes[key.second]->fewest);
    case KIND_REPEAT:
        return (int64_t)key.min * nodes[key.first]->fewest;
    default:
        return key.kind == KIND_SET;
    }
}

static TermStore *open_store(Terms *terms) {
    return terms->compiled_count ? &terms->grown : &terms->compiled;
}

static Term append(Terms *terms, TermKey key) {
    TermNode *node = ARENA_NEW(&open_store(terms)->arena, TermNode, 1);
    *node = (TermNode){.key = key, .nullable = is_nullable(terms, key), .live = is_live(terms, key)};
    node->fewest = (int16_t)MIN(fewest_symbols(terms, key), INT16_MAX);
    ARRAY_PUSH(&terms->nodes, node); // NOLINT(bugprone-sizeof-expression)
    terms->work += WORK_OF_NEW_TERM;
    return (Term)terms->nodes.count - 1;
}

static Str key_bytes(const TermKey *key) {
    return (Str){(const char *)key, sizeof *key};
}

static Term intern(Terms *terms, TermKey key) {
    terms->work += WORK_OF_LOOKUP;
    Term term = map_get(&terms->grown.numbers, key_bytes(&key));
    if (term == MAP_ABSENT) term = map_get(&terms->compiled.numbers, key_bytes(&key));
    if (term != MAP_ABSENT) return term;
    if (terms->nodes.count > TERM_ANYTHING && !meter_reserve(terms->nodes.count * TABLE_GROWTH_A_TERM)) {
        terms->work_limit = 0; // all that follows is wrong, and will be discarded
        return TERM_NOTHING;
    }
    term = append(terms, key);
    *map_entry(&open_store(terms)->numbers, key_bytes(&term_node(terms, term)->key)) = term;
    return term;
}

void terms_start(Terms *terms, int64_t work_limit) {
    *terms = (Terms){.work_limit = work_limit};
    append(terms, (TermKey){.kind = KIND_NOTHING});
    append(terms, (TermKey){.kind = KIND_EMPTY});
    intern(terms, (TermKey){.kind = KIND_NOT, .first = TERM_NOTHING});
}

static void store_free(TermStore *store) {
    arena_free(&store->arena);
    map_free(&store->numbers);
}

static size_t store_size(const TermStore *store) {
    return store->arena.total + store->numbers.capacity * (sizeof(Str) + 2 * sizeof(Term));
}

size_t terms_size(const Terms *terms) {
    return terms->compiled_size + store_size(&terms->grown) + terms->nodes.capacity * sizeof(TermNode *);
}

void terms_free(Terms *terms) {
    for (size_t i = 0; i < terms->automata.count; i++) {
        Automaton *automaton = terms->automata.items[i];
        deallocate(automaton->edges.items);
        deallocate(automaton->first_edge.items);
        deallocate(automaton->shortest.items);
        deallocate(automaton);
    }
    store_free(&terms->compiled);
    store_free(&terms->grown);
    map_free(&terms->sets);
    deallocate(terms->nodes.items);
    deallocate(terms->automata.items);
    deallocate(terms->threads.items);
    deallocate(terms->parts.items);
}

void terms_settle(Terms *terms, Term first) {
    for (size_t i = first; i < terms->nodes.count; i++) terms->nodes.items[i]->live = false;
    for (bool changed = true; changed && terms->work < terms->work_limit;) {
        changed = false;
        for (size_t i = first; i < terms->nodes.count; i++, terms->work++) {
            TermNode *node = terms->nodes.items[i];
            if (!node->live && is_live(terms, node->key)) node->live = changed = true;
        }
    }
}

void terms_freeze(Terms *terms) {
    terms->compiled_count = terms->nodes.count;
    terms->work_limit = INT64_MAX;
    terms->compiled_size = store_size(&terms->compiled);
    for (size_t i = 0; i < terms->automata.count; i++) {
        const Automaton *automaton = terms->automata.items[i];
        terms->compiled_size +=
            automaton->edges.capacity * sizeof(Edge) +
            (automaton->first_edge.capacity + automaton->shortest.capacity) * sizeof(int32_t);
    }
}

// Derivatives make only these kinds, and automata. Parts always have lower numbers than the whole.
static bool has_parts(TermKey key) {
    return key.kind == KIND_THEN || key.kind == KIND_EITHER || key.kind == KIND_REPEAT;
}

void terms_compact(Terms *terms, Term *const *roots, size_t root_count) {
    size_t count = terms->nodes.count;
    bool *kept = NEW(bool, count);
    for (size_t i = 0; i < root_count; i++) kept[*roots[i]] = true;
    for (size_t i = count; i-- > terms->compiled_count;) {
        TermKey key = terms->nodes.items[i]->key;
        if (kept[i] && has_parts(key)) kept[key.first] = kept[key.second] = true;
    }

    TermStore old = terms->grown;
    terms->grown = (TermStore){0};
    terms->nodes.count = terms->compiled_count;
    Term *renumbered = NEW(Term, count);
    for (size_t i = 0; i < count; i++) {
        TermNode *node = terms->nodes.items[i]; // new terms overwrite only places up to this one
        TermKey key = node->key;
        if (i < terms->compiled_count) {
            node->next = NULL, node->mask = NULL, node->reach = NULL;
            renumbered[i] = (Term)i;
        } else if (kept[i]) {
            if (has_parts(key)) key.first = renumbered[key.first], key.second = renumbered[key.second];
            renumbered[i] = intern(terms, key);
        }
    }
    for (size_t i = 0; i < root_count; i++) *roots[i] = renumbered[*roots[i]];
    store_free(&old);
    deallocate(renumbered);
    deallocate(kept);
}

Term term_set(Terms *terms, Set set) {
    if (!set.count) return TERM_NOTHING;
    Str bytes = {(const char *)set.items, set.count * sizeof(SymbolRange)};
    terms->work += WORK_OF_LOOKUP * (int64_t)set.count;
    Term term = map_get(&terms->sets, bytes);
    if (term != MAP_ABSENT) return term;
    SymbolRange *copy = ARENA_COPY(&terms->compiled.arena, set.items, set.count);
    term = append(terms, (TermKey){.kind = KIND_SET});
    term_node(terms, term)->set = (Set){copy, set.count};
    return *map_entry(&terms->sets, (Str){(const char *)copy, bytes.size}) = term;
}

Term term_range(Terms *terms, int32_t first, int32_t last) {
    return term_set(terms, (Set){&(SymbolRange){first, last}, first <= last});
}

Term term_bytes(Terms *terms, Str bytes) {
    Term term = TERM_EMPTY;
    for (size_t i = bytes.size; i--;) {
        term = term_then(terms, term_range(terms, (uint8_t)bytes.data[i], (uint8_t)bytes.data[i]), term);
    }
    return term;
}

Term term_then(Terms *terms, Term first, Term second) {
    if (first == TERM_NOTHING || second == TERM_NOTHING) return TERM_NOTHING;
    if (second == TERM_EMPTY) return first;
    if (first == TERM_EMPTY || (second == TERM_ANYTHING && term_node(terms, first)->nullable)) return second;
    return intern(terms, (TermKey){.kind = KIND_THEN, .first = first, .second = second});
}

Term term_sequence(Terms *terms, const Term *parts, size_t count) {
    Term term = TERM_EMPTY;
    while (count--) term = term_then(terms, parts[count], term);
    return term;
}

Term term_either(Terms *terms, Term first, Term second) {
    if (first == TERM_NOTHING || second == TERM_ANYTHING || first == second) return second;
    if (second == TERM_NOTHING || first == TERM_ANYTHING) return first;
    return intern(terms, (TermKey){.kind = KIND_EITHER, .first = first, .second = second});
}

Term term_both(Terms *terms, Term first, Term second) {
    if (first == TERM_NOTHING || second == TERM_ANYTHING || first == second) return first;
    if (second == TERM_NOTHING || first == TERM_ANYTHING) return second;
    return intern(terms, (TermKey){.kind = KIND_BOTH, .first = first, .second = second});
}

Term term_not(Terms *terms, Term term) {
    TermKey key = term_node(terms, term)->key;
    return key.kind == KIND_NOT ? key.first : intern(terms, (TermKey){.kind = KIND_NOT, .first = term});
}

Term term_repeat(Terms *terms, Term term, int32_t min, int32_t max) {
    if (min > max) return TERM_NOTHING;
    if (term == TERM_NOTHING) return min ? TERM_NOTHING : TERM_EMPTY;
    if (max == 0 || term == TERM_EMPTY) return TERM_EMPTY;
    if (term_node(terms, term)->nullable) min = 0;
    if (min == 1 && max == 1) return term;
    return intern(terms, (TermKey){.kind = KIND_REPEAT, .first = term, .min = min, .max = max});
}

Term term_rule(Terms *terms, bool nullable) {
    Term rule = append(terms, (TermKey){.kind = KIND_RULE, .first = TERM_NOTHING});
    term_node(terms, rule)->nullable = nullable;
    term_node(terms, rule)->live = true; // until terms_settle knows better
    return rule;
}

void term_define(Terms *terms, Term rule, Term body) {
    term_node(terms, rule)->key.first = body;
}

Term term_automaton(Terms *terms, int32_t automaton, int32_t state, int32_t min, int32_t max) {
    TermKey key = {KIND_AUTOMATON, automaton, state, min, max};
    int32_t shortest = shortest_text(terms, key);
    return shortest == UNBOUNDED || shortest > max ? TERM_NOTHING : intern(terms, key);
}
