// Checks a schema's keywords and follows its references. A keyword that is not listed is an annotation.
#include <math.h>

#include "base/numbers.h"
#include "text/constraint/schema.h"

enum { LONGEST_CHAIN = 32, QUOTED_SIZE = 100 };

typedef enum { REFUSED, ANY_VALUE, FLAG, COUNT, NUMBER, BOUND, TEXT, TEXTS, LIST, TABLE, SCHEMA, ITEMS } Form;

static const char *const form_names[] = {
    [FLAG] = "true or false", [COUNT] = "a whole number that is not negative",
    [NUMBER] = "a number",    [BOUND] = "a number",
    [TEXT] = "a string",      [TEXTS] = "a list of strings",
    [LIST] = "a list",        [TABLE] = "an object",
    [SCHEMA] = "a schema",    [ITEMS] = "a schema",
};

typedef struct {
    const char *name;
    Form form;
    int types;      // that it constrains
    bool is_clause; // false if it only leads to other schemas
} Keyword;

static const Keyword keywords[] = {
    {"type", ANY_VALUE, 0, true},
    {"const", ANY_VALUE, 0, true},
    {"enum", LIST, 0, true},
    {"$ref", TEXT, 0, false},
    {"allOf", LIST, 0, false},
    {"anyOf", LIST, 0, false},
    {"oneOf", LIST, 0, false},
    {"not", SCHEMA, 0, false},
    {"properties", TABLE, TYPE_OBJECT, true},
    {"required", TEXTS, TYPE_OBJECT, true},
    {"additionalProperties", SCHEMA, TYPE_OBJECT, true},
    {"patternProperties", TABLE, TYPE_OBJECT, true},
    {"propertyNames", SCHEMA, TYPE_OBJECT, true},
    {"minProperties", COUNT, TYPE_OBJECT, true},
    {"maxProperties", COUNT, TYPE_OBJECT, true},
    {"discriminator", ANY_VALUE, TYPE_OBJECT, true},
    {"items", ITEMS, TYPE_ARRAY, true},
    {"prefixItems", LIST, TYPE_ARRAY, true},
    {"additionalItems", SCHEMA, TYPE_ARRAY, true},
    {"minItems", COUNT, TYPE_ARRAY, true},
    {"maxItems", COUNT, TYPE_ARRAY, true},
    {"uniqueItems", FLAG, TYPE_ARRAY, true},
    {"minLength", COUNT, TYPE_STRING, true},
    {"maxLength", COUNT, TYPE_STRING, true},
    {"pattern", TEXT, TYPE_STRING, true},
    {"format", TEXT, TYPE_STRING, true},
    {"contentEncoding", ANY_VALUE, TYPE_STRING, true},
    {"minimum", NUMBER, TYPE_NUMBER, true},
    {"maximum", NUMBER, TYPE_NUMBER, true},
    {"exclusiveMinimum", BOUND, TYPE_NUMBER, true},
    {"exclusiveMaximum", BOUND, TYPE_NUMBER, true},
    {"multipleOf", NUMBER, TYPE_NUMBER, true},
    {.name = "if"},
    {.name = "contains"},
    {.name = "dependencies"},
    {.name = "dependentRequired"},
    {.name = "dependentSchemas"},
    {.name = "unevaluatedItems"},
    {.name = "unevaluatedProperties"},
    {.name = "$dynamicRef"},
    {.name = "$recursiveRef"},
};

static bool has_form(const Json *value, Form form) {
    bool is_schema = json_is(value, JSON_OBJECT) || json_is(value, JSON_BOOL);
    bool is_number = json_is_number(value) && !isnan(value->number);
    switch (form) {
    case FLAG:
        return json_is(value, JSON_BOOL);
    case COUNT:
        return is_number && value->number >= 0 && value->number == floor(value->number);
    case NUMBER:
        return is_number;
    case BOUND: // draft 4 has a flag here
        return is_number || json_is(value, JSON_BOOL);
    case TEXT:
        return json_is(value, JSON_STRING);
    case TEXTS:
        JSON_FOR_EACH (item, value) {
            if (!json_is(item, JSON_STRING)) return false;
        }
        return json_is(value, JSON_ARRAY);
    case LIST:
        return json_is(value, JSON_ARRAY);
    case TABLE:
        return json_is(value, JSON_OBJECT);
    case SCHEMA:
        return is_schema;
    case ITEMS: // draft 7 has a list here
        return is_schema || json_is(value, JSON_ARRAY);
    default:
        return form == ANY_VALUE;
    }
}

void schemas_add(SchemaCompiler *schema, Schemas *schemas, const Json *item) {
    if (!item) return;
    for (size_t i = 0; i < schemas->count; i++) {
        if (schemas->items[i] == item) return;
    }
    if (schemas->count == MOST_SCHEMAS) {
        compiler_fail(schema->compiler,
                      "allOf, anyOf and $ref put one value under more than the limit of %d schemas",
                      MOST_SCHEMAS);
    } else {
        schemas->items[schemas->count++] = item;
    }
}

const Json *schema_member(SchemaCompiler *schema, const Json *object, Str key) {
    if (!json_is(object, JSON_OBJECT) || !compiler_spend(schema->compiler, object->count / 2)) return NULL;
    return json_member(object, key);
}

void clauses_spend(SchemaCompiler *schema, const Schemas *clauses) {
    for (size_t i = 0; i < clauses->count; i++)
        compiler_spend(schema->compiler, 4 * clauses->items[i]->count);
}

bool clauses_have(const Schemas *clauses, const char *keyword) {
    for (size_t i = 0; i < clauses->count; i++) {
        if (json_get(clauses->items[i], keyword)) return true;
    }
    return false;
}

SymbolRange clauses_counts(SchemaCompiler *schema, const Schemas *clauses, const char *min, const char *max) {
    double least = 0, most = UNBOUNDED;
    for (size_t i = 0; i < clauses->count; i++) {
        const Json *lower = json_get(clauses->items[i], min), *upper = json_get(clauses->items[i], max);
        if (lower) least = MAX(least, lower->number);
        if (upper) most = MIN(most, upper->number);
    }
    if (least > LARGEST_COUNT)
        compiler_fail(schema->compiler, "%s is %g, and the limit is %d", min, least, LARGEST_COUNT);
    return (SymbolRange){(int32_t)MIN(least, LARGEST_COUNT), (int32_t)most};
}

static int named_type(SchemaCompiler *schema, const Json *name) {
    static const struct {
        const char *name;
        int types;
    } names[] = {{"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER},
                 {"number", TYPE_NUMBER}, {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    Str text = json_string(name);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (str_is(text, names[i].name)) return names[i].types;
    }
    compiler_fail(schema->compiler,
                  "type must be null, boolean, integer, number, string, array or object, not \"%.*s\"",
                  (int)MIN(text.size, QUOTED_SIZE), text.data);
    return 0;
}

static int allowed_types(SchemaCompiler *schema, const Json *clause) {
    const Json *type = json_get(clause, "type");
    if (!type) return TYPE_ANY;
    int types = json_is_true(json_get(clause, "nullable")) ? TYPE_NULL : 0;
    if (!json_is(type, JSON_ARRAY)) return types | named_type(schema, type);
    JSON_FOR_EACH (name, type) types |= named_type(schema, name);
    return types;
}

static const Json *resolve(SchemaCompiler *schema, Str reference) {
    size_t work = 0;
    const Json *target = json_follow(schema->root, reference, &work);
    compiler_spend(schema->compiler, work);
    if (!target) {
        compiler_fail(schema->compiler,
                      "$ref \"%.*s\" names nothing in the schema: use the form \"#/$defs/Name\"",
                      (int)MIN(reference.size, QUOTED_SIZE), reference.data);
    }
    return target;
}

static void check_keyword(SchemaCompiler *schema, Demands *demands, const Json *clause, const Json *member) {
    if (member->type == JSON_NULL && !str_is(member->key, "const")) return;
    for (const Keyword *keyword = keywords; keyword < keywords + COUNT_OF(keywords); keyword++) {
        if (!str_resembles(member->key, keyword->name)) continue;
        if (!str_is(member->key, keyword->name)) {
            compiler_fail(schema->compiler, "%.*s is no keyword: write %s",
                          (int)MIN(member->key.size, QUOTED_SIZE), member->key.data, keyword->name);
        } else if (keyword->form == REFUSED) {
            compiler_fail(schema->compiler, "the keyword %s is not supported: remove it", keyword->name);
        } else if (!has_form(member, keyword->form)) {
            compiler_fail(schema->compiler, "%s must be %s", keyword->name, form_names[keyword->form]);
        }
        compiler_spend(schema->compiler, 4 * json_count(member));
        if (keyword->is_clause) schemas_add(schema, &demands->clauses, clause);
        demands->described |= keyword->types;
        return;
    }
}

static bool is_keyword(Str key) {
    for (size_t i = 0; i < COUNT_OF(keywords); i++) {
        if (str_is_loosely(key, keywords[i].name)) return true;
    }
    return false;
}

static bool is_annotation(Str key) {
    static const char *const annotations[] = {"title",     "description", "default",
                                              "examples",  "deprecated",  "readOnly",
                                              "writeOnly", "definitions", "nullable"};
    for (size_t i = 0; i < COUNT_OF(annotations); i++) {
        if (str_is(key, annotations[i])) return true;
    }
    return str_starts_with(key, STR("$")) || str_starts_with(key, STR("x-"));
}

// Such a root is a wrapper around the schema, a table of properties or an example.
void check_root(SchemaCompiler *schema) {
    const Json *stranger = NULL;
    bool has_keyword = false;
    JSON_FOR_EACH (member, schema->root) {
        has_keyword |= is_keyword(member->key);
        if (!stranger && !is_annotation(member->key)) stranger = member;
    }
    if (json_is(json_get(schema->root, "schema"), JSON_OBJECT) && !json_get(schema->root, "properties")) {
        compiler_fail(schema->compiler, "schema is no keyword: give the schema itself, without a wrapper");
    } else if (stranger && !has_keyword) {
        compiler_fail(
            schema->compiler,
            "%.*s is no keyword, and the schema has none: give a JSON Schema, with type and properties",
            (int)MIN(stranger->key.size, QUOTED_SIZE), stranger->key.data);
    }
}

// Only the negations of true and false, which Zod writes for its `never`.
static void add_negation(SchemaCompiler *schema, Demands *demands, const Json *negated) {
    if (json_count(negated))
        compiler_fail(schema->compiler, "the keyword not is supported only as \"not\": {}");
    if (json_is(negated, JSON_OBJECT) || json_is_true(negated)) demands->types = 0;
}

static void gather(SchemaCompiler *schema, Demands *demands, const Json *added, int chain) {
    Compiler *compiler = schema->compiler;
    if (json_is(added, JSON_BOOL)) {
        if (!added->boolean) demands->types = 0;
        return;
    }
    if (!json_is(added, JSON_OBJECT)) compiler_fail(compiler, "a schema must be an object, true or false");
    if (chain > LONGEST_CHAIN) {
        compiler_fail(compiler, "$ref and allOf form a circle, or a chain longer than the limit of %d",
                      LONGEST_CHAIN);
    }
    if (!compiler_spend(compiler, 30 * (1 + json_count(added)))) return;
    JSON_FOR_EACH (member, added) check_keyword(schema, demands, added, member);
    if (compiler->failed) return;
    demands->types &= allowed_types(schema, added);
    add_negation(schema, demands, json_get(added, "not"));
    schemas_add(schema, &demands->choices, json_get(added, "anyOf"));
    schemas_add(schema, &demands->choices, json_get(added, "oneOf"));
    const Json *reference = json_get(added, "$ref");
    if (reference) gather(schema, demands, resolve(schema, reference->string), chain + 1);
    JSON_FOR_EACH (part, json_get(added, "allOf")) gather(schema, demands, part, chain + 1);
}

void demands_add(SchemaCompiler *schema, Demands *demands, const Json *added) {
    gather(schema, demands, added, 0);
}

Demands demands_of(SchemaCompiler *schema, const Schemas *schemas) {
    Demands demands = {.types = TYPE_ANY};
    for (size_t i = 0; i < schemas->count; i++) demands_add(schema, &demands, schemas->items[i]);
    return demands;
}
