// Reaching into values: attributes, items and slices. What is missing is undefined, not an error.
#include "base/numbers.h"
#include "text/jinja/builtins.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/text.h"

Value value_member(Render *render, Value value, Str name) {
    value_require_defined(render, value);
    const Builtin *method = builtin_method(value.kind, name);
    if (method && !method->function) return (Value){.kind = VALUE_UNDEFINED, .unsafe = true, .text = name};
    if (method) return builtin_bind(render, method, value);
    if (value.kind == VALUE_NAMESPACE) return dict_get(render, value.object->contents, value_string(name));
    if (value.kind == VALUE_LOOP) return loop_attribute(render, value.loop, name);
    if (value.kind == VALUE_CYCLER && str_is(name, "current"))
        return value.object->contents.items[value.object->position];
    if (value.kind == VALUE_TUPLE && value.group && str_is(name, "grouper")) return value.items[0];
    if (value.kind == VALUE_TUPLE && value.group && str_is(name, "list")) return value.items[1];
    return (Value){0};
}

Value value_attribute(Render *render, Value value, Str name) {
    Value found = value_member(render, value, name);
    if (found.kind == VALUE_ABSENT && value.kind == VALUE_DICT)
        found = dict_get(render, value, value_string(name));
    return value_or(found, value_undefined(name));
}

// Walks from the nearer end only, so that `text[-1]` and `text[:8]` do not read a long text.
static size_t offset_of(Render *render, Str text, int64_t index) {
    size_t offset = text_offset(text, index);
    render_spend(render, (index < 0 ? text.size - offset : offset) / 2);
    return offset;
}

static Value element(Render *render, Value value, int64_t index) {
    if (value_is_array(value)) {
        if (index < 0) index += (int64_t)value.count;
        if (index >= 0 && (size_t)index < value.count) return value.items[index];
    } else if (value.kind == VALUE_STRING && index < INT64_MAX) {
        size_t begin = offset_of(render, value.text, index);
        size_t end = index == -1 ? value.text.size : offset_of(render, value.text, index + 1);
        if (begin < end) return value_substring(value, str_slice(value.text, begin, end));
    }
    return (Value){0};
}

Value value_item(Render *render, Value value, Value key) {
    value_require_defined(render, value);
    Value found = {0};
    if (value.kind == VALUE_DICT) {
        found = dict_get(render, value, key);
    } else if (value_is_whole(key)) {
        found = element(render, value, key.integer);
    }
    if (found.kind != VALUE_ABSENT) return found;
    if (key.kind != VALUE_STRING) return value_undefined(STR("the element"));
    return value_or(value_member(render, value, key.text), value_undefined(key.text));
}

// An index from -1 to count - 1 when going backwards, and from 0 to count when going forwards.
static int64_t slice_bound(Render *render, Value bound, int64_t count, bool backwards, int64_t fallback) {
    if (!value_is_given(bound)) return fallback;
    int64_t index = value_as_integer(render, bound);
    if (index < 0) index += count;
    return MIN(MAX(index, -backwards), count - backwards);
}

static Value slice_array(Render *render, Value array, Value start, Value stop, int64_t step) {
    int64_t count = (int64_t)array.count;
    bool backwards = step < 0;
    int64_t begin = slice_bound(render, start, count, backwards, backwards ? count - 1 : 0);
    int64_t end = slice_bound(render, stop, count, backwards, backwards ? -1 : count);
    if (step == 1) {
        array.items += begin;
        array.count = (size_t)MAX(end - begin, 0);
        array.group = false;
        return array;
    }
    step = MIN(MAX(step, -count - 1), count + 1); // keeps the sum below from overflowing
    Value slice = value_new(render, array.kind, array.count);
    for (int64_t i = begin; backwards ? i > end : i < end; i += step)
        slice.items[slice.count++] = array.items[i];
    return slice;
}

Value value_slice(Render *render, Value value, Value start, Value stop, Value step) {
    int64_t stride = value_is_given(step) ? value_as_integer(render, step) : 1;
    if (stride == 0) render_fail(render, "a slice's step cannot be zero");
    if (value_is_array(value)) return slice_array(render, value, start, stop, stride);
    if (value.kind != VALUE_STRING) value_refuse(render, value, "a list or a string");
    Str text = value.text;
    if (stride == 1) {
        size_t begin = value_is_given(start) ? offset_of(render, text, value_as_integer(render, start)) : 0;
        size_t end =
            value_is_given(stop) ? offset_of(render, text, value_as_integer(render, stop)) : text.size;
        return value_substring(value, str_slice(text, begin, MAX(begin, end)));
    }
    Value characters = slice_array(render, value_list(render, value), start, stop, stride);
    size_t begin = render->out->size;
    for (size_t i = 0; i < characters.count; i++) render_put(render, characters.items[i].text);
    return value_take_like(render, begin, value);
}
