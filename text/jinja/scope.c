// Reading and setting variables.
#include "text/jinja/interpreter.h"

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
    Value *place = dict_find(render, object->contents, value_string(name));
    if (place) {
        *place = value;
    } else {
        object->contents = dict_with(render, object->contents, name, value);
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
