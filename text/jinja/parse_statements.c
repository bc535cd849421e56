// Statements, and the template as a whole. A statement's function starts after its first word, and
// stops before its last %}.
#include "base/numbers.h"
#include "text/jinja/syntax.h"

static Node *parse_statements(Parser *parser);

// From a %} to the first word of the next tag that starts no statement.
static Node *parse_body(Parser *parser) {
    parser_accept(parser, ":");
    parser_expect(parser, "%}");
    return parse_statements(parser);
}

static Node *parse_block(Parser *parser, const char *end) {
    Node *body = parse_body(parser);
    parser_expect(parser, end);
    return body;
}

static Node *parse_if(Parser *parser) {
    const Node *unknown = parser->unknown;
    Node *first = NULL, **last = &first;
    do {
        *last = parser_node(parser, (Node){NODE_IF, .condition = parser_tuple(parser, parser_unconditional)});
        (*last)->body = parse_body(parser);
        last = &(*last)->otherwise;
    } while (parser_accept(parser, "elif"));
    if (parser_accept(parser, "else")) *last = parse_body(parser);
    parser_expect(parser, "endif");
    parser->unknown = unknown;
    return first;
}

static Node *parse_target(Parser *parser) {
    if (parser_accept(parser, "(")) {
        parser_descend(parser);
        Node *targets = parser_tuple(parser, parse_target);
        parser_expect(parser, ")");
        parser->depth--;
        return targets;
    }
    Node *variable = parser_variable(parser);
    if (!parser_accept(parser, ".")) return variable;
    return parser_node(parser, (Node){NODE_ATTRIBUTE, .subject = variable, .name = parser_name(parser)});
}

static Node *parse_for(Parser *parser) {
    Node *loop = parser_node(parser, (Node){NODE_FOR, .target = parser_tuple(parser, parse_target)});
    parser_expect(parser, "in");
    loop->subject = parser_tuple(parser, parser_unconditional);
    if (parser_accept(parser, "if")) loop->condition = parser_expression(parser);
    loop->recursive = parser_accept(parser, "recursive");
    bool was_in_loop = parser->in_loop;
    parser->in_loop = true;
    loop->body = parse_body(parser);
    parser->in_loop = was_in_loop && !loop->recursive;
    if (parser_accept(parser, "else")) loop->otherwise = parse_body(parser);
    parser->in_loop = was_in_loop;
    parser_expect(parser, "endfor");
    return loop;
}

static Node *parse_jump(Parser *parser) {
    Str word = parser->token[-1].text;
    if (!parser->in_loop) parser_fail(parser, parser->token->line, "%.*s outside a loop", STR_ARGS(word));
    return parser_node(parser, (Node){NODE_JUMP, .jump = str_is(word, "break") ? JUMP_BREAK : JUMP_CONTINUE});
}

// A block's text, passed through the filters that come next.
static Node *parse_capture(Parser *parser, bool starts_with_filter, const char *end) {
    Node *capture = parser_node(parser, (Node){.kind = NODE_CAPTURE});
    Node *filtered = starts_with_filter ? parser_filter(parser, capture) : capture;
    while (parser_accept(parser, "|")) filtered = parser_filter(parser, filtered);
    capture->body = parse_block(parser, end);
    return filtered;
}

static Node *parse_set(Parser *parser) {
    Node *set = parser_node(parser, (Node){NODE_SET, .target = parser_tuple(parser, parse_target)});
    set->subject = parser_accept(parser, "=") ? parser_tuple(parser, parser_expression)
                                              : parse_capture(parser, false, "endset");
    return set;
}

static Node *print_node(Parser *parser, Node *subject) {
    return parser_node(parser, (Node){NODE_PRINT, .subject = subject});
}

static Node *parse_filter_block(Parser *parser) {
    return print_node(parser, parse_capture(parser, true, "endfilter"));
}

// Unlike {{ a, b }}, it prints one after the other.
static Node *parse_print(Parser *parser) {
    Node *all = parser_node(parser, (Node){NODE_WITH, .body = print_node(parser, parser_expression(parser))});
    for (Node *last = all->body; parser_accept(parser, ","); last = last->next)
        last->next = print_node(parser, parser_expression(parser));
    return all;
}

static Node *parse_with(Parser *parser) {
    Node *with = parser_node(parser, (Node){.kind = NODE_WITH});
    for (Node **last = &with->items; !parser_sees(parser, "%}"); last = &(*last)->next) {
        if (with->items) parser_expect(parser, ",");
        *last = parser_node(parser, (Node){NODE_SET, .target = parser_tuple(parser, parse_target)});
        parser_expect(parser, "=");
        (*last)->subject = parser_expression(parser);
    }
    with->body = parse_block(parser, "endwith");
    return with;
}

// Marks the assistant's text for training. Here it only opens a scope.
static Node *parse_generation(Parser *parser) {
    return parser_node(parser, (Node){NODE_WITH, .body = parse_block(parser, "endgeneration")});
}

static Node *parse_parameters(Parser *parser) {
    Node *first = NULL;
    for (Node **last = &first; !parser_accept(parser, ")");) {
        if (last != &first) parser_expect(parser, ",");
        Node *parameter = parser_variable(parser);
        if (parser_accept(parser, "=")) parameter->subject = parser_expression(parser);
        *last = parameter;
        last = &parameter->next;
    }
    return first;
}

static Node *parse_macro_body(Parser *parser, Str name, Node *parameters, const char *end) {
    bool was_in_loop = parser->in_loop;
    unsigned outer_uses = parser->uses;
    parser->in_loop = false;
    parser->uses = 0;
    Node *macro = parser_node(
        parser, (Node){NODE_MACRO, .name = name, .items = parameters, .body = parse_block(parser, end)});
    macro->uses = parser->uses;
    for (const Node *parameter = parameters; parameter; parameter = parameter->next) {
        if (parameter->number < FIXED_NAMES) macro->uses &= ~(1U << parameter->number);
    }
    parser->in_loop = was_in_loop;
    parser->uses |= outer_uses;
    return macro;
}

static Node *parse_macro(Parser *parser) {
    Node *name = parser_variable(parser);
    parser_expect(parser, "(");
    Node *macro = parse_macro_body(parser, name->name, parse_parameters(parser), "endmacro");
    return parser_node(parser, (Node){NODE_SET, .target = name, .subject = macro});
}

// The body becomes a macro, passed as the argument `caller`.
static Node *parse_call_block(Parser *parser) {
    Node *parameters = parser_accept(parser, "(") ? parse_parameters(parser) : NULL;
    Node *call = parser_expression(parser);
    if (call->kind != NODE_CALL) parser_fail(parser, call->line, "a call block needs a call");
    Node *caller = parse_macro_body(parser, STR("caller"), parameters, "endcall");
    call->items = parser_node(
        parser, (Node){NODE_KEYWORD, .name = caller->name, .subject = caller, .next = call->items});
    return print_node(parser, call);
}

// NULL if the tag's first word starts no statement.
static Node *parse_tag(Parser *parser) {
    static const struct {
        const char *word;
        Node *(*parse)(Parser *);
    } statements[] = {{"if", parse_if},
                      {"for", parse_for},
                      {"set", parse_set},
                      {"macro", parse_macro},
                      {"call", parse_call_block},
                      {"filter", parse_filter_block},
                      {"break", parse_jump},
                      {"continue", parse_jump},
                      {"with", parse_with},
                      {"print", parse_print},
                      {"generation", parse_generation}};
    for (size_t i = 0; i < COUNT_OF(statements); i++) {
        if (!parser_accept(parser, statements[i].word)) continue;
        Node *statement = statements[i].parse(parser);
        parser_expect(parser, "%}");
        return statement;
    }
    return NULL;
}

static Node *parse_statement(Parser *parser) {
    if (parser->token->kind == TOKEN_TEXT) {
        Value text = value_string(parser->token++->text);
        return print_node(parser, parser_node(parser, (Node){NODE_CONSTANT, .constant = text}));
    }
    if (!parser_accept(parser, "{{")) return parser_accept(parser, "{%") ? parse_tag(parser) : NULL;
    Node *print = print_node(parser, parser_tuple(parser, parser_expression));
    parser_expect(parser, "}}");
    return print;
}

static Node *parse_statements(Parser *parser) {
    parser_descend(parser);
    Node *first = NULL;
    for (Node **last = &first; (*last = parse_statement(parser));) last = &(*last)->next;
    parser->depth--;
    return first;
}

bool parser_read_template(Parser *parser, Str source) {
    static const char *const fixed_names[] = {
        [NAME_CALLER] = "caller", [NAME_VARARGS] = "varargs", [NAME_KWARGS] = "kwargs", [NAME_LOOP] = "loop"};
    if (setjmp(parser->failed)) return false;
    for (size_t i = 0; i < FIXED_NAMES; i++) parser_name_number(parser, str_from(fixed_names[i]));
    parser_scan(parser, source);
    parser->token = parser->tokens.items;
    parser->jinja->body = parse_statements(parser);
    if (parser->token->kind != TOKEN_END) parser_unexpected(parser, "a supported statement");
    // As in Jinja, one under a condition fails only if it is reached.
    const Node *unknown = parser->unknown;
    if (unknown)
        parser_fail(parser, unknown->line, "no filter or test is named '%.*s'", STR_ARGS(unknown->name));
    return true;
}
