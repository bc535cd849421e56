// Looking into JSON trees, and writing them.
#include "base/json.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "base/json_values.h"
#include "base/map.h"
#include "base/utf8.h"

const Json *json_member(const Json *object, Str key) {
    if (!json_is(object, JSON_OBJECT)) return NULL;
    JSON_FOR_EACH (member, object) {
        if (str_equal(member->key, key)) return member;
    }
    return NULL;
}

const Json *json_get(const Json *object, const char *key) {
    const Json *member = json_member(object, str_from(key));
    return json_is(member, JSON_NULL) ? NULL : member;
}

// Undoes the escapes of a URI and then those of a JSON pointer.
static void decode_step(Str text, Buffer *step) {
    buffer_truncate(step, 0);
    for (size_t i = 0; i < text.size; i++) {
        const char *at = text.data + i;
        if (at[0] == '%' && i + 2 < text.size && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            buffer_append_char(step, (char)strtol((char[]){at[1], at[2], 0}, NULL, 16));
            i += 2;
        } else if (at[0] == '~' && i + 1 < text.size) {
            buffer_append_char(step, text.data[++i] == '1' ? '/' : '~');
        } else {
            buffer_append_char(step, at[0]);
        }
    }
}

static const Json *child(const Json *parent, Str step) {
    if (!json_is(parent, JSON_ARRAY)) return json_member(parent, step);
    char *end;
    unsigned long index = strtoul(step.data, &end, 10);
    return step.size && !*end && index < parent->count ? &parent->items[index] : NULL;
}

const Json *json_follow(const Json *root, Str reference, size_t *work) {
    *work += reference.size;
    const Json *target = str_is(reference, "#") || str_starts_with(reference, STR("#/")) ? root : NULL;
    Buffer step = {0};
    for (size_t at = 2; target && at <= reference.size;) {
        Str rest = str_after(reference, at);
        ptrdiff_t slash = str_find(rest, STR("/"));
        if (slash >= 0) rest.size = slash;
        decode_step(rest, &step);
        *work += json_count(target) / 2;
        target = child(target, buffer_str(&step));
        at += rest.size + 1;
    }
    buffer_free(&step);
    return target;
}

const Json *json_merge(Arena *arena, const Json *base, const Json *changes) {
    Json *members = ARENA_NEW(arena, Json, json_count(base) + json_count(changes));
    Map places = {0};
    const Json *sources[] = {base, changes};
    for (int i = 0; i < 2; i++) {
        JSON_FOR_EACH (member, sources[i]) {
            int32_t *place = map_entry(&places, member->key);
            if (*place == MAP_ABSENT) *place = (int32_t)places.count - 1;
            members[*place] = *member;
        }
    }
    Json *merged = ARENA_NEW(arena, Json, 1);
    *merged = json_of_items(JSON_OBJECT, members, places.count);
    map_free(&places);
    return merged;
}

Json json_copy(Arena *arena, const Json *value) {
    if (!value) return (Json){.type = JSON_NULL};
    Json copy = *value;
    if (value->key.data) copy.key = str_copy(arena, value->key);
    if (value->type == JSON_STRING) copy.string = str_copy(arena, value->string);
    if (json_digits(value)) copy.digits = str_copy(arena, str_from(value->digits)).data;
    if (value->type != JSON_ARRAY && value->type != JSON_OBJECT) return copy;
    Json *items = ARENA_NEW(arena, Json, value->count);
    for (size_t i = 0; i < value->count; i++) items[i] = json_copy(arena, &value->items[i]);
    copy.items = items;
    return copy;
}

const Json *json_with(Arena *arena, const Json *base, const char *key, Json value) {
    Json member = json_named(key, value), changes = json_of_items(JSON_OBJECT, &member, 1);
    return json_merge(arena, base, &changes);
}

static bool needs_escape(unsigned char c) {
    return c < ' ' || c == '"' || c == '\\';
}

// Escapes the characters that begin the text and need it, and returns how many they are.
static size_t write_escapes(Buffer *out, Str text) {
    static const char short_escapes[] = {
        ['\b'] = 'b', ['\t'] = 't', ['\n'] = 'n', ['\f'] = 'f', ['\r'] = 'r', ['"'] = '"', ['\\'] = '\\'};
    size_t count = 0, size = 0;
    for (; count < text.size && needs_escape(text.data[count]); count++)
        size += short_escapes[(unsigned char)text.data[count]] ? 2 : 6;
    char *room = buffer_extend(out, size);
    for (size_t i = 0; i < count; i++) {
        unsigned char c = (unsigned char)text.data[i];
        if (short_escapes[c]) {
            room = mempcpy(room, (char[]){'\\', short_escapes[c]}, 2);
        } else {
            room = mempcpy(room, "\\u00", 4);
            *room++ = (char)('0' + c / 16);
            *room++ = "0123456789abcdef"[c % 16];
        }
    }
    return count;
}

void json_write_escaped(Buffer *out, Str text) {
    while (text.size) {
        size_t plain = 0;
        while (plain < text.size && !needs_escape(text.data[plain])) plain++;
        utf8_append_repaired(out, str_slice(text, 0, plain));
        text = str_after(text, plain);
        if (text.size) text = str_after(text, write_escapes(out, text));
    }
}

void json_write_string(Buffer *out, Str text) {
    buffer_append_char(out, '"');
    json_write_escaped(out, text);
    buffer_append_char(out, '"');
}

size_t json_string_size_bound(Str text) {
    size_t size = text.size + 2;
    for (size_t i = 0; i < text.size; i++) size += needs_escape(text.data[i]) ? 5 : 0;
    return size;
}

void json_write_double(Buffer *out, double value) {
    if (!isfinite(value)) {
        buffer_append(out, STR("null"));
        return;
    }
    // If 15 digits read back, dropping their trailing zeros gives the shortest form; subnormals hold fewer.
    char text[32];
    int decimals = isnormal(value) ? 14 : 0;
    for (;; decimals++) {
        snprintf(text, sizeof text, "%.*e", decimals, value);
        if (decimals == 16 || strtod(text, NULL) == value) break;
    }
    const char *exponent_mark = text + strcspn(text, "e");
    for (const char *digit = exponent_mark - 1; decimals > 0 && *digit == '0'; digit--) decimals--;
    int exponent = (int)strtol(exponent_mark + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16) {
        buffer_printf(out, "%.*e", decimals, value);
    } else {
        buffer_printf(out, "%.*f", decimals > exponent ? decimals - exponent : 1, value);
    }
}

static void write_items(Buffer *out, const Json *parent) {
    bool is_object = parent->type == JSON_OBJECT;
    buffer_append_char(out, is_object ? '{' : '[');
    JSON_FOR_EACH (item, parent) {
        if (item != parent->items) buffer_append_char(out, ',');
        if (is_object) {
            json_write_string(out, item->key);
            buffer_append_char(out, ':');
        }
        json_write(out, item);
    }
    buffer_append_char(out, is_object ? '}' : ']');
}

void json_write(Buffer *out, const Json *value) {
    switch (value ? value->type : JSON_NULL) {
    case JSON_NULL:
        buffer_append(out, STR("null"));
        break;
    case JSON_BOOL:
        buffer_append(out, value->boolean ? STR("true") : STR("false"));
        break;
    case JSON_INTEGER:
        buffer_printf(out, "%" PRId64, value->integer);
        break;
    case JSON_FLOAT:
        value->digits ? buffer_append(out, str_from(value->digits)) : json_write_double(out, value->number);
        break;
    case JSON_STRING:
        json_write_string(out, value->string);
        break;
    case JSON_ARRAY:
    case JSON_OBJECT:
        write_items(out, value);
        break;
    }
}

Str json_text(Arena *arena, const Json *value) {
    Buffer text = {0};
    json_write(&text, value);
    return buffer_keep(&text, arena);
}
