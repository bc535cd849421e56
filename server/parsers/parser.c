// Cuts the text into symbols for the states.
#include "base/numbers.h"
#include "server/parsers/machine.h"

#define IN(format) (1U << (format))
enum {
    IN_REASONING = 1U << 16,
    IN_TAGGED = IN(TOOLS_HERMES) | IN(TOOLS_QWEN3_CODER),
    IN_DEEPSEEK = IN(TOOLS_DEEPSEEK_V3) | IN(TOOLS_DEEPSEEK_V31),
};

// One that begins with another comes before it.
static const struct Spelling {
    const char *text;
    Marker marker;
    unsigned formats;
} spellings[] = {
    {THINK_OPEN, MARKER_THINK, IN_REASONING},
    {THINK_CLOSE, MARKER_THINK_END, IN_REASONING},
    {HERMES_OPEN, MARKER_CALL, IN_TAGGED},
    {HERMES_CLOSE, MARKER_CALL_END, IN_TAGGED},
    {LLAMA_OPEN, MARKER_CALLS, IN(TOOLS_LLAMA3)},
    {FUNCTION_OPEN, MARKER_FUNCTION, IN(TOOLS_QWEN3_CODER)},
    {FUNCTION_CLOSE, MARKER_FUNCTION_END, IN(TOOLS_QWEN3_CODER)},
    {PARAMETER_OPEN, MARKER_PARAMETER, IN(TOOLS_QWEN3_CODER)},
    {PARAMETER_CLOSE, MARKER_PARAMETER_END, IN(TOOLS_QWEN3_CODER)},
    {DEEPSEEK_CALLS_OPEN, MARKER_CALLS, IN_DEEPSEEK},
    {DEEPSEEK_CALLS_CLOSE, MARKER_CALL_END, IN_DEEPSEEK},
    {DEEPSEEK_OPEN, MARKER_CALL, IN_DEEPSEEK},
    {DEEPSEEK_CLOSE, MARKER_CALL_END, IN_DEEPSEEK},
    {DEEPSEEK_SEPARATOR, MARKER_SEPARATOR, IN_DEEPSEEK},
    {"```json", MARKER_FENCE, IN(TOOLS_DEEPSEEK_V3)},
    {"```", MARKER_FENCE, IN(TOOLS_DEEPSEEK_V3)},
};

static unsigned formats_of(const ParserSettings *settings) {
    return IN(settings->format) | (settings->thinking == THINKING_OVER ? 0 : IN_REASONING);
}

// The symbol that starts the text, or an empty one if that depends on what follows.
static Symbol first_symbol(unsigned formats, Str text, bool more_may_follow) {
    for (const struct Spelling *entry = spellings; entry < spellings + COUNT_OF(spellings); entry++) {
        if (entry->text[0] != text.data[0] || !(entry->formats & formats)) continue;
        Str spelling = str_from(entry->text);
        if (str_starts_with(text, spelling)) return (Symbol){entry->marker, spelling};
        if (more_may_follow && str_starts_with(spelling, text)) return (Symbol){0};
    }
    return (Symbol){MARKER_NONE, str_slice(text, 0, 1)};
}

size_t read_symbols(Parser *parser, State *read, Str text, bool more_may_follow) {
    size_t size = 0;
    while (size < text.size) {
        Symbol symbol = first_symbol(formats_of(parser->settings), str_after(text, size), more_may_follow);
        if (!symbol.text.size) break;
        read(parser, symbol);
        size += symbol.text.size;
    }
    return size;
}

void write_markers(ToolFormat format, Buffer *out) {
    for (const struct Spelling *entry = spellings; entry < spellings + COUNT_OF(spellings); entry++)
        if (entry->formats & (IN(format) | IN_REASONING)) buffer_append(out, str_from(entry->text));
}

void read_answer(Parser *parser, Symbol symbol) {
    parser->state(parser, symbol);
}

Parser *parser_new(const ParserSettings *settings, Message *message) {
    Parser *parser = NEW(Parser, 1);
    *parser = (Parser){.settings = settings, .message = message, .state = read_text};
    reasoning_start(parser);
    return parser;
}

void parser_push(Parser *parser, Str text) {
    buffer_append(&parser->unread, text);
    buffer_consume(&parser->unread, read_symbols(parser, read_answer, buffer_str(&parser->unread), true));
}

void parser_finish(Parser *parser, bool cut_off) {
    // Half a marker would otherwise end up in a call's arguments, or close them.
    if (!(cut_off && parser->after_call))
        read_symbols(parser, read_answer, buffer_str(&parser->unread), false);
    finish_xml_call(parser, cut_off);
    parser->message->ends_in_call = parser->unfinished && (cut_off || parser->announced);
    end_arguments(parser);
    finish_text(parser);
}

bool parser_is_full(const Parser *parser) {
    return parser->state == read_nothing;
}

static bool is_marker_in(unsigned formats, Str text) {
    return text.size > 1 && first_symbol(formats, text, false).text.size == text.size;
}

bool parser_has_marker(const Parser *parser, Str text) {
    return is_marker_in(formats_of(parser->settings), text);
}

bool is_reply_marker(Str text) {
    return is_marker_in(~0U, text);
}

void parser_free(Parser *parser) {
    if (!parser) return;
    reasoning_free(&parser->reasoning);
    buffer_free(&parser->unread);
    buffer_free(&parser->held);
    free(parser->unrepeated.items);
    buffer_free(&parser->name);
    buffer_free(&parser->word);
    buffer_free(&parser->withheld_arguments);
    buffer_free(&parser->early_arguments);
    map_free(&parser->given);
    arena_free(&parser->keys);
    buffer_free(&parser->value.ending);
    free(parser);
}

// Only the prompt's end counts: a tag anywhere before it may be a user's text.
Thinking thinking_after(Str prompt, Str begun) {
    Str end = str_trim(prompt);
    if (str_ends_with(end, STR(THINK_OPEN))) return THINKING_OPEN;
    if (str_ends_with(end, STR(THINK_CLOSE))) return THINKING_OVER;
    begun = str_trim(begun);
    if (!begun.size) return THINKING_POSSIBLE;
    bool is_open = str_starts_with(begun, STR(THINK_OPEN)) && str_find(begun, STR(THINK_CLOSE)) < 0;
    return is_open ? THINKING_OPEN : THINKING_OVER;
}

const Json *function_named(const Json *functions, Str name) {
    JSON_FOR_EACH (function, functions) {
        if (str_equal(json_string(json_get(function, "name")), name)) return function;
    }
    return NULL;
}

bool function_is_strict(const Json *function) {
    return json_is_true(json_get(function, "strict"));
}
