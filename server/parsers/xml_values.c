#include "server/parsers/xml_values.h"

#include <math.h>
#include <strings.h>

#include "base/numbers.h"
#include "server/parsers/machine.h"

// References may form cycles, so a search visits at most 256 schemas, and fewer if they are long.
enum { WORK_OF_VISIT = 1000, MOST_WORK = 256 * WORK_OF_VISIT };
enum { ANY_TYPE = (2 << JSON_OBJECT) - 1 };

typedef struct {
    const Json *root;
    size_t work;
} Search;

static unsigned type_bit(JsonType type) {
    return 1U << (type == JSON_INTEGER ? JSON_FLOAT : type);
}

static unsigned type_named(const Json *name) {
    static const char *const names[] = {
        [JSON_NULL] = "null",    [JSON_BOOL] = "boolean",  [JSON_INTEGER] = "integer",
        [JSON_FLOAT] = "number", [JSON_STRING] = "string", [JSON_ARRAY] = "array",
        [JSON_OBJECT] = "object"};
    for (size_t type = 0; type < COUNT_OF(names); type++)
        if (str_is(json_string(name), names[type])) return type_bit((JsonType)type);
    return 0;
}

// 0 if the schema's own keywords say nothing of types.
static unsigned stated_types(const Json *schema) {
    const Json *type = json_get(schema, "type"), *constant = json_member(schema, STR("const"));
    unsigned types = type_named(type) | (constant ? type_bit(constant->type) : 0);
    JSON_FOR_EACH (name, type) types |= type_named(name);
    if (types) return types;
    JSON_FOR_EACH (value, json_get(schema, "enum")) types |= type_bit(value->type);
    return types;
}

// Of the schema's values, or if there is a `name` of that property's. 0 if nothing is said of them.
static unsigned types_of(Search *search, const Json *schema, const Str *name) {
    if (!json_is(schema, JSON_OBJECT) || search->work > MOST_WORK) return 0;
    search->work += WORK_OF_VISIT;
    JSON_FOR_EACH (member, schema) search->work += 1 + json_count(member);
    const Json *property = name ? json_member(json_get(schema, "properties"), *name) : NULL;
    if (name && !property) property = json_get(schema, "additionalProperties");
    if (json_is(property, JSON_OBJECT)) {
        unsigned types = types_of(search, property, NULL);
        return types ? types : ANY_TYPE;
    }
    unsigned types = name ? 0 : stated_types(schema);
    if (types) return json_is_true(json_get(schema, "nullable")) ? types | type_bit(JSON_NULL) : types;
    static const char *const lists[] = {"anyOf", "oneOf", "allOf"};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        JSON_FOR_EACH (part, json_get(schema, lists[i])) types |= types_of(search, part, name);
    }
    const Json *target = json_follow(search->root, json_string(json_get(schema, "$ref")), &search->work);
    return types | types_of(search, target, name);
}

unsigned parameter_types(const Json *schema, Str name) {
    unsigned types = types_of(&(Search){.root = schema}, schema, &name);
    return types ? types : ONLY_STRING;
}

// Writes the string that starts the text, in double quotes. Returns the size that it had.
static size_t respell_string(Buffer *out, Str text) {
    buffer_append_char(out, '"');
    for (size_t i = 1; i < text.size; i++) {
        if (text.data[i] == text.data[0]) {
            buffer_append_char(out, '"');
            return i + 1;
        }
        bool escaped = text.data[i] == '\\' && i + 1 < text.size;
        char byte = text.data[i += escaped];
        if (byte == '"' || (escaped && byte != '\'')) buffer_append_char(out, '\\');
        buffer_append_char(out, byte);
    }
    return text.size;
}

// Likewise for whatever starts the text.
static size_t respell_first(Buffer *out, Str text) {
    if (text.data[0] == '"' || text.data[0] == '\'') return respell_string(out, text);
    static const char *const words[][2] = {{"true", "true"}, {"false", "false"}, {"none", "null"}};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        size_t size = strlen(words[i][0]);
        if (text.size < size || strncasecmp(text.data, words[i][0], size) != 0) continue;
        buffer_append(out, str_from(words[i][1]));
        return size;
    }
    buffer_append_char(out, text.data[0]);
    return 1;
}

// The chat template shows the model earlier values as Python prints them. JSON stays as it is.
static Str in_json_spelling(Arena *arena, Str text) {
    Buffer json = {0};
    while (text.size) text = str_after(text, respell_first(&json, text));
    return buffer_keep(&json, arena);
}

void write_typed_value(Buffer *out, Str text, unsigned types) {
    Arena arena = {0};
    Error ignored;
    Str spelled = in_json_spelling(&arena, str_trim(text));
    const Json *value = json_parse(&arena, spelled, &ignored);
    // Where a string is allowed, "none" is more likely that word than Python's None.
    bool is_word = (types & ONLY_STRING) && str_is(text, "none");
    bool fits = value && (type_bit(value->type) & types & ~ONLY_STRING) && !is_word &&
                (!json_is_number(value) || isfinite(value->number));
    if (fits) {
        buffer_append(out, spelled);
    } else {
        json_write_string(out, text);
    }
    arena_free(&arena);
}
