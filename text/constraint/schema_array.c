// Arrays: some items with schemas of their own, and then a counted repeat; or a set of listed values.
#include "base/numbers.h"
#include "text/constraint/schema.h"

enum { LARGEST_SET = 12 };

// Draft 7 has `items` and `additionalItems` where later drafts have `prefixItems` and `items`.
static bool is_draft_7_tuple(const Json *clause) {
    return json_is(json_get(clause, "items"), JSON_ARRAY);
}

static const Json *first_items(const Json *clause) {
    return json_get(clause, is_draft_7_tuple(clause) ? "items" : "prefixItems");
}

static const Json *later_items(const Json *clause) {
    return json_get(clause, is_draft_7_tuple(clause) ? "additionalItems" : "items");
}

// The longest of the clauses' lists of first items.
static int32_t tuple_length(const Schemas *clauses) {
    size_t length = 0;
    for (size_t i = 0; i < clauses->count; i++)
        length = MAX(length, json_count(first_items(clauses->items[i])));
    return (int32_t)length;
}

static Schemas item_schemas(SchemaCompiler *schema, const Schemas *clauses, size_t place) {
    Schemas schemas = {0};
    clauses_spend(schema, clauses);
    for (size_t i = 0; i < clauses->count; i++) {
        const Json *clause = clauses->items[i], *first = first_items(clause);
        schemas_add(schema, &schemas, place < json_count(first) ? &first->items[place] : later_items(clause));
    }
    return schemas;
}

static Term compile_item(SchemaCompiler *schema, const Schemas *clauses, size_t place) {
    Schemas schemas = item_schemas(schema, clauses, place);
    return schema_values(schema, &schemas);
}

// What follows the bracket, if that is no `]`. Each subset of the values is a state, so they must be few.
static Term compile_set(SchemaCompiler *schema, const Schemas *clauses, SymbolRange counts) {
    Terms *terms = schema->terms;
    Schemas schemas = item_schemas(schema, clauses, 0);
    Term values[LARGEST_SET];
    int count = tuple_length(clauses) ? -1 : schema_listed_values(schema, &schemas, values, LARGEST_SET);
    if (count < 0) {
        return compiler_fail(
            schema->compiler,
            "the keyword uniqueItems is supported only if items is an enum of up to %d values: "
            "use a list in place of a set",
            LARGEST_SET);
    }
    Term *after = NEW(Term, 1U << count), items = TERM_NOTHING; // by the subset that is written
    for (unsigned written = 1U << count; written-- && compiler_spend(schema->compiler, 100);) {
        int size = __builtin_popcount(written);
        items = TERM_NOTHING;
        for (int i = 0; i < count && size < counts.last; i++) {
            if (written >> i & 1) continue;
            items = term_either(terms, term_then(terms, values[i], after[written | 1U << i]), items);
        }
        after[written] = schema_go_on(schema, items, size >= counts.first, ']');
    }
    deallocate(after);
    return schema_blame(schema, items, "minItems and uniqueItems");
}

// Likewise, where items may repeat.
static Term compile_list(SchemaCompiler *schema, const Schemas *clauses, SymbolRange counts) {
    Terms *terms = schema->terms;
    // The first item has no comma, so it stands apart in any case.
    int32_t listed = MAX(tuple_length(clauses), 1);
    listed = MIN(listed, counts.last);

    Term later = listed < counts.last ? compile_item(schema, clauses, listed) : TERM_NOTHING;
    Term repeat = term_repeat(terms, term_then(terms, schema->comma, later),
                              count_after(counts.first, listed), count_after(counts.last, listed));
    Term after = term_then(terms, repeat, schema_go_on(schema, TERM_NOTHING, true, ']'));
    Term items = TERM_NOTHING;
    for (int32_t place = listed; place-- && !schema->compiler->failed;) {
        items = term_then(terms, compile_item(schema, clauses, place), after);
        after = schema_go_on(schema, items, place >= counts.first, ']');
    }
    return items;
}

// Zod 4 leaves a tuple's length unsaid. It means all the listed items, and others only if they have a schema.
static SymbolRange written_counts(const Schemas *clauses, SymbolRange counts) {
    if (clauses_have(clauses, "minItems") || clauses_have(clauses, "maxItems")) return counts;
    bool is_tuple = false, has_later = false;
    for (size_t i = 0; i < clauses->count; i++) {
        const Json *later = later_items(clauses->items[i]);
        if (json_is(later, JSON_BOOL) && !later->boolean) return counts; // which says what is too long
        is_tuple |= first_items(clauses->items[i]) != NULL;
        has_later |= later != NULL;
    }
    int32_t length = tuple_length(clauses);
    return is_tuple ? (SymbolRange){length, has_later ? UNBOUNDED : length} : counts;
}

Term schema_array(SchemaCompiler *schema, const Schemas *clauses) {
    Terms *terms = schema->terms;
    SymbolRange counts = clauses_counts(schema, clauses, "minItems", "maxItems");
    if (counts.first > counts.last) return schema_blame(schema, TERM_NOTHING, "minItems and maxItems");
    if (!schema->probing) counts = written_counts(clauses, counts);
    bool unique = false;
    for (size_t i = 0; i < clauses->count; i++)
        unique |= json_is_true(json_get(clauses->items[i], "uniqueItems"));
    bool is_set = unique && counts.last > 1 && !schema->probing;
    Term items = (is_set ? compile_set : compile_list)(schema, clauses, counts);
    Term empty = counts.first ? TERM_NOTHING : term_bytes(terms, STR("]"));
    return schema_open(schema, '[', term_either(terms, items, empty));
}
