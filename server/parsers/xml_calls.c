// Qwen3-Coder's calls, <function=NAME><parameter=KEY>VALUE</parameter>...</function>, rewritten as JSON.
// A value has a line break on each side. Strings are streamed; other values wait for their end.
#include "server/parsers/machine.h"
#include "server/parsers/xml_values.h"

static void add_value(Parser *parser, Str text, unsigned types) {
    Buffer json = {0};
    write_typed_value(&json, text, types);
    add_arguments(parser, buffer_str(&json));
    buffer_free(&json);
}

// Bytes of longer characters need no escape, and cannot be written as JSON one at a time.
static void add_to_string(Parser *parser, Str text) {
    if ((unsigned char)text.data[0] >= 0x80) {
        add_arguments(parser, text);
        return;
    }
    Buffer escaped = {0};
    json_write_escaped(&escaped, text);
    add_arguments(parser, buffer_str(&escaped));
    buffer_free(&escaped);
}

// The word is what has not been passed on: of a string, at most a last line break.
void add_to_value(Parser *parser, Str text) {
    buffer_append(&parser->word, text);
    if (parser->value.types != ONLY_STRING) return;
    Str ready = buffer_str(&parser->word);
    ready.size -= str_ends_with(ready, STR("\n"));
    for (size_t i = 0; i < ready.size; i++) add_to_string(parser, str_slice(ready, i, i + 1));
    buffer_consume(&parser->word, ready.size);
}

void end_value(Parser *parser) {
    Str rest = buffer_str(&parser->word);
    rest.size -= str_ends_with(rest, STR("\n"));
    if (parser->value.types == ONLY_STRING) {
        add_arguments(parser, STR("\""));
    } else {
        add_value(parser, rest, parser->value.types);
    }
    buffer_truncate(&parser->word, 0);
    parser->state = read_between_parameters;
}

// Reads a name up to its ">". False if the symbol shows that there is none.
static bool read_tag_name(Parser *parser, Symbol symbol, Buffer *name) {
    if (symbol.marker || symbol_is(symbol, '\n') || (symbol_is(symbol, '>') && !name->size)) return false;
    hold(parser, symbol);
    if (!symbol_is(symbol, '>')) buffer_append(name, symbol.text);
    return true;
}

static void break_off(Parser *parser, Symbol symbol) {
    add_arguments(parser, STR("}"));
    give_up(parser, symbol);
}

static void read_key(Parser *parser, Symbol symbol) {
    if (!read_tag_name(parser, symbol, &parser->word)) {
        break_off(parser, symbol);
    } else if (symbol_is(symbol, '>')) {
        Str key = buffer_str(&parser->word);
        buffer_free(&parser->value.ending);
        parser->value = (XmlValue){.types = parameter_types(parser->schema, key)};
        if (parser->given.count) add_arguments(parser, STR(", "));
        *map_entry(&parser->given, str_copy(&parser->keys, key)) = true;
        add_value(parser, key, ONLY_STRING);
        add_arguments(parser, parser->value.types == ONLY_STRING ? STR(": \"") : STR(": "));
        buffer_truncate(&parser->word, 0);
        buffer_truncate(&parser->held, 0);
        parser->state = read_xml_value;
    }
}

void read_between_parameters(Parser *parser, Symbol symbol) {
    if (symbol.marker == MARKER_FUNCTION_END) {
        add_arguments(parser, STR("}"));
        buffer_truncate(&parser->held, 0);
        parser->state = read_text;
        end_arguments(parser);
    } else if (symbol.marker == MARKER_PARAMETER || symbol_is_space(symbol)) {
        hold(parser, symbol);
        if (symbol.marker) parser->state = read_key;
    } else {
        break_off(parser, symbol);
    }
}

void read_xml_name(Parser *parser, Symbol symbol) {
    if (!read_tag_name(parser, symbol, &parser->name)) {
        give_up(parser, symbol);
    } else if (symbol_is(symbol, '>') && announce_call(parser)) {
        const Json *function = function_named(parser->settings->functions, buffer_str(&parser->name));
        parser->schema = json_get(function, "parameters");
        parser->exact = parser->settings->shaped_answer ||
                        (parser->settings->strict_calls && function_is_strict(function));
        map_free(&parser->given);
        add_arguments(parser, STR("{"));
        parser->state = read_between_parameters;
    }
}

void finish_xml_call(Parser *parser, bool cut_off) {
    settle_xml_value(parser, cut_off);
    if (parser->state == read_xml_value) {
        if (!cut_off || parser->value.types != ONLY_STRING) end_value(parser);
    } else if (parser->state != read_between_parameters && parser->state != read_key) {
        return;
    }
    if (cut_off) return;
    add_arguments(parser, STR("}"));
    end_arguments(parser);
}
