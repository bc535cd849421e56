#include "base/settings.h"

#include <stdio.h>

#include "base/file.h"

void settings_refuse(Settings *settings, const char *key, const Json *value, const char *expected) {
    enum { LONGEST_QUOTE = 120 };
    if (settings->failed) return;
    settings->failed = true;
    Buffer text = {0};
    if (json_is(value, JSON_FLOAT) && !isfinite(value->number)) {
        buffer_printf(&text, "%g", value->number); // JSON would say null
    } else if (value) {
        json_write(&text, value);
    } else {
        buffer_append(&text, STR("missing"));
    }
    error_set(settings->error, "%s is %.*s%s, but must be %s", key, LONGEST_QUOTE, text.data,
              text.size > LONGEST_QUOTE ? "..." : "", expected);
    buffer_free(&text);
}

static double read_number(Settings *settings, const char *key, double fallback, double low, double high,
                          bool whole) {
    const Json *value = json_get(settings->object, key);
    if (!value && !isnan(fallback)) return fallback;
    if (json_is_number(value) && value->number >= low && value->number <= high &&
        (!whole || value->number == floor(value->number))) {
        return value->number;
    }
    char expected[96];
    snprintf(expected, sizeof expected, "a %snumber from %.10g to %.10g", whole ? "whole " : "", low, high);
    settings_refuse(settings, key, value, expected);
    return low;
}

double setting_number(Settings *settings, const char *key, double fallback, double low, double high) {
    return read_number(settings, key, fallback, low, high, false);
}

int setting_integer(Settings *settings, const char *key, double fallback, int low, int high) {
    return (int)read_number(settings, key, fallback, low, high, true);
}

bool setting_flag(Settings *settings, const char *key, bool fallback) {
    const Json *value = json_get(settings->object, key);
    if (json_is(value, JSON_BOOL)) return value->boolean;
    if (value) settings_refuse(settings, key, value, "true or false");
    return fallback;
}

Str setting_text(Settings *settings, const char *key, const char *fallback) {
    const Json *value = json_get(settings->object, key);
    if (json_is(value, JSON_STRING)) return value->string;
    if (value) settings_refuse(settings, key, value, "a string");
    return str_from(fallback);
}

bool setting_is_present(const Settings *settings, const char *key) {
    return json_member(settings->object, str_from(key));
}

void setting_require_flag(Settings *settings, const char *key, bool wanted) {
    if (setting_flag(settings, key, wanted) != wanted)
        settings_refuse(settings, key, json_get(settings->object, key), wanted ? "true" : "false");
}

void setting_require_text(Settings *settings, const char *key, const char *fallback, const char *wanted) {
    if (!str_is(setting_text(settings, key, fallback), wanted))
        settings_refuse(settings, key, json_get(settings->object, key), wanted);
}

static bool is_neutral(const Json *value, const char *neutral) {
    if (!neutral) return false;
    Arena arena = {0};
    Error unused;
    const Json *wanted = json_parse(&arena, str_from(neutral), &unused);
    bool same = json_is_number(value) && json_is_number(wanted) ? value->number == wanted->number
                                                                : str_is(json_text(&arena, value), neutral);
    arena_free(&arena);
    return same;
}

void settings_require_neutral(Settings *settings, const Unsupported *list, size_t count) {
    for (const Unsupported *each = list; each < list + count; each++) {
        const Json *value = json_get(settings->object, each->key);
        if (!value || is_neutral(value, each->neutral)) continue;
        char expected[96];
        snprintf(expected, sizeof expected, "%s, since nothing else is supported",
                 each->neutral ? each->neutral : "null");
        settings_refuse(settings, each->key, value, expected);
    }
}

const Json *settings_read_file(Arena *arena, const char *path, Error *error) {
    const Json *object = json_parse_file(arena, path, error);
    if (!object || json_is(object, JSON_OBJECT)) return object;
    error_set(error, "%s must hold a JSON object", path);
    return NULL;
}

const Json *settings_read_optional(Arena *arena, const char *folder, const char *name, Error *error) {
    static const Json EMPTY = {.type = JSON_OBJECT};
    const char *path = str_format(arena, "%s/%s", folder, name);
    return file_exists(path) ? settings_read_file(arena, path, error) : &EMPTY;
}
