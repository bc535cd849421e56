// The filters that work on many values. Where Jinja gives a generator, so do these, because templates
// notice: it is true even when empty, has no length and can be read once. Its items are made at once.
#include "base/numbers.h"
#include "text/jinja/builtins.h"
#include "text/jinja/text.h"

static Value generator(Render *render, Value list) {
    return value_object(render, VALUE_GENERATOR, list);
}

// Cuts the first part off a text such as "a.b.c". False when none is left, which a NULL marks.
static bool next_part(Render *render, Str *rest, Str separator, Str *part) {
    if (!rest->data) return false;
    ptrdiff_t at = value_search(render, *rest, separator);
    *part = at < 0 ? *rest : str_slice(*rest, 0, (size_t)at);
    *rest = at < 0 ? (Str){0} : str_after(*rest, (size_t)at + separator.size);
    return true;
}

static Value key_of_part(Str part) {
    int64_t index = 0;
    for (size_t i = 0; i < part.size; i++) {
        if (part.data[i] < '0' || part.data[i] > '9') return value_string(part);
        index = MIN(10 * index + (part.data[i] - '0'), INT32_MAX);
    }
    return part.size > 0 ? value_integer(index) : value_string(part);
}

// Follows an `attribute` argument, such as "function.name" or 0, if there is one.
static Value follow(Render *render, Value item, Value path, Value fallback) {
    if (!value_is_given(path)) return item;
    bool is_text = path.kind == VALUE_STRING;
    for (Str rest = is_text ? path.text : STR(""), part; next_part(render, &rest, STR("."), &part);) {
        item = value_item(render, item, is_text ? key_of_part(part) : path);
        if (item.kind == VALUE_UNDEFINED && value_is_given(fallback)) item = fallback;
    }
    return item;
}

static Value follow_all(Render *render, Value list, Value path, Value fallback) {
    Value results = value_new(render, VALUE_LIST, list.count);
    for (size_t i = 0; i < list.count; i++)
        results.items[results.count++] = follow(render, list.items[i], path, fallback);
    return results;
}

static Value comparison_keys(Render *render, Value list, Value path, Value case_sensitive) {
    Value keys = follow_all(render, list, path, value_none());
    for (size_t i = 0; i < keys.count && !value_is_true(case_sensitive); i++) {
        if (keys.items[i].kind == VALUE_STRING)
            keys.items[i] = string_change_case(render, &(Call){.self = keys.items[i], .variant = CASE_LOWER});
    }
    return keys;
}

static Value length(Render *render, const Call *call) {
    return value_integer((int64_t)value_length(render, call->self));
}

static Value to_list(Render *render, const Call *call) {
    return value_list(render, call->self);
}

static Value items(Render *render, const Call *call) {
    bool is_undefined = call->self.kind == VALUE_UNDEFINED;
    return generator(render, is_undefined ? value_list(render, call->self)
                                          : dict_view(render, call->self, VALUE_ITEMS));
}

// The variant is the index: 0 or -1.
static Value end_item(Render *render, const Call *call) {
    Value self = call->self;
    if (self.kind == VALUE_GENERATOR && call->variant < 0) value_refuse(render, self, "a list");
    Value sequence = self.kind == VALUE_STRING ? self : value_list(render, self);
    if (self.kind == VALUE_GENERATOR && sequence.count > 0) self.object->position -= sequence.count - 1;
    sequence.markup &= call->variant < 0; // `first` iterates, which gives plain characters
    return value_item(render, sequence, value_integer(call->variant));
}

static Value reverse(Render *render, const Call *call) {
    bool is_string = call->self.kind == VALUE_STRING;
    Value sequence = is_string ? call->self : value_list(render, call->self);
    Value reversed = value_slice(render, sequence, value_none(), value_none(), value_integer(-1));
    return is_string || call->self.kind == VALUE_GENERATOR ? reversed : generator(render, reversed);
}

static Value join(Render *render, const Call *call) {
    Value list = value_list(render, call->self);
    size_t start = render->out->size;
    for (size_t i = 0; i < list.count; i++) {
        render_spend(render, 1);
        if (i > 0) value_print(render, value_or(call->at[0], value_string(STR(""))));
        value_print(render, follow(render, list.items[i], call->at[1], value_none()));
    }
    return value_take_output(render, start);
}

static Value sum(Render *render, const Call *call) {
    Value terms = follow_all(render, value_list(render, call->self), call->at[0], value_none());
    Value total = value_or(call->at[1], value_integer(0));
    if (total.kind == VALUE_STRING) value_refuse(render, total, "a number or a list");
    for (size_t i = 0; i < terms.count; i++)
        total = value_operate(render, OPERATOR_ADD, total, terms.items[i]);
    return total;
}

static Value extreme(Render *render, const Call *call) {
    Value list = value_list(render, call->self),
          keys = comparison_keys(render, list, call->at[1], call->at[0]);
    size_t best = 0;
    for (size_t i = 1; i < list.count; i++) {
        if (value_operate(render, (Operator)call->variant, keys.items[i], keys.items[best]).integer) best = i;
    }
    return value_item(render, list, value_integer((int64_t)best));
}

static Value unique(Render *render, const Call *call) {
    Value list = value_list(render, call->self),
          keys = comparison_keys(render, list, call->at[1], call->at[0]);
    Value seen = value_new(render, VALUE_DICT, list.count);
    for (size_t i = 0; i < list.count; i++) {
        if (!dict_find(render, seen, keys.items[i])) dict_put(render, &seen, keys.items[i], list.items[i]);
    }
    return generator(render, dict_view(render, seen, VALUE_VALUES));
}

// An item's key is a list, as the attribute may name several: "role,name".
static Value sort(Render *render, const Call *call) {
    Value list = value_list(render, call->self), path = call->at[2];
    Value keys = value_new(render, VALUE_LIST, list.count);
    while (keys.count < list.count) keys.items[keys.count++] = (Value){.kind = VALUE_LIST};
    bool is_text = path.kind == VALUE_STRING;
    for (Str rest = is_text ? path.text : STR(""), part; next_part(render, &rest, STR(","), &part);) {
        Value column = comparison_keys(render, list, is_text ? value_string(part) : path, call->at[1]);
        for (size_t i = 0; i < list.count; i++) value_append(render, &keys.items[i], column.items[i]);
    }
    return value_sort(render, list, keys, value_is_true(call->at[0]));
}

static Value sort_dict(Render *render, const Call *call) {
    Value pairs = dict_view(render, call->self, VALUE_ITEMS);
    Str by = value_as_text(render, value_or(call->at[1], value_string(STR("key"))));
    if (!str_is(by, "key") && !str_is(by, "value")) render_fail(render, "dictsort sorts by key or by value");
    Value keys = comparison_keys(render, pairs, value_integer(str_is(by, "value")), call->at[0]);
    return value_sort(render, pairs, keys, value_is_true(call->at[2]));
}

static Value group_by(Render *render, const Call *call) {
    Value list = value_list(render, call->self), labels = follow_all(render, list, call->at[0], call->at[1]);
    Value keys = comparison_keys(render, labels, value_none(), call->at[2]);
    list = value_sort(render, list, keys, false);
    labels = value_sort(render, labels, keys, false);
    keys = value_sort(render, keys, keys, false);
    Value groups = value_new(render, VALUE_LIST, list.count);
    for (size_t begin = 0, end = 1; begin < list.count; begin = end++) {
        while (end < list.count && value_equal(render, keys.items[begin], keys.items[end])) end++;
        Value members = {VALUE_LIST, .items = list.items + begin, .count = end - begin};
        groups.items[groups.count] = value_pair(render, labels.items[begin], members);
        groups.items[groups.count++].group = true;
    }
    return groups;
}

// `batch` is given the size of a row, and `slice` the number of rows.
static Value cut_into_rows(Render *render, const Call *call) {
    Value list = value_list(render, call->self), rows = value_new(render, VALUE_LIST, 0);
    int64_t given = value_as_integer(render, call->at[0]);
    if (given < 1) render_fail(render, "batch and slice need a count of 1 or more");
    bool is_batch = call->variant;
    size_t wanted = (size_t)given, row_count = is_batch ? CEIL_DIV(list.count, wanted) : wanted;
    size_t full_size = is_batch ? wanted : list.count / wanted + 1;
    for (size_t i = 0, done = 0; i < row_count; i++) {
        size_t size = is_batch ? MIN(wanted, list.count - done) : full_size - (i >= list.count % wanted);
        Value row = {VALUE_LIST, .items = list.items + done, .count = size};
        done += size;
        while (value_is_given(call->at[1]) && row.count < full_size) value_append(render, &row, call->at[1]);
        value_append(render, &rows, row);
    }
    return generator(render, rows);
}

static Value take_argument(Render *render, Arguments *arguments) {
    if (arguments->positional.count == 0)
        render_fail(render, "map, selectattr and rejectattr need an argument");
    return value_take_first(&arguments->positional);
}

static const Builtin *take_builtin(Render *render, Arguments *arguments, const Builtin *(*find)(Str)) {
    Str name = value_as_text(render, take_argument(render, arguments));
    const Builtin *builtin = find(name);
    if (!builtin) render_fail(render, "no filter or test is named '%.*s'", STR_ARGS(name));
    return builtin;
}

static Value map_attribute(Render *render, const Call *call) {
    return follow_all(render, value_list(render, call->self), call->at[0], call->at[1]);
}

static Value map(Render *render, const Call *call) {
    static const Builtin by_attribute = {"map", map_attribute, "attribute default?", 0};
    if (!value_is_true(call->self)) return generator(render, value_new(render, VALUE_LIST, 0));
    Arguments rest = call->arguments;
    if (rest.positional.count == 0)
        return generator(render, builtin_call(render, &by_attribute, call->self, &rest));
    const Builtin *filter = take_builtin(render, &rest, builtin_filter);
    Value list = value_list(render, call->self), results = value_new(render, VALUE_LIST, list.count);
    for (size_t i = 0; i < list.count; i++)
        results.items[results.count++] = builtin_call(render, filter, list.items[i], &rest);
    return generator(render, results);
}

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static Value choose(Render *render, const Call *call) {
    if (!value_is_true(call->self)) return generator(render, value_new(render, VALUE_LIST, 0));
    Arguments rest = call->arguments;
    Value path = call->variant & BY_ATTRIBUTE ? take_argument(render, &rest) : value_none();
    const Builtin *test = rest.positional.count > 0 ? take_builtin(render, &rest, builtin_test) : NULL;
    Value list = value_list(render, call->self), chosen = value_new(render, VALUE_LIST, list.count);
    for (size_t i = 0; i < list.count; i++) {
        Value verdict = follow(render, list.items[i], path, value_none());
        if (test) verdict = builtin_call(render, test, verdict, &rest);
        if (value_is_true(verdict) != (call->variant & REJECTS)) chosen.items[chosen.count++] = list.items[i];
    }
    return generator(render, chosen);
}

const Builtin builtin_list_filters[] = {
    {"length", length, "", 0},
    {"count", length, "", 0},
    {"list", to_list, "", 0},
    {"items", items, "", 0},
    {"first", end_item, "", 0},
    {"last", end_item, "", -1},
    {"reverse", reverse, "", 0},
    {"join", join, "d? attribute?", 0},
    {"sum", sum, "attribute? start?", 0},
    {"min", extreme, "case_sensitive? attribute?", OPERATOR_LESS},
    {"max", extreme, "case_sensitive? attribute?", OPERATOR_GREATER},
    {"unique", unique, "case_sensitive? attribute?", 0},
    {"sort", sort, "reverse? case_sensitive? attribute?", 0},
    {"dictsort", sort_dict, "case_sensitive? by? reverse?", 0},
    {"groupby", group_by, "attribute default? case_sensitive?", 0},
    {"batch", cut_into_rows, "linecount fill_with?", true},
    {"slice", cut_into_rows, "slices fill_with?", false},
    {"map", map, "*", 0},
    {"select", choose, "*", 0},
    {"reject", choose, "*", REJECTS},
    {"selectattr", choose, "*", BY_ATTRIBUTE},
    {"rejectattr", choose, "*", BY_ATTRIBUTE | REJECTS},
    {0},
};
