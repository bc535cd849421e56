// Making JSON values. Each borrows what it is given.
#pragma once

#include "base/json.h"

static inline Json json_of_bool(bool value) {
    return (Json){JSON_BOOL, .boolean = value};
}

static inline Json json_of_integer(int64_t value) {
    return (Json){JSON_INTEGER, .integer = value, .number = (double)value};
}

static inline Json json_of_string(Str text) {
    return (Json){JSON_STRING, .string = text};
}

// Null for NULL.
static inline Json json_of_text(const char *text) {
    return text ? json_of_string(str_from(text)) : (Json){.type = JSON_NULL};
}

static inline Json json_of_items(JsonType type, const Json *items, size_t count) {
    return (Json){type, .items = items, .count = count};
}

static inline Json json_named(const char *key, Json value) {
    value.key = str_from(key);
    return value;
}

// An array or an object in the arena, of the further arguments.
#define JSON_OF(arena, type, ...)                                                                            \
    json_keep_items(arena, type, (Json[]){__VA_ARGS__}, sizeof((Json[]){__VA_ARGS__}) / sizeof(Json))

static inline Json json_keep_items(Arena *arena, JsonType type, const Json *items, size_t count) {
    return json_of_items(type, ARENA_COPY(arena, items, count), count);
}
