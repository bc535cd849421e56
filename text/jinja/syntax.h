// A template's tokens and tree, and the state that the lexer and the two parsers share.
#pragma once

#include "base/map.h"
#include "text/jinja/jinja.h"
#include "text/jinja/value.h"

// Beside each kind, the fields that it uses.
typedef enum {
    // Expressions
    NODE_CONSTANT,    // constant
    NODE_NAME,        // name
    NODE_LIST,        // [items]
    NODE_TUPLE,       // (items)
    NODE_DICT,        // {items}: key, value, key, value
    NODE_ATTRIBUTE,   // subject.name
    NODE_ITEM,        // subject[operand]
    NODE_SLICE,       // subject[items]: start, stop, step
    NODE_CALL,        // subject(items)
    NODE_FILTER,      // subject | builtin(items), or a test; builtin is NULL if `name` is unknown
    NODE_NOT,         // not subject
    NODE_SIGN,        // operation subject
    NODE_BINARY,      // subject operation operand
    NODE_COMPARISON,  // subject items, each of which has an operation and an operand
    NODE_CONDITIONAL, // subject if condition else otherwise
    NODE_CAPTURE,     // the text that body prints
    NODE_MACRO,       // name(items) body; a parameter is a name, with its default as the subject

    // Arguments
    NODE_KEYWORD,         // name=subject
    NODE_SPREAD,          // *subject
    NODE_SPREAD_KEYWORDS, // **subject

    // Statements. Macro definitions and the set, filter and call blocks are made of these.
    NODE_PRINT, // subject
    NODE_SET,   // target = subject
    NODE_IF,    // if condition body else otherwise
    NODE_FOR,   // for target in subject if condition body else otherwise
    NODE_WITH,  // body, in a new scope with the NODE_SET items
    NODE_JUMP   // jump
} NodeKind;

// Names that a macro is given only if it uses them. Their numbers are fixed.
enum { NAME_CALLER, NAME_VARARGS, NAME_KWARGS, NAME_LOOP, FIXED_NAMES };

typedef struct Node {
    NodeKind kind;
    int line;
    Operator operation;
    Jump jump;
    int32_t number; // of a variable's name
    unsigned uses;  // of a macro: a bit for each fixed name
    bool recursive; // of a loop
    Str name;
    Value constant;
    const struct Builtin *builtin;
    struct Node *subject, *operand, *target, *condition, *otherwise;
    struct Node *items, *body; // lists, as is a statement's `otherwise`
    struct Node *next;
} Node;

struct Jinja {
    Arena arena;
    Node *body;
    Map names; // to their numbers
    Map literals;
};

typedef enum { TOKEN_END, TOKEN_TEXT, TOKEN_NAME, TOKEN_SYMBOL, TOKEN_LITERAL } TokenKind;

typedef struct {
    TokenKind kind;
    int line;
    Str text; // the edges of tags are the symbols {{ }} {% %}
    Value literal;
} Token;

typedef struct {
    Jinja *jinja;
    ARRAY(Token) tokens;
    Buffer scratch;
    const Token *token; // the next to be parsed
    int depth;
    bool in_loop;
    unsigned uses;       // the fixed names seen since the innermost macro began
    const Node *unknown; // a filter or a test that does not exist, and is not under a condition
    Error *error;
    jmp_buf failed;
} Parser;

// lexer.c: fills `tokens`. The source is valid UTF-8.
void parser_scan(Parser *parser, Str source);
// parse_statements.c: scans the source, and fills `jinja`.
bool parser_read_template(Parser *parser, Str source);

// parser.c

void parser_fail(Parser *parser, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4), noreturn));
// A word is a name or a symbol.
bool token_is(const Token *token, const char *word);
bool parser_sees(const Parser *parser, const char *word);
bool parser_accept(Parser *parser, const char *word);
void parser_expect(Parser *parser, const char *word);
void parser_unexpected(Parser *parser, const char *wanted) __attribute__((noreturn));
// The caller lowers `depth` again.
void parser_descend(Parser *parser);
Node *parser_node(Parser *parser, Node node);
int32_t parser_name_number(Parser *parser, Str name);
Str parser_name(Parser *parser);
Node *parser_variable(Parser *parser);

// parse_expressions.c

Node *parser_expression(Parser *parser);
// Stops before an `if`.
Node *parser_unconditional(Parser *parser);
// One element, or several between commas as a tuple.
Node *parser_tuple(Parser *parser, Node *(*element)(Parser *));
// What follows a `|`.
Node *parser_filter(Parser *parser, Node *subject);
