// The for statement and its `loop` variable.
#include "text/jinja/interpreter.h"

// The `if` clause is applied as late as possible, as in Jinja, so it sees what earlier passes have set.
struct Loop {
    const Node *node;
    Scope *scope; // around the statement
    Value source;
    size_t examined; // items of the source
    Value accepted;  // those that passed the clause
    size_t index;
    int depth;
    Value last_seen; // by loop.changed
    size_t age;
};

static bool has_item(Render *render, Loop *loop, size_t index) {
    while (index >= loop->accepted.count && loop->examined < loop->source.count) {
        Value item = loop->source.items[loop->examined++];
        Region region = render_open_region(render);
        Scope *scope = scope_new(render, loop->scope);
        scope_assign(render, scope, loop->node->target, item);
        if (value_is_true(interpret_expression(render, scope, loop->node->condition)))
            loop->accepted.items[loop->accepted.count++] = item;
        render_close_region(render, region);
    }
    return index < loop->accepted.count;
}

void loop_run(Render *render, Scope *scope, const Node *node, Value iterable, int depth) {
    size_t age = render_age(render);
    Loop *loop =
        RENDER_NEW(render, Loop, node, scope, value_list(render, iterable), .depth = depth, .age = age);
    loop->accepted = node->condition ? value_new(render, VALUE_LIST, loop->source.count) : loop->source;
    loop->examined = loop->accepted.count;
    Scope *shared = scope_new(render, scope);
    scope_set(render, shared, NAME_LOOP, (Value){VALUE_LOOP, .loop = loop});

    bool completed_a_pass = false;
    Jump jump = JUMP_NONE;
    for (size_t index = 0; jump != JUMP_BREAK && has_item(render, loop, index); index++) {
        loop->index = index;
        Region region = render_open_region(render);
        Scope *pass = scope_new(render, shared);
        scope_assign(render, pass, node->target, loop->accepted.items[index]);
        interpret_statements(render, pass, node->body);
        render_close_region(render, region);
        jump = render->jump;
        render->jump = JUMP_NONE;
        completed_a_pass |= jump == JUMP_NONE;
    }
    // A pass that was cut short does not count, in Jinja either.
    if (!completed_a_pass && node->otherwise)
        interpret_statements(render, scope_new(render, scope), node->otherwise);
}

Value loop_recurse(Render *render, const Loop *loop, const Arguments *arguments) {
    if (!loop->node->recursive) render_fail(render, "only a loop marked recursive can be called");
    if (arguments->positional.count != 1) render_fail(render, "loop takes one argument");
    size_t start = render->out->size;
    loop_run(render, loop->scope, loop->node, arguments->positional.items[0], loop->depth + 1);
    return value_take_output(render, start);
}

Value loop_attribute(Render *render, Loop *loop, Str name) {
    int64_t index = (int64_t)loop->index;
    if (str_is(name, "index0")) return value_integer(index);
    if (str_is(name, "index")) return value_integer(index + 1);
    if (str_is(name, "first")) return value_bool(index == 0);
    if (str_is(name, "last")) return value_bool(!has_item(render, loop, loop->index + 1));
    if (str_is(name, "previtem") && index > 0) return loop->accepted.items[index - 1];
    if (str_is(name, "nextitem") && has_item(render, loop, loop->index + 1))
        return loop->accepted.items[index + 1];
    if (str_is(name, "depth0")) return value_integer(loop->depth);
    if (str_is(name, "depth")) return value_integer(loop->depth + 1);
    bool is_length = str_is(name, "length"), from_zero = str_is(name, "revindex0");
    if (!is_length && !from_zero && !str_is(name, "revindex")) return (Value){0};
    has_item(render, loop, SIZE_MAX);
    return value_integer((int64_t)loop->accepted.count - (is_length ? 0 : index + from_zero));
}

static Value cycle(Render *render, const Call *call) {
    Value choices = call->arguments.positional;
    if (choices.count == 0) render_fail(render, "cycle needs an argument");
    return choices.items[call->self.loop->index % choices.count];
}

static Value changed(Render *render, const Call *call) {
    Loop *loop = call->self.loop;
    if (value_equal(render, loop->last_seen, call->arguments.positional)) return value_bool(false);
    loop->last_seen = call->arguments.positional;
    render_note_change(render, loop->age);
    return value_bool(true);
}

const Builtin loop_methods[] = {{"cycle", cycle, "*", 0}, {"changed", changed, "*", 0}, {0}};
