// The text around calls. White space before a call is markup.
#include "server/parsers/machine.h"

static void release_content(Parser *parser) {
    if (!str_trim(buffer_str(&parser->held)).size && parser->after_call) return;
    size_t skipped = 0;
    while (parser->after_call && !parser->has_content && is_space(parser->held.data[skipped])) skipped++;
    buffer_consume(&parser->held, skipped);
    message_append(parser->message, PART_TEXT, buffer_str(&parser->held));
    buffer_truncate(&parser->held, 0);
    parser->has_content = true;
    parser->after_call = false;
}

// The state that reads on if the symbol may begin a call, or NULL.
static State *state_for_call(ToolFormat format, Symbol symbol) {
    if (format == TOOLS_LLAMA3) return symbol_is(symbol, '{') ? read_json_call : NULL;
    if (symbol.marker == MARKER_FUNCTION) return read_xml_name;
    if (symbol.marker != MARKER_CALL) return NULL;
    return format == TOOLS_DEEPSEEK_V3 || format == TOOLS_DEEPSEEK_V31 ? read_deepseek_name : read_json_call;
}

bool may_begin_call(ToolFormat format, Symbol symbol) {
    return symbol.marker == MARKER_CALLS || state_for_call(format, symbol);
}

static void begin_call(Parser *parser, State *state, Symbol symbol) {
    buffer_truncate(&parser->name, 0);
    buffer_truncate(&parser->word, 0);
    buffer_truncate(&parser->early_arguments, 0);
    parser->announced = false;
    parser->unfinished = true;
    parser->scan = (JsonScan){0};
    parser->state = state;
    if (symbol.marker) {
        hold(parser, symbol);
    } else {
        state(parser, symbol); // a brace is part of the call
    }
}

static bool may_surround_calls(const Parser *parser, Symbol symbol) {
    if (symbol_is_space(symbol) || symbol.marker == MARKER_CALLS) return true;
    // The brace is one too many, as small models write them.
    return parser->after_call && (symbol.marker == MARKER_FENCE || symbol_is(symbol, ';') ||
                                  symbol_is(symbol, ',') || symbol_is(symbol, '}'));
}

void read_text(Parser *parser, Symbol symbol) {
    const ParserSettings *settings = parser->settings;
    bool may_call = settings->format != TOOLS_NONE && !(settings->calls_or_text && parser->has_content);
    State *call_state = may_call ? state_for_call(settings->format, symbol) : NULL;
    if (call_state) {
        begin_call(parser, call_state, symbol);
    } else if (parser->after_call && symbol.marker == MARKER_CALL_END) {
        buffer_truncate(&parser->held, 0);
    } else {
        hold(parser, symbol);
        if (!may_call || !may_surround_calls(parser, symbol)) release_content(parser);
    }
}

void read_nothing(Parser *parser, Symbol symbol) {
    (void)parser;
    (void)symbol;
}

void finish_text(Parser *parser) {
    release_content(parser);
}

void give_up(Parser *parser, Symbol symbol) {
    end_arguments(parser);
    release_content(parser);
    pass_on(parser, read_text, symbol);
}
