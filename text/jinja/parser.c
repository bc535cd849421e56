// Steps over tokens and makes nodes, for both parsers.
#include "text/jinja/syntax.h"

enum { MAX_NESTING = 200 };

void parser_fail(Parser *parser, int line, const char *format, ...) {
    char cause[sizeof parser->error->message];
    FORMAT_INTO(cause, format);
    error_set(parser->error, "line %d: %s", line, cause);
    longjmp(parser->failed, 1);
}

bool token_is(const Token *token, const char *word) {
    return (token->kind == TOKEN_NAME || token->kind == TOKEN_SYMBOL) && str_is(token->text, word);
}

bool parser_sees(const Parser *parser, const char *word) {
    return token_is(parser->token, word);
}

bool parser_accept(Parser *parser, const char *word) {
    bool found = parser_sees(parser, word);
    if (found) parser->token++;
    return found;
}

void parser_unexpected(Parser *parser, const char *wanted) {
    parser_fail(parser, parser->token->line, "expected %s, not %.*s", wanted, STR_ARGS(parser->token->text));
}

void parser_expect(Parser *parser, const char *word) {
    if (!parser_accept(parser, word)) parser_unexpected(parser, word);
}

void parser_descend(Parser *parser) {
    if (++parser->depth > MAX_NESTING)
        parser_fail(parser, parser->token->line, "nested deeper than %d levels", MAX_NESTING);
}

Node *parser_node(Parser *parser, Node node) {
    Node *copy = ARENA_NEW(&parser->jinja->arena, Node, 1);
    *copy = node;
    copy->line = parser->token[-1].line;
    copy->constant.lasting = true;
    return copy;
}

int32_t parser_name_number(Parser *parser, Str name) {
    int32_t *number = map_entry(&parser->jinja->names, name);
    if (*number == MAP_ABSENT) *number = (int32_t)parser->jinja->names.count - 1;
    return *number;
}

Str parser_name(Parser *parser) {
    if (parser->token->kind != TOKEN_NAME) parser_unexpected(parser, "a name");
    return parser->token++->text;
}

Node *parser_variable(Parser *parser) {
    Str name = parser_name(parser);
    return parser_node(parser, (Node){NODE_NAME, .name = name, .number = parser_name_number(parser, name)});
}
