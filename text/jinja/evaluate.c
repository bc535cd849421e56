// Expressions and calls.
#include "text/jinja/interpreter.h"

static size_t count_nodes(const Node *node) {
    size_t count = 0;
    for (; node; node = node->next) count++;
    return count;
}

static Value evaluate_items(Render *render, Scope *scope, const Node *node, ValueKind kind) {
    Value list = value_new(render, kind, count_nodes(node->items));
    for (const Node *item = node->items; item; item = item->next)
        list.items[list.count++] = interpret_expression(render, scope, item);
    return list;
}

static Value evaluate_dict(Render *render, Scope *scope, const Node *node) {
    Value flat = evaluate_items(render, scope, node, VALUE_LIST);
    Value dict = value_new(render, VALUE_DICT, flat.count / 2);
    for (size_t i = 0; i < flat.count; i += 2) dict_put(render, &dict, flat.items[i], flat.items[i + 1]);
    return dict;
}

static Arguments evaluate_arguments(Render *render, Scope *scope, const Node *first) {
    static Value nothing; // even an empty tuple has an address, since slices count from it
    Arguments arguments = {.positional = {VALUE_TUPLE, .items = &nothing}, .keywords = {.kind = VALUE_DICT}};
    for (const Node *node = first; node; node = node->next) {
        bool is_plain =
            node->kind != NODE_KEYWORD && node->kind != NODE_SPREAD && node->kind != NODE_SPREAD_KEYWORDS;
        Value value = interpret_expression(render, scope, is_plain ? node : node->subject);
        if (is_plain) {
            value_append(render, &arguments.positional, value);
        } else if (node->kind == NODE_SPREAD) {
            Value list = value_list(render, value);
            for (size_t i = 0; i < list.count; i++)
                value_append(render, &arguments.positional, list.items[i]);
        } else if (node->kind == NODE_KEYWORD) {
            arguments.keywords = dict_with(render, arguments.keywords, node->name, value);
        } else {
            if (value.kind != VALUE_DICT) value_refuse(render, value, "a mapping");
            arguments.keywords = dict_merge(render, arguments.keywords, value);
        }
    }
    return arguments;
}

// Removes the keyword argument and returns it, or an absent value.
static Value take_keyword(Render *render, Value *keywords, Str name) {
    Value *place = dict_find(render, *keywords, value_string(name));
    if (!place) return (Value){0};
    Value value = *place;
    const Value *end = keywords->items + 2 * keywords->count--;
    memmove(place - 1, place + 1, (size_t)(end - place - 1) * sizeof *place);
    return value;
}

static bool macro_uses(const Node *macro, int name) {
    return macro->uses >> name & 1;
}

static void bind_parameters(Render *render, Scope *scope, const Node *macro, Arguments rest) {
    for (const Node *parameter = macro->items; parameter; parameter = parameter->next) {
        Value value = value_take_first(&rest.positional);
        if (value.kind == VALUE_ABSENT) value = take_keyword(render, &rest.keywords, parameter->name);
        if (value.kind == VALUE_ABSENT) {
            scope_set(render, scope, parameter->number, value_undefined(parameter->name));
            if (!parameter->subject) continue;
            value = interpret_expression(render, scope, parameter->subject);
        }
        scope_set(render, scope, parameter->number, value);
    }
    if (macro_uses(macro, NAME_CALLER)) {
        Value caller = take_keyword(render, &rest.keywords, STR("caller"));
        scope_set(render, scope, NAME_CALLER, value_or(caller, value_undefined(STR("caller"))));
    }
    if (macro_uses(macro, NAME_VARARGS)) {
        scope_set(render, scope, NAME_VARARGS, rest.positional);
    } else if (rest.positional.count > 0) {
        render_fail(render, "too many arguments for %.*s", STR_ARGS(macro->name));
    }
    if (macro_uses(macro, NAME_KWARGS)) {
        scope_set(render, scope, NAME_KWARGS, rest.keywords);
    } else if (rest.keywords.count > 0) {
        Str keyword = value_as_text(render, rest.keywords.items[0]);
        render_fail(render, "%.*s takes no argument '%.*s'", STR_ARGS(macro->name), STR_ARGS(keyword));
    }
}

static Value capture(Render *render, Scope *scope, const Node *body) {
    size_t start = render->out->size;
    interpret_statements(render, scope, body);
    return value_take_output(render, start);
}

static Value evaluate_call(Render *render, Scope *scope, const Node *node, Value subject) {
    Arguments arguments = evaluate_arguments(render, scope, node->items);
    render->line = node->line;
    if (node->kind == NODE_FILTER) {
        if (!node->builtin) render_fail(render, "no filter or test is named '%.*s'", STR_ARGS(node->name));
        return builtin_call(render, node->builtin, subject, &arguments);
    }
    if (subject.kind == VALUE_FUNCTION)
        return builtin_call(render, subject.builtin, subject.self ? *subject.self : value_none(), &arguments);
    if (subject.kind == VALUE_LOOP) return loop_recurse(render, subject.loop, &arguments);
    if (subject.kind != VALUE_MACRO) value_refuse(render, subject, "something to call");
    Scope *inner = scope_new(render, subject.scope);
    bind_parameters(render, inner, subject.macro, arguments);
    return capture(render, inner, subject.macro->body);
}

static Value evaluate_binary(Render *render, Scope *scope, const Node *node, Value left) {
    bool is_logical = node->operation == OPERATOR_AND || node->operation == OPERATOR_OR;
    if (is_logical && value_is_true(left) == (node->operation == OPERATOR_OR)) return left;
    Value right = interpret_expression(render, scope, node->operand);
    render->line = node->line;
    return is_logical ? right : value_operate(render, node->operation, left, right);
}

// a < b < c is a < b and b < c.
static Value evaluate_comparison(Render *render, Scope *scope, const Node *node, Value left) {
    for (const Node *link = node->items; link; link = link->next) {
        Value right = interpret_expression(render, scope, link->operand);
        if (!value_operate(render, link->operation, left, right).integer) return value_bool(false);
        left = right;
    }
    return value_bool(true);
}

// The kinds that start by evaluating their subject.
static Value apply(Render *render, Scope *scope, const Node *node, Value subject) {
    switch (node->kind) {
    case NODE_ATTRIBUTE:
        return value_attribute(render, subject, node->name);
    case NODE_ITEM:
        return value_item(render, subject, interpret_expression(render, scope, node->operand));
    case NODE_SLICE: {
        const Value *bounds = evaluate_items(render, scope, node, VALUE_LIST).items;
        return value_slice(render, subject, bounds[0], bounds[1], bounds[2]);
    }
    case NODE_NOT:
        return value_bool(!value_is_true(subject));
    case NODE_SIGN:
        if (!value_is_number(subject)) value_refuse(render, subject, "a number");
        return value_operate(render, OPERATOR_MULTIPLY, subject,
                             value_integer(node->operation == OPERATOR_ADD ? 1 : -1));
    case NODE_BINARY:
        return evaluate_binary(render, scope, node, subject);
    case NODE_COMPARISON:
        return evaluate_comparison(render, scope, node, subject);
    default:
        return evaluate_call(render, scope, node, subject);
    }
}

static Value evaluate(Render *render, Scope *scope, const Node *node) {
    switch (node->kind) {
    case NODE_LIST:
        return evaluate_items(render, scope, node, VALUE_LIST);
    case NODE_TUPLE:
        return evaluate_items(render, scope, node, VALUE_TUPLE);
    case NODE_DICT:
        return evaluate_dict(render, scope, node);
    case NODE_CONDITIONAL: {
        bool holds = value_is_true(interpret_expression(render, scope, node->condition));
        return interpret_expression(render, scope, holds ? node->subject : node->otherwise);
    }
    case NODE_CAPTURE:
        return capture(render, scope_new(render, scope), node->body);
    case NODE_MACRO:
        return (Value){VALUE_MACRO, .macro = node, .scope = scope};
    default:
        return apply(render, scope, node, interpret_expression(render, scope, node->subject));
    }
}

Value interpret_expression(Render *render, Scope *scope, const Node *node) {
    render->line = node->line;
    if (node->kind == NODE_CONSTANT) return node->constant;
    if (node->kind == NODE_NAME) return scope_get(render, scope, node);
    render_descend(render);
    Value value = evaluate(render, scope, node);
    render_ascend(render);
    return value;
}
