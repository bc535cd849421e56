// JSON as Python's json module reads it: strings may hold NUL, integers keep 64 bits and differ from
// floats, NaN and Infinity parse, and the last of two equal keys wins. Strings are always valid UTF-8;
// a lone surrogate becomes U+FFFD. Nothing else in the program includes cJSON.
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "base/str.h"

// No tree is deeper, so walkers may recurse.
enum { JSON_MAX_DEPTH = 128 };

typedef enum {
    JSON_NULL,
    JSON_BOOL,
    JSON_INTEGER,
    JSON_FLOAT,
    JSON_STRING,
    JSON_ARRAY,
    JSON_OBJECT
} JsonType;

// A plain value: callers may build their own, and share subtrees.
typedef struct Json {
    JsonType type;
    Str key; // of an object's member
    union {
        bool boolean;
        struct {
            union {
                int64_t integer;    // JSON_INTEGER only; one too large for it is a JSON_FLOAT,
                const char *digits; // which keeps its text here; NULL for any other JSON_FLOAT
            };
            double number; // both kinds of number
        };
        Str string; // parsed ones end in a NUL that the size leaves out
        struct {
            const struct Json *items; // an array's elements, or an object's members in order
            size_t count;
        };
    };
} Json;

// The tree lives in the arena. A byte-order mark is skipped. NULL on error, which gives line and column.
const Json *json_parse(Arena *arena, Str text, Error *error);
const Json *json_parse_file(Arena *arena, const char *path, Error *error);

// Everything below accepts NULL as "absent", so that lookups chain.

// The member, or NULL if it is missing or null. Linear in the object's size.
const Json *json_get(const Json *object, const char *key);
// The same, but it finds a member that is null.
const Json *json_member(const Json *object, Str key);
// What a reference like "#/$defs/Name" leads to, or NULL. Adds its cost to `work`, in bytes and members.
const Json *json_follow(const Json *root, Str reference, size_t *work);

static inline bool json_is(const Json *value, JsonType type) {
    return value && value->type == type;
}

static inline bool json_is_number(const Json *value) {
    return json_is(value, JSON_INTEGER) || json_is(value, JSON_FLOAT);
}

static inline bool json_is_true(const Json *value) {
    return json_is(value, JSON_BOOL) && value->boolean;
}

// Empty for anything but a string.
static inline Str json_string(const Json *value) {
    return json_is(value, JSON_STRING) ? value->string : STR("");
}

// The text of an integer beyond 64 bits, or NULL.
static inline const char *json_digits(const Json *value) {
    return json_is(value, JSON_FLOAT) ? value->digits : NULL;
}

// 0 for anything but an array or an object.
static inline size_t json_count(const Json *value) {
    return value && (value->type == JSON_ARRAY || value->type == JSON_OBJECT) ? value->count : 0;
}

#define JSON_FOR_EACH(item, parent)                                                                          \
    for (const Json *item##_parent = (parent),                                                               \
                    *(item) = json_count(item##_parent) ? item##_parent->items : NULL;                       \
         (item) && (item) < item##_parent->items + item##_parent->count; (item)++)

// The object `base` with the members of `changes` in place of, or after, its own.
const Json *json_merge(Arena *arena, const Json *base, const Json *changes);
const Json *json_with(Arena *arena, const Json *base, const char *key, Json value);

// One that shares nothing with the value.
Json json_copy(Arena *arena, const Json *value);

// In quotes, escaped as json.dumps(ensure_ascii=False) does; bad UTF-8 becomes U+FFFD.
void json_write_string(Buffer *out, Str text);
// The same without the quotes.
void json_write_escaped(Buffer *out, Str text);
// The most that json_write_string writes for valid UTF-8.
size_t json_string_size_bound(Str text);
// The shortest digits that read back equal, spelled as Python's repr spells them. JSON has no NaN or
// infinity: they become null.
void json_write_double(Buffer *out, double value);
// With no spaces.
void json_write(Buffer *out, const Json *value);
Str json_text(Arena *arena, const Json *value);
