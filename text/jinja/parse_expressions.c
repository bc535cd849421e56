// Expressions, by recursive descent with a table of precedences.
#include "base/numbers.h"
#include "text/jinja/builtins.h"
#include "text/jinja/syntax.h"

typedef enum {
    LEVEL_OR,
    LEVEL_AND,
    LEVEL_NOT,
    LEVEL_COMPARISON,
    LEVEL_SUM,
    LEVEL_JOIN,
    LEVEL_PRODUCT,
    LEVEL_POWER,
    LEVEL_UNARY
} Level;

static const struct {
    const char *word;
    Level level;
} operators[] = {
    [OPERATOR_OR] = {"or", LEVEL_OR},
    [OPERATOR_AND] = {"and", LEVEL_AND},
    [OPERATOR_EQUAL] = {"==", LEVEL_COMPARISON},
    [OPERATOR_NOT_EQUAL] = {"!=", LEVEL_COMPARISON},
    [OPERATOR_LESS] = {"<", LEVEL_COMPARISON},
    [OPERATOR_LESS_EQUAL] = {"<=", LEVEL_COMPARISON},
    [OPERATOR_GREATER] = {">", LEVEL_COMPARISON},
    [OPERATOR_GREATER_EQUAL] = {">=", LEVEL_COMPARISON},
    [OPERATOR_IN] = {"in", LEVEL_COMPARISON},
    [OPERATOR_NOT_IN] = {"not", LEVEL_COMPARISON},
    [OPERATOR_ADD] = {"+", LEVEL_SUM},
    [OPERATOR_SUBTRACT] = {"-", LEVEL_SUM},
    [OPERATOR_JOIN] = {"~", LEVEL_JOIN},
    [OPERATOR_MULTIPLY] = {"*", LEVEL_PRODUCT},
    [OPERATOR_DIVIDE] = {"/", LEVEL_PRODUCT},
    [OPERATOR_FLOOR_DIVIDE] = {"//", LEVEL_PRODUCT},
    [OPERATOR_MODULO] = {"%", LEVEL_PRODUCT},
    [OPERATOR_POWER] = {"**", LEVEL_POWER},
};

static Node *constant(Parser *parser, Value value) {
    return parser_node(parser, (Node){NODE_CONSTANT, .constant = value});
}

// Elements between commas, up to and with `closing`. An element may be a list of nodes.
static Node *parse_items(Parser *parser, Node *(*element)(Parser *), const char *closing) {
    Node *first = NULL, **last = &first;
    while (!parser_sees(parser, closing)) {
        for (*last = element(parser); *last;) last = &(*last)->next;
        if (!parser_accept(parser, ",")) break;
    }
    parser_expect(parser, closing);
    return first;
}

static Node *parse_pair(Parser *parser) {
    Node *key = parser_expression(parser);
    parser_expect(parser, ":");
    key->next = parser_expression(parser);
    return key;
}

static Node *parse_argument(Parser *parser) {
    Node argument = {.kind = NODE_KEYWORD};
    if (parser_accept(parser, "*")) {
        argument.kind = NODE_SPREAD;
    } else if (parser_accept(parser, "**")) {
        argument.kind = NODE_SPREAD_KEYWORDS;
    } else if (parser->token->kind == TOKEN_NAME && token_is(parser->token + 1, "=")) {
        argument.name = parser_name(parser);
        parser_expect(parser, "=");
    } else {
        return parser_expression(parser);
    }
    argument.subject = parser_expression(parser);
    return parser_node(parser, argument);
}

// Strings that follow one another are one.
static Node *parse_literal(Parser *parser) {
    Value value = parser->token++->literal;
    if (value.kind != VALUE_STRING || parser->token->literal.kind != VALUE_STRING)
        return constant(parser, value);
    buffer_truncate(&parser->scratch, 0);
    for (parser->token--; parser->token->literal.kind == VALUE_STRING; parser->token++) {
        buffer_append(&parser->scratch, parser->token->literal.text);
    }
    return constant(parser, value_string(str_copy(&parser->jinja->arena, buffer_str(&parser->scratch))));
}

static Node *parse_primary(Parser *parser) {
    if (parser->token->kind == TOKEN_LITERAL) return parse_literal(parser);
    if (parser_accept(parser, "true") || parser_accept(parser, "True"))
        return constant(parser, value_bool(true));
    if (parser_accept(parser, "false") || parser_accept(parser, "False"))
        return constant(parser, value_bool(false));
    if (parser_accept(parser, "none") || parser_accept(parser, "None")) return constant(parser, value_none());
    if (parser_accept(parser, "["))
        return parser_node(parser, (Node){NODE_LIST, .items = parse_items(parser, parser_expression, "]")});
    if (parser_accept(parser, "{"))
        return parser_node(parser, (Node){NODE_DICT, .items = parse_items(parser, parse_pair, "}")});
    if (parser_accept(parser, "(")) {
        Node *inside = parser_sees(parser, ")") ? parser_node(parser, (Node){.kind = NODE_TUPLE})
                                                : parser_tuple(parser, parser_expression);
        parser_expect(parser, ")");
        return inside;
    }
    if (parser->token->kind != TOKEN_NAME) parser_unexpected(parser, "an expression");
    Node *variable = parser_variable(parser);
    if (variable->number < FIXED_NAMES) parser->uses |= 1U << variable->number;
    return variable;
}

static Node *parse_bound(Parser *parser) {
    bool left_out = parser_sees(parser, ":") || parser_sees(parser, "]");
    return left_out ? constant(parser, value_none()) : parser_expression(parser);
}

static Node *parse_subscript(Parser *parser, Node *subject) {
    Node *first = parser_sees(parser, ":") ? parse_bound(parser) : parser_tuple(parser, parser_expression);
    Node node = {NODE_ITEM, .subject = subject, .operand = first};
    if (parser_accept(parser, ":")) {
        node = (Node){NODE_SLICE, .subject = subject, .items = first};
        first->next = parse_bound(parser);
        parser_accept(parser, ":");
        first->next->next = parse_bound(parser);
    }
    parser_expect(parser, "]");
    return parser_node(parser, node);
}

static Node *parse_call(Parser *parser, Node *subject) {
    return parser_node(
        parser, (Node){NODE_CALL, .subject = subject, .items = parse_items(parser, parse_argument, ")")});
}

static Node *parse_postfix(Parser *parser, Node *node) {
    for (;;) {
        if (parser_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (parser_accept(parser, "(")) {
            node = parse_call(parser, node);
        } else if (!parser_accept(parser, ".")) {
            return node;
        } else if (parser->token->literal.kind == VALUE_INTEGER) {
            node = parser_node(parser, (Node){NODE_ITEM, .subject = node, .operand = parse_literal(parser)});
        } else {
            node = parser_node(parser, (Node){NODE_ATTRIBUTE, .subject = node, .name = parser_name(parser)});
        }
    }
}

static Node *parse_builtin(Parser *parser, Node *subject, const Builtin *(*find)(Str)) {
    Str name = parser_name(parser);
    Node *node =
        parser_node(parser, (Node){NODE_FILTER, .subject = subject, .name = name, .builtin = find(name)});
    if (!node->builtin) parser->unknown = node;
    if (parser_accept(parser, "(")) node->items = parse_items(parser, parse_argument, ")");
    return node;
}

Node *parser_filter(Parser *parser, Node *subject) {
    return parse_builtin(parser, subject, builtin_filter);
}

// A test's one argument needs no parentheses.
static bool sees_bare_argument(const Parser *parser) {
    if (token_is(parser->token - 1, ")")) return false;
    if (parser->token->kind == TOKEN_NAME)
        return !parser_sees(parser, "else") && !parser_sees(parser, "or") && !parser_sees(parser, "and");
    return parser->token->kind == TOKEN_LITERAL || parser_sees(parser, "[") || parser_sees(parser, "{");
}

static Node *parse_test(Parser *parser, Node *subject) {
    bool negated = parser_accept(parser, "not");
    Node *test = parse_builtin(parser, subject, builtin_test);
    if (sees_bare_argument(parser)) test->items = parse_postfix(parser, parse_primary(parser));
    return negated ? parser_node(parser, (Node){NODE_NOT, .subject = test}) : test;
}

static Node *parse_signed(Parser *parser) {
    parser_descend(parser);
    Operator sign = parser_sees(parser, "-") ? OPERATOR_SUBTRACT : OPERATOR_ADD;
    Node *node =
        parser_accept(parser, operators[sign].word)
            ? parser_node(parser, (Node){NODE_SIGN, .operation = sign, .subject = parse_signed(parser)})
            : parse_postfix(parser, parse_primary(parser));
    parser->depth--;
    return node;
}

static Node *parse_filtered(Parser *parser) {
    for (Node *node = parse_signed(parser);;) {
        if (parser_accept(parser, "|")) {
            node = parser_filter(parser, node);
        } else if (parser_accept(parser, "is")) {
            node = parse_test(parser, node);
        } else if (parser_accept(parser, "(")) {
            node = parse_call(parser, node);
        } else {
            return node;
        }
    }
}

// A node with the operator, if one of this level comes next.
static Node *accept_operator(Parser *parser, Level level) {
    for (size_t i = 0; i < COUNT_OF(operators); i++) {
        if (operators[i].level != level || !parser_accept(parser, operators[i].word)) continue;
        if (i == OPERATOR_NOT_IN) parser_expect(parser, "in");
        return parser_node(parser, (Node){NODE_BINARY, .operation = (Operator)i});
    }
    return NULL;
}

static Node *parse_level(Parser *parser, Level level) {
    if (level == LEVEL_UNARY) return parse_filtered(parser);
    if (level == LEVEL_NOT && parser_accept(parser, "not")) {
        parser_descend(parser);
        Node *negation = parser_node(parser, (Node){NODE_NOT, .subject = parse_level(parser, level)});
        parser->depth--;
        return negation;
    }
    Node *left = parse_level(parser, level + 1), *chain = NULL, **last = &chain;
    for (Node *binary; (binary = accept_operator(parser, level));) {
        binary->operand = parse_level(parser, level + 1);
        if (level == LEVEL_COMPARISON) {
            *last = binary;
            last = &binary->next;
        } else {
            binary->subject = left;
            left = binary;
        }
    }
    return chain ? parser_node(parser, (Node){NODE_COMPARISON, .subject = left, .items = chain}) : left;
}

Node *parser_unconditional(Parser *parser) {
    return parse_level(parser, LEVEL_OR);
}

Node *parser_expression(Parser *parser) {
    parser_descend(parser);
    const Node *unknown = parser->unknown;
    Node *node = parser_unconditional(parser);
    while (parser_accept(parser, "if")) {
        node = parser_node(
            parser, (Node){NODE_CONDITIONAL, .subject = node, .condition = parser_unconditional(parser)});
        node->otherwise = parser_accept(parser, "else") ? parser_expression(parser)
                                                        : constant(parser, value_undefined(STR("else")));
        parser->unknown = unknown;
    }
    parser->depth--;
    return node;
}

Node *parser_tuple(Parser *parser, Node *(*element)(Parser *)) {
    Node *first = element(parser);
    if (!parser_sees(parser, ",")) return first;
    for (Node *last = first; parser_accept(parser, ","); last = last->next) {
        if (parser_sees(parser, ")") || parser_sees(parser, "}}") || parser_sees(parser, "%}")) break;
        last->next = element(parser);
    }
    return parser_node(parser, (Node){NODE_TUPLE, .items = first});
}
