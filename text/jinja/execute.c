// Statements.
#include "text/jinja/interpreter.h"

static const Node *choose_branch(Render *render, Scope *scope, const Node *node) {
    while (!value_is_true(interpret_expression(render, scope, node->condition))) {
        node = node->otherwise;
        if (!node || node->kind != NODE_IF || node->next) return node; // else it is an elif
        render_spend(render, 1);
    }
    return node->body;
}

static void execute_with(Render *render, Scope *scope, const Node *node) {
    Scope *inner = scope_new(render, scope);
    for (const Node *set = node->items; set; set = set->next) {
        scope_assign(render, inner, set->target, interpret_expression(render, scope, set->subject));
    }
    interpret_statements(render, inner, node->body);
}

static void execute(Render *render, Scope *scope, const Node *node) {
    Value subject = node->subject ? interpret_expression(render, scope, node->subject) : value_none();
    if (render->jump) return; // out of a captured block
    switch (node->kind) {
    case NODE_PRINT:
        value_print(render, subject);
        break;
    case NODE_SET:
        scope_assign(render, scope, node->target, subject);
        break;
    case NODE_IF:
        interpret_statements(render, scope, choose_branch(render, scope, node));
        break;
    case NODE_FOR:
        loop_run(render, scope, node, subject, 0);
        break;
    case NODE_WITH:
        execute_with(render, scope, node);
        break;
    default:
        render->jump = node->jump;
    }
}

void interpret_statements(Render *render, Scope *scope, const Node *first) {
    render_descend(render);
    for (const Node *node = first; node && !render->jump; node = node->next) {
        render_spend(render, 1);
        execute(render, scope, node);
    }
    render_ascend(render);
}
