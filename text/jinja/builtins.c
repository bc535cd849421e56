// Finding and calling built-in functions.
#include "text/jinja/builtins.h"

static const Builtin *find(const Builtin *table, Str name) {
    for (; name.size > 0 && table->name; table++) {
        if (table->name[0] == name.data[0] && str_is(name, table->name)) return table;
    }
    return NULL;
}

const Builtin *builtin_filter(Str name) {
    const Builtin *filter = find(builtin_filters, name);
    return filter ? filter : find(builtin_list_filters, name);
}

const Builtin *builtin_test(Str name) {
    return find(builtin_tests, name);
}

const Builtin *builtin_method(ValueKind kind, Str name) {
    static const Builtin *const tables[VALUE_FUNCTION + 1] = {
        [VALUE_STRING] = string_methods, [VALUE_LIST] = list_methods,     [VALUE_TUPLE] = list_methods,
        [VALUE_DICT] = dict_methods,     [VALUE_CYCLER] = cycler_methods, [VALUE_LOOP] = loop_methods};
    return tables[kind] ? find(tables[kind], name) : NULL;
}

Value builtin_bind(Render *render, const Builtin *method, Value self) {
    Value *copy = render_allocate(render, 1, sizeof self);
    *copy = self;
    return (Value){VALUE_FUNCTION, .builtin = method, .self = copy};
}

static void match_parameters(Render *render, const Builtin *builtin, Call *call) {
    Value positional = call->arguments.positional, keywords = call->arguments.keywords;
    size_t matched = 0;
    const char *rest = builtin->parameters;
    for (size_t i = 0; *rest; i++) {
        Str name = {rest, strcspn(rest, "? ")};
        const Value *given =
            i < positional.count ? &positional.items[i] : dict_find(render, keywords, value_string(name));
        if (!given && rest[name.size] != '?')
            render_fail(render, "%s needs the argument '%.*s'", builtin->name, STR_ARGS(name));
        if (given) call->at[i] = *given;
        matched += given != NULL;
        rest += name.size + strspn(rest + name.size, "? ");
    }
    if (matched < positional.count + keywords.count)
        render_fail(render, "wrong arguments for %s(%s)", builtin->name, builtin->parameters);
}

Value builtin_call(Render *render, const Builtin *builtin, Value self, const Arguments *arguments) {
    Call call = {.self = self, .arguments = *arguments, .variant = builtin->variant};
    render_descend(render);
    if (builtin->parameters[0] != '*') match_parameters(render, builtin, &call);
    Value result = builtin->function(render, &call);
    render_ascend(render);
    return result;
}
