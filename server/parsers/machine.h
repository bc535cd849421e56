// The parser's insides: what the states of all formats share.
#pragma once

#include "server/parsers/parser.h"

#define THINK_OPEN "<think>"
#define THINK_CLOSE "</think>"
#define HERMES_OPEN "<tool_call>"
#define HERMES_CLOSE "</tool_call>"
#define LLAMA_OPEN "<|python_tag|>"
#define DEEPSEEK_CALLS_OPEN "<｜tool▁calls▁begin｜>"
#define DEEPSEEK_CALLS_CLOSE "<｜tool▁calls▁end｜>"
#define DEEPSEEK_OPEN "<｜tool▁call▁begin｜>"
#define DEEPSEEK_CLOSE "<｜tool▁call▁end｜>"
#define DEEPSEEK_SEPARATOR "<｜tool▁sep｜>"

typedef enum {
    MARKER_NONE,
    MARKER_THINK,
    MARKER_THINK_END,
    MARKER_CALLS, // before the first call
    MARKER_CALL,
    MARKER_CALL_END, // of one call, or of all
    MARKER_SEPARATOR,
    MARKER_FENCE,
    MARKER_FUNCTION,
    MARKER_FUNCTION_END,
    MARKER_PARAMETER,
    MARKER_PARAMETER_END,
} Marker;

// A marker, or one byte. A state that has no use for a marker treats it as text.
typedef struct {
    Marker marker;
    Str text;
} Symbol;

typedef void State(Parser *parser, Symbol symbol);

// Where a JSON value ends. It checks nothing else: a call's arguments are passed on as they were written.
typedef struct {
    size_t depth;
    bool in_string, escaped;
} JsonScan;

typedef enum { MEMBER_NAME, MEMBER_ARGUMENTS, MEMBER_UNUSED } Member;

struct Parser {
    const ParserSettings *settings;
    Message *message;
    Buffer unread; // may begin a marker
    State *state;
    Buffer held; // read, but content unless it proves to be markup
    bool has_reasoning, has_content;
    bool after_call; // no content has come since

    // The call being read.
    Buffer name, word; // the word is a key or a value so far
    bool announced;    // it is in the message
    JsonScan scan;
    State *after_arguments;
    // As a JSON object:
    Member member;
    Buffer early_arguments; // that came before the name
    // As XML:
    const Json *schema;
    unsigned value_types;
    bool has_parameter, value_begun;
};

static inline bool symbol_is(Symbol symbol, char byte) {
    return symbol.text.size == 1 && symbol.text.data[0] == byte;
}

static inline bool is_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

static inline bool symbol_is_space(Symbol symbol) {
    return is_space(symbol.text.data[0]);
}

static inline void hold(Parser *parser, Symbol symbol) {
    buffer_append(&parser->held, symbol.text);
}

// Enters the state, and lets it read the symbol.
static inline void pass_on(Parser *parser, State *state, Symbol symbol) {
    parser->state = state;
    state(parser, symbol);
}

// states.c: outside calls.
State read_opening, read_text, read_nothing;
void finish_text(Parser *parser);
// What is held was no call after all: it becomes content, and the symbol is read as text.
void give_up(Parser *parser, Symbol symbol);
// Adds the call of `name` to the message, and drops what is held. False if it is one too many.
bool announce_call(Parser *parser);
void add_arguments(Parser *parser, Str text);

// Each format's first state in a call.
State read_json_call, read_deepseek_name, read_xml_name;
// Announces the call, streams its arguments from their opening brace, and then enters `next`.
void stream_arguments(Parser *parser, Symbol brace, State *next);
void finish_xml_call(Parser *parser, bool cut_off);
