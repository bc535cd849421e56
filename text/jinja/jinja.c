#include "text/jinja/jinja.h"

#include "base/utf8.h"
#include "text/jinja/interpreter.h"

enum { MAX_SOURCE_KIB = 1024 };

Jinja *jinja_parse(Str source, Error *error) {
    Parser parser = {.jinja = NEW(Jinja, 1), .error = error};
    bool ok = (source.size <= (size_t)MAX_SOURCE_KIB << 10 ||
               error_set(error, "larger than the limit of %d KiB", MAX_SOURCE_KIB)) &&
              (utf8_is_valid(source) || error_set(error, "not UTF-8 text; save it as UTF-8")) &&
              parser_read_template(&parser, source);
    deallocate(parser.tokens.items);
    buffer_free(&parser.scratch);
    if (ok) return parser.jinja;
    jinja_free(parser.jinja);
    return NULL;
}

void jinja_free(Jinja *jinja) {
    if (!jinja) return;
    arena_free(&jinja->arena);
    map_free(&jinja->names);
    map_free(&jinja->literals);
    deallocate(jinja);
}

bool jinja_has_literal(const Jinja *jinja, Str text) {
    return map_get(&jinja->literals, text) != MAP_ABSENT;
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
    deallocate(render.allocations.items);
    deallocate(render.globals);
    return ok;
}
