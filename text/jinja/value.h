// Python's values, and what its operators do to them. All but an Object and a Loop are immutable, so
// copies and slices share their contents.
#pragma once

#include "text/jinja/render.h"

// The order matters to the value_is_ functions.
typedef enum {
    VALUE_ABSENT, // an argument that was not given; templates never see it
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INTEGER,
    VALUE_FLOAT,
    VALUE_UNDEFINED,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_KEYS,
    VALUE_VALUES,
    VALUE_ITEMS,
    VALUE_DICT,
    VALUE_GENERATOR,
    VALUE_NAMESPACE,
    VALUE_CYCLER,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION
} ValueKind;

typedef struct Value {
    ValueKind kind;
    bool markup;  // a string marked safe, which escapes the plain strings that are added to it
    bool unsafe;  // undefined because the sandbox forbids it
    bool group;   // a tuple from groupby, whose two items have names
    bool lasting; // part of the template or of its input, and so never freed
    union {
        int64_t integer; // a bool's too
        struct {
            double number;
            const char *digits; // as json_digits
        };
        Str text; // a string, or the name that is undefined
        struct {
            struct Value *items; // a dict has 2 * count: key, value, key, value
            size_t count;
        };
        struct Object *object; // of a generator, a namespace or a cycler
        struct Loop *loop;
        struct {
            const struct Node *macro;
            struct Scope *scope; // where it was defined
        };
        struct {
            const struct Builtin *builtin;
            const struct Value *self; // or NULL
        };
    };
    struct Room *room; // spare space around a string's or a list's contents, or NULL
} Value;

typedef struct Object {
    Value contents;  // a dict in a namespace, else a list
    size_t position; // of the next item
    size_t age;
} Object;

static inline Value value_none(void) {
    return (Value){.kind = VALUE_NONE};
}

static inline Value value_undefined(Str name) {
    return (Value){.kind = VALUE_UNDEFINED, .text = name};
}

static inline Value value_bool(bool truth) {
    return (Value){.kind = VALUE_BOOL, .integer = truth};
}

static inline Value value_integer(int64_t integer) {
    return (Value){.kind = VALUE_INTEGER, .integer = integer};
}

static inline Value value_float(double number) {
    return (Value){.kind = VALUE_FLOAT, .number = number};
}

static inline Value value_string(Str text) {
    return (Value){.kind = VALUE_STRING, .text = text};
}

// `part` lies within the string.
static inline Value value_substring(Value string, Str part) {
    string.text = part;
    return string;
}

static inline Value value_marked(Value string, bool markup) {
    string.markup = markup;
    return string;
}

static inline Value value_or(Value value, Value fallback) {
    return value.kind == VALUE_ABSENT ? fallback : value;
}

// Neither absent nor none.
static inline bool value_is_given(Value value) {
    return value.kind > VALUE_NONE;
}

static inline bool value_is_whole(Value value) {
    return value.kind == VALUE_BOOL || value.kind == VALUE_INTEGER;
}

static inline bool value_is_number(Value value) {
    return value.kind >= VALUE_BOOL && value.kind <= VALUE_FLOAT;
}

// Whether `items` can be indexed.
static inline bool value_is_array(Value value) {
    return value.kind >= VALUE_LIST && value.kind <= VALUE_RANGE;
}

static inline bool value_has_count(Value value) {
    return value.kind >= VALUE_LIST && value.kind <= VALUE_DICT;
}

static inline bool value_is_iterable(Value value) {
    return value.kind >= VALUE_UNDEFINED && value.kind <= VALUE_GENERATOR;
}

// value.c

const char *value_type_name(Value value);
// Fails, saying that `wanted` was expected in the value's place.
void value_refuse(Render *render, Value value, const char *wanted) __attribute__((noreturn));
void value_require_defined(Render *render, Value value);
// These fail on other kinds.
int64_t value_as_integer(Render *render, Value value);
double value_as_number(Render *render, Value value);
Str value_as_text(Render *render, Value value);
// Drops the fraction.
int64_t value_truncate(Render *render, double number);

Value value_from_json(Render *render, const Json *json);
// Empty, with space for `capacity` items, or a dict's pairs.
Value value_new(Render *render, ValueKind kind, size_t capacity);
Value value_pair(Render *render, Value first, Value second);
Value value_object(Render *render, ValueKind kind, Value contents);
// Moves what was written since the output had the size `start` into a string.
Value value_take_output(Render *render, size_t start);
// The same, but markup if `model` is.
Value value_take_like(Render *render, size_t start, Value model);
// Of two strings, lists or tuples. Growing one at either end takes amortised constant time an item.
Value value_concatenate(Render *render, Value left, Value right);
void value_append(Render *render, Value *list, Value item);
// Takes the first item off a list or a tuple. Absent if there is none.
Value value_take_first(Value *list);

// The place of the key's value, or NULL.
Value *dict_find(Render *render, Value dict, Value key);
// The key's value, or an absent one.
Value dict_get(Render *render, Value dict, Value key);
// The dict must have space for another pair.
void dict_put(Render *render, Value *dict, Value key, Value value);
// A new dict with the pairs of both; `changes` wins.
Value dict_merge(Render *render, Value dict, Value changes);
Value dict_with(Render *render, Value dict, Str name, Value value);
// VALUE_KEYS, VALUE_VALUES or VALUE_ITEMS.
Value dict_view(Render *render, Value dict, ValueKind kind);

bool value_is_true(Value value);
size_t value_length(Render *render, Value value);
// What iterating gives. This uses a generator up.
Value value_list(Render *render, Value value);

// operators.c

typedef enum {
    OPERATOR_OR,
    OPERATOR_AND,
    OPERATOR_EQUAL,
    OPERATOR_NOT_EQUAL,
    OPERATOR_LESS,
    OPERATOR_LESS_EQUAL,
    OPERATOR_GREATER,
    OPERATOR_GREATER_EQUAL,
    OPERATOR_IN,
    OPERATOR_NOT_IN,
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_JOIN,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR_DIVIDE,
    OPERATOR_MODULO,
    OPERATOR_POWER
} Operator;

bool value_equal(Render *render, Value a, Value b);
bool value_less(Render *render, Value a, Value b);
// Any but `and` and `or`.
Value value_operate(Render *render, Operator operation, Value a, Value b);
// Fails on what Python cannot use as a key.
void value_require_hashable(Render *render, Value key);
// As str_find, paid for.
ptrdiff_t value_search(Render *render, Str text, Str needle);
// A new list: the items in the order of their keys, and in their own order where keys are equal.
Value value_sort(Render *render, Value items, Value keys, bool reverse);

// access.c

// value.name prefers a method to a dict's item, and value[key] prefers the item.
Value value_attribute(Render *render, Value value, Str name);
Value value_item(Render *render, Value value, Value key);
// An attribute that is not an item, or else an absent value.
Value value_member(Render *render, Value value, Str name);
Value value_slice(Render *render, Value value, Value start, Value stop, Value step);

// print.c: the print functions write to the output.

typedef struct {
    bool ensure_ascii, sort_keys, multiline;
    Str indent, item_separator, key_separator;
} JsonStyle;

void value_print(Render *render, Value value);
void value_print_repr(Render *render, Value value);
void value_print_json(Render *render, Value value, const JsonStyle *style, int level);
Value value_to_string(Render *render, Value value);
Value value_to_repr(Render *render, Value value);
// For HTML. Markup stays as it is.
Value value_escape(Render *render, Value value);

// format.c

// format % arguments
Value value_format_percent(Render *render, Value format, Value arguments);
// format.format(*positional, **keywords)
Value value_format_braces(Render *render, Value format, Value positional, Value keywords);
