// Arrays: some items with schemas of their own, and then a counted repeat; or a set of listed values.
#include "base/numbers.h"
#include "models/constraint/schema.h"

enum { LARGEST_SET = 12 };

// Draft 7 has `items` and `additionalItems` where later drafts have `prefixItems` and `items`.
static bool is_draft_7_tuple(const Json *clause) {
    return json_is(json_get(clause, "items"), JSON_ARRAY);
}

static const Json *first_items(const Json *clause) {
    return json_get(clause, is_draft_7_tuple(clause) ? "items" : "prefixItems");
}

static Schemas item_schemas(SchemaCompiler *schema, const Schemas *clauses, size_t place) {
    Schemas schemas = {0};
    for (size_t i = 0; i < clauses->count; i++) {
        const Json *clause = clauses->items[i], *first = first_items(clause);
        const Json *later = json_get(clause, is_draft_7_tuple(clause) ? "additionalItems" : "items");
        schemas_add(schema, &schemas, place < json_count(first) ? &first->items[place] : later);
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
    bool is_tuple = false;
    for (size_t i = 0; i < clauses->count; i++) is_tuple |= json_count(first_items(clauses->items[i])) > 0;
    int count = is_tuple ? -1 : schema_listed_values(schema, &schemas, values, LARGEST_SET);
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
    free(after);
    return schema_blame(schema, items, "minItems and uniqueItems");
}

// Likewise, where items may repeat.
static Term compile_list(SchemaCompiler *schema, const Schemas *clauses, SymbolRange counts) {
    Terms *terms = schema->terms;
    int32_t listed = 1; // the first item has no comma, so it stands apart in any case
    for (size_t i = 0; i < clauses->count; i++)
        listed = MAX(listed, (int32_t)json_count(first_items(clauses->items[i])));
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

Term schema_array(SchemaCompiler *schema, const Schemas *clauses) {
    Terms *terms = schema->terms;
    SymbolRange counts = clauses_counts(schema, clauses, "minItems", "maxItems");
    if (counts.first > counts.last) return schema_blame(schema, TERM_NOTHING, "minItems and maxItems");
    bool unique = false;
    for (size_t i = 0; i < clauses->count; i++)
        unique |= json_is_true(json_get(clauses->items[i], "uniqueItems"));
    bool is_set = unique && counts.last > 1 && !schema->probing;
    Term items = (is_set ? compile_set : compile_list)(schema, clauses, counts);
    Term empty = counts.first ? TERM_NOTHING : term_bytes(terms, STR("]"));
    return schema_open(schema, '[', term_either(terms, items, empty));
}
