// Builds a tree from libyaml's events.
#include "server/flags/yaml.h"

#include <yaml.h>

#include "base/file.h"
#include "base/json_values.h"
#include "server/flags/words.h"

enum { MAX_DEPTH = 32, LARGEST_FILE_MIB = 1 };

typedef struct {
    yaml_parser_t parser;
    yaml_event_t event; // the latest
    Arena *arena;
    Error *error;
} Reader;

bool yaml_boolean(const char *word, bool *value) {
    *value = has_word("true True TRUE yes Yes YES on On ON", word);
    return *value || has_word("false False FALSE no No NO off Off OFF", word);
}

static bool complain(const Reader *reader, const char *problem) {
    return error_set(reader->error, "line %zu: %s", reader->event.start_mark.line + 1, problem);
}

static bool advance(Reader *reader) {
    yaml_parser_t *parser = &reader->parser;
    yaml_event_delete(&reader->event);
    if (yaml_parser_parse(parser, &reader->event)) return true;
    if (parser->error == YAML_READER_ERROR)
        return error_set(reader->error, "byte %zu: %s; save it as UTF-8", parser->problem_offset,
                         parser->problem);
    return error_set(reader->error, "line %zu: invalid YAML: %s", parser->problem_mark.line + 1,
                     parser->problem ? parser->problem : "out of memory");
}

static bool read_scalar(Reader *reader, bool typed, Json *value) {
    const yaml_event_t *event = &reader->event;
    Str text =
        str_copy(reader->arena, (Str){(const char *)event->data.scalar.value, event->data.scalar.length});
    if (strlen(text.data) != text.size) return complain(reader, "a value cannot hold a NUL");
    *value = (Json){JSON_STRING, .string = text};
    if (!event->data.scalar.plain_implicit) return true; // quoted

    bool truth;
    if (has_word("null Null NULL ~", text.data) || (typed && !text.size)) {
        *value = (Json){.type = JSON_NULL};
    } else if (typed && yaml_boolean(text.data, &truth)) {
        *value = (Json){JSON_BOOL, .boolean = truth};
    } else if (typed) {
        const Json *number = json_parse(reader->arena, text, &(Error){0});
        if (json_is_number(number)) *value = *number;
    }
    return true;
}

static bool read_value(Reader *reader, int depth, bool typed, Json *value);

// From the item's first event to its last.
static bool read_item(Reader *reader, bool keyed, int depth, bool typed, Json *item) {
    Json key = {0};
    if (keyed && !(read_value(reader, depth, false, &key) && advance(reader))) return false;
    if (keyed && key.type != JSON_STRING) return complain(reader, "a key must be text");
    if (!read_value(reader, depth, typed, item)) return false;
    item->key = json_string(&key);
    return true;
}

static bool read_collection(Reader *reader, int depth, bool typed, Json *value) {
    if (depth == MAX_DEPTH) return error_set(reader->error, "it nests more than %d deep", MAX_DEPTH);
    bool keyed = reader->event.type == YAML_MAPPING_START_EVENT;
    yaml_event_type_t end = keyed ? YAML_MAPPING_END_EVENT : YAML_SEQUENCE_END_EVENT;
    ARRAY(Json) items = {0};
    bool ok = advance(reader);
    while (ok && reader->event.type != end) {
        Json item = {0};
        ok = read_item(reader, keyed, depth + 1, typed || (keyed && depth > 0), &item) && advance(reader);
        ARRAY_PUSH(&items, item);
    }
    *value = json_keep_items(reader->arena, keyed ? JSON_OBJECT : JSON_ARRAY, items.items, items.count);
    free(items.items);
    return ok;
}

static bool read_value(Reader *reader, int depth, bool typed, Json *value) {
    if (reader->event.type == YAML_ALIAS_EVENT)
        return complain(reader, "aliases (*name) are not supported; write the value out");
    if (reader->event.type == YAML_SCALAR_EVENT) return read_scalar(reader, typed, value);
    return read_collection(reader, depth, typed, value);
}

// Moves to the next event that is part of a value, or to the file's end.
static bool find_value(Reader *reader) {
    while (advance(reader)) {
        yaml_event_type_t type = reader->event.type;
        if (type != YAML_STREAM_START_EVENT && type != YAML_DOCUMENT_START_EVENT &&
            type != YAML_DOCUMENT_END_EVENT)
            return true;
    }
    return false;
}

static bool read_file(Reader *reader, Json *flags) {
    *flags = (Json){.type = JSON_OBJECT};
    if (!find_value(reader)) return false;
    if (reader->event.type == YAML_STREAM_END_EVENT) return true;
    if (reader->event.type != YAML_MAPPING_START_EVENT)
        return complain(reader, "expected a flag's name and its value, as in `port: 8000`");
    if (!read_collection(reader, 0, false, flags) || !find_value(reader)) return false;
    return reader->event.type == YAML_STREAM_END_EVENT ||
           complain(reader, "a second document begins; keep one");
}

const Json *yaml_read_flags(Arena *arena, const char *path, Error *error) {
    Str text;
    if (!file_read(arena, path, &text, error)) return NULL;
    if (text.size > LARGEST_FILE_MIB << 20) {
        error_set(error, "%s is larger than the limit of %d MiB", path, LARGEST_FILE_MIB);
        return NULL;
    }
    Reader reader = {.arena = arena, .error = error};
    if (!yaml_parser_initialize(&reader.parser)) die("out of memory");
    yaml_parser_set_input_string(&reader.parser, (const unsigned char *)text.data, text.size);
    Json *flags = ARENA_NEW(arena, Json, 1);
    bool ok = read_file(&reader, flags) || error_prefix(error, "%s", path);
    yaml_event_delete(&reader.event);
    yaml_parser_delete(&reader.parser);
    return ok ? flags : NULL;
}
