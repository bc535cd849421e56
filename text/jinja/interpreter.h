// Walking the tree. A loop's pass, a macro's call and a captured block each have a scope of their own,
// so what they set does not outlive them. The scope NULL is the template's outermost.
#pragma once

#include "text/jinja/builtins.h"
#include "text/jinja/syntax.h"

typedef struct Scope {
    struct Scope *outer;
    struct Variable *variables;
} Scope;

typedef struct Loop Loop;

// evaluate.c
Value interpret_expression(Render *render, Scope *scope, const Node *node);

// scope.c
Scope *scope_new(Render *render, Scope *outer);
Value scope_get(Render *render, const Scope *scope, const Node *name);
void scope_set(Render *render, Scope *scope, int32_t number, Value value);
// To a name, a namespace's attribute or a tuple of those.
void scope_assign(Render *render, Scope *scope, const Node *target, Value value);

// execute.c
void interpret_statements(Render *render, Scope *scope, const Node *first);

// loop.c
void loop_run(Render *render, Scope *scope, const Node *node, Value iterable, int depth);
// Absent if there is none of that name.
Value loop_attribute(Render *render, Loop *loop, Str name);
// loop(items), in a recursive loop.
Value loop_recurse(Render *render, const Loop *loop, const Arguments *arguments);
