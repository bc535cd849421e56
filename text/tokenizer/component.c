#include "text/tokenizer/component.h"

#include "base/utf8.h"

typedef struct {
    const Json *items[MOST_COMPONENTS];
    size_t count;
} Components;

static bool flatten(const Json *component, const char *list_key, Components *flat, Error *error) {
    if (!str_is(json_string(json_get(component, "type")), "Sequence")) {
        if (flat->count == MOST_COMPONENTS) {
            return error_set(error, "a Sequence may have at most %d members", MOST_COMPONENTS);
        }
        flat->items[flat->count++] = component;
        return true;
    }
    const Json *members = json_get(component, list_key);
    if (!json_is(members, JSON_ARRAY)) return error_set(error, "a Sequence needs the list \"%s\"", list_key);
    JSON_FOR_EACH (member, members) {
        if (!flatten(member, list_key, flat, error)) return false;
    }
    return true;
}

bool components_read(const Json *component, const char *list_key, ComponentReader *read, void *stage,
                     Arena *arena, Error *error) {
    Components flat = {0};
    if (component && !flatten(component, list_key, &flat, error)) return false;
    for (size_t i = 0; i < flat.count; i++) {
        if (!read(stage, json_string(json_get(flat.items[i], "type")), flat.items[i], arena, error))
            return false;
    }
    return true;
}

bool component_refuse(Str type, const char *supported, Error *error) {
    return error_set(error, "\"%.*s\" is not supported; these are: %s", STR_ARGS(type), supported);
}

bool replacement_read(Replacement *replacement, const Json *component, Arena *arena, Error *error) {
    replacement->from = str_copy(arena, json_string(json_get(json_get(component, "pattern"), "String")));
    replacement->to = str_copy(arena, json_string(json_get(component, "content")));
    if (!replacement->from.size) return error_set(error, "Replace is supported only with a String pattern");
    return replacement->to.size <= LONGEST_INSERTION ||
           error_set(error, "the content of Replace may have at most %d bytes", LONGEST_INSERTION);
}

void replacement_apply(Replacement replacement, Str text, Buffer *out) {
    for (ptrdiff_t at; (at = str_find(text, replacement.from)) >= 0;) {
        buffer_append(out, str_slice(text, 0, (size_t)at));
        buffer_append(out, replacement.to);
        text = str_after(text, (size_t)at + replacement.from.size);
    }
    buffer_append(out, text);
}

bool metaspace_read(Metaspace *metaspace, const Json *component, Arena *arena, Error *error) {
    metaspace->mark = str_copy(arena, json_string(json_get(component, "replacement")));
    if (utf8_length(metaspace->mark) != 1) {
        return error_set(error, "the replacement of Metaspace must be one character");
    }
    Str scheme = json_string(json_get(component, "prepend_scheme"));
    if (str_is(scheme, "never") || !component_flag(component, "add_prefix_space", true)) {
        metaspace->prepend = PREPEND_NEVER;
    } else if (str_is(scheme, "first")) {
        metaspace->prepend = PREPEND_FIRST;
    } else if (str_is(scheme, "always") || !scheme.size) {
        metaspace->prepend = PREPEND_ALWAYS;
    } else {
        return component_refuse(scheme, "the prepend schemes always, first and never", error);
    }
    return true;
}
