// Scopes, statements, and a rendering from start to end.
#include "models/jinja/interpreter.h"

typedef struct Variable {
    struct Variable *next;
    int32_t number;
    Value value;
} Variable;

Scope *scope_new(Render *render, Scope *outer) {
    return RENDER_NEW(render, Scope, .outer = outer);
}

static Value *find_variable(Render *render, const Scope *scope, int32_t number) {
    if (!scope) return &render->globals[number];
    for (Variable *variable = scope->variables; variable; variable = variable->next) {
        render_spend(render, 1);
        if (variable->number == number) return &variable->value;
    }
    return NULL;
}

Value scope_get(Render *render, const Scope *scope, const Node *name) {
    for (; scope; scope = scope->outer) {
        const Value *value = find_variable(render, scope, name->number);
        if (value) return *value;
    }
    return value_or(render->globals[name->number], value_undefined(name->name));
}

void scope_set(Render *render, Scope *scope, int32_t number, Value value) {
    Value *place = find_variable(render, scope, number);
    if (place) {
        *place = value;
    } else {
        scope->variables = RENDER_NEW(render, Variable, scope->variables, number, value);
    }
}

static void set_attribute(Render *render, Value owner, Str name, Value value) {
    if (owner.kind != VALUE_NAMESPACE) value_refuse(render, owner, "a namespace");
    Object *object = owner.object;
    Value pair[] = {value_string(name), value};
    Value *place = dict_find(render, object->contents, pair[0]);
    if (place) {
        *place = value;
    } else {
        object->contents =
            dict_merge(render, object->contents, (Value){VALUE_DICT, .items = pair, .count = 1});
    }
    if (!place || (value.kind > VALUE_FLOAT && !value.lasting)) render_note_change(render, object->age);
}

void scope_assign(Render *render, Scope *scope, const Node *target, Value value) {
    if (target->kind == NODE_NAME) {
        scope_set(render, scope, target->number, value);
    } else if (target->kind == NODE_ATTRIBUTE) {
        set_attribute(render, scope_get(render, scope, target->subject), target->name, value);
    } else {
        Value list = value_list(render, value);
        const Node *part = target->items;
        size_t done = 0;
        for (; part && done < list.count; part = part->next)
            scope_assign(render, scope, part, list.items[done++]);
        if (part || done < list.count) render_fail(render, "too %s values to unpack", part ? "few" : "many");
    }
}

static const Node *choose_branch(Render *render, Scope *scope, const Node *node) {
    while (!value_is_true(interpret_expression(render, scope, node->condition))) {
        node = node->otherwise;
        if (!node || node->kind != NODE_IF || node->next) return node; // else it is an elif, or as good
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
        render->jump = node->kind == NODE_BREAK ? JUMP_BREAK : JUMP_CONTINUE;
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

// Only what the template names is converted.
static void set_globals(Render *render, const Jinja *jinja, const Json *variables) {
    for (const Builtin *function = builtin_globals; function->name; function++) {
        int32_t number = map_get(&jinja->names, str_from(function->name));
        if (number != MAP_ABSENT) render->globals[number] = (Value){VALUE_FUNCTION, .builtin = function};
    }
    JSON_FOR_EACH (variable, variables) {
        int32_t number = map_get(&jinja->names, variable->key);
        if (number != MAP_ABSENT) render->globals[number] = value_from_json(render, variable);
    }
}

static bool run_template(Render *render, const Jinja *jinja, const Json *variables) {
    if (setjmp(render->failed)) return false;
    render_earn(render, STEPS_FOR_ANY_INPUT);
    set_globals(render, jinja, variables);
    interpret_statements(render, NULL, jinja->body);
    render_reserve(render, 0); // escapes may have made the last piece longer than was reserved
    return true;
}

bool jinja_render(const Jinja *jinja, const Json *variables, time_t now, Buffer *out, Error *error) {
    Render render = {.globals = NEW(Value, jinja->names.count),
                     .now = now,
                     .line = 1,
                     .out = out,
                     .out_start = out->size,
                     .error = error};
    bool ok = run_template(&render, jinja, variables);
    if (!ok) buffer_truncate(out, render.out_start);
    render_release(&render, 0);
    free(render.allocations.items);
    free(render.globals);
    return ok;
}
