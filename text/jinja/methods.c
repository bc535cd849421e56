// The methods of lists, dicts and cyclers.
#include "text/jinja/builtins.h"

static Value copy(Render *render, const Call *call) {
    (void)render;
    return call->self; // nothing can change either one
}

static Value count_equal(Render *render, const Call *call) {
    int64_t count = 0;
    for (size_t i = 0; i < call->self.count; i++)
        count += value_equal(render, call->self.items[i], call->at[0]);
    return value_integer(count);
}

static Value index_of(Render *render, const Call *call) {
    Value part = value_slice(render, call->self, call->at[1], call->at[2], value_none());
    for (size_t i = 0; i < part.count; i++) {
        if (value_equal(render, part.items[i], call->at[0]))
            return value_integer(part.items + i - call->self.items);
    }
    render_fail(render, "index did not find the item");
}

const Builtin list_methods[] = {
    {"copy", copy, "", 0},
    {"count", count_equal, "value", 0},
    {"index", index_of, "value start? stop?", 0},
    {.name = "append"},
    {.name = "clear"},
    {.name = "extend"},
    {.name = "insert"},
    {.name = "pop"},
    {.name = "remove"},
    {.name = "reverse"},
    {.name = "sort"},
    {0},
};

static Value get(Render *render, const Call *call) {
    value_require_hashable(render, call->at[0]);
    return value_or(dict_get(render, call->self, call->at[0]), value_or(call->at[1], value_none()));
}

static Value view(Render *render, const Call *call) {
    return dict_view(render, call->self, (ValueKind)call->variant);
}

static Value from_keys(Render *render, const Call *call) {
    Value keys = value_list(render, call->at[0]), dict = value_new(render, VALUE_DICT, keys.count);
    for (size_t i = 0; i < keys.count; i++)
        dict_put(render, &dict, keys.items[i], value_or(call->at[1], value_none()));
    return dict;
}

const Builtin dict_methods[] = {
    {"get", get, "key default?", 0},
    {"items", view, "", VALUE_ITEMS},
    {"keys", view, "", VALUE_KEYS},
    {"values", view, "", VALUE_VALUES},
    {"copy", copy, "", 0},
    {"fromkeys", from_keys, "iterable value?", 0},
    {.name = "clear"},
    {.name = "pop"},
    {.name = "popitem"},
    {.name = "setdefault"},
    {.name = "update"},
    {0},
};

static Value cycler_next(Render *render, const Call *call) {
    (void)render;
    Object *cycler = call->self.object;
    Value current = cycler->contents.items[cycler->position];
    cycler->position = (cycler->position + 1) % cycler->contents.count;
    return current;
}

static Value cycler_reset(Render *render, const Call *call) {
    (void)render;
    call->self.object->position = 0;
    return value_none();
}

const Builtin cycler_methods[] = {{"next", cycler_next, "", 0}, {"reset", cycler_reset, "", 0}, {0}};
