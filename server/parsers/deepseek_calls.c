// DeepSeek's calls. Between a call's markers, V3.1 has NAME, the separator and the arguments; V3 has
// "function", the separator, NAME on a line, and the arguments in a fenced block.
#include "server/parsers/machine.h"

static void read_before_arguments(Parser *parser, Symbol symbol) {
    if (symbol_is_space(symbol) || symbol.marker == MARKER_FENCE) {
        hold(parser, symbol);
    } else if (parser->name.size && symbol_is(symbol, '{')) {
        stream_arguments(parser, symbol, read_text);
    } else if (parser->name.size && symbol.marker == MARKER_CALL_END) {
        parser->state = read_text;
        if (announce_call(parser)) add_arguments(parser, STR("{}"));
        end_arguments(parser);
    } else {
        give_up(parser, symbol);
    }
}

static void take_name(Parser *parser) {
    buffer_append(&parser->name, str_trim(buffer_str(&parser->word)));
    parser->state = read_before_arguments;
}

static void read_name_after_type(Parser *parser, Symbol symbol) {
    if (symbol.marker || symbol_is(symbol, '\n')) {
        take_name(parser);
        read_before_arguments(parser, symbol);
        return;
    }
    hold(parser, symbol);
    buffer_append(&parser->word, symbol.text);
}

void read_deepseek_name(Parser *parser, Symbol symbol) {
    bool has_type = parser->settings->format == TOOLS_DEEPSEEK_V3;
    if (!symbol.marker && !symbol_is(symbol, '\n')) {
        buffer_append(&parser->word, symbol.text);
    } else if (symbol.marker == MARKER_SEPARATOR && !has_type) {
        take_name(parser);
    } else if (symbol.marker == MARKER_SEPARATOR && str_is(buffer_str(&parser->word), "function")) {
        buffer_truncate(&parser->word, 0);
        parser->state = read_name_after_type;
    } else {
        give_up(parser, symbol);
        return;
    }
    hold(parser, symbol);
}
