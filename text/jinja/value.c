// Making, converting and iterating values.
#include "text/jinja/value.h"

#include <math.h>

#include "base/numbers.h"
#include "text/jinja/text.h"

const char *value_type_name(Value value) {
    static const char *const names[] = {
        [VALUE_ABSENT] = "nothing",      [VALUE_NONE] = "NoneType",    [VALUE_BOOL] = "bool",
        [VALUE_INTEGER] = "int",         [VALUE_FLOAT] = "float",      [VALUE_UNDEFINED] = "Undefined",
        [VALUE_STRING] = "str",          [VALUE_LIST] = "list",        [VALUE_TUPLE] = "tuple",
        [VALUE_RANGE] = "range",         [VALUE_KEYS] = "dict_keys",   [VALUE_VALUES] = "dict_values",
        [VALUE_ITEMS] = "dict_items",    [VALUE_DICT] = "dict",        [VALUE_GENERATOR] = "generator",
        [VALUE_NAMESPACE] = "Namespace", [VALUE_CYCLER] = "Cycler",    [VALUE_LOOP] = "LoopContext",
        [VALUE_MACRO] = "Macro",         [VALUE_FUNCTION] = "function"};
    return names[value.kind];
}

void value_refuse(Render *render, Value value, const char *wanted) {
    if (value.unsafe)
        render_fail(render, "'%.*s' is not allowed: values are immutable", STR_ARGS(value.text));
    if (value.kind == VALUE_UNDEFINED) render_fail(render, "'%.*s' is undefined", STR_ARGS(value.text));
    render_fail(render, "expected %s, not %s", wanted, value_type_name(value));
}

void value_require_defined(Render *render, Value value) {
    if (value.kind == VALUE_UNDEFINED) value_refuse(render, value, "a defined value");
}

int64_t value_as_integer(Render *render, Value value) {
    if (!value_is_whole(value)) value_refuse(render, value, "an integer");
    return value.integer;
}

double value_as_number(Render *render, Value value) {
    if (!value_is_number(value)) value_refuse(render, value, "a number");
    return value.kind == VALUE_FLOAT ? value.number : (double)value.integer;
}

Str value_as_text(Render *render, Value value) {
    if (value.kind != VALUE_STRING) value_refuse(render, value, "a string");
    return value.text;
}

int64_t value_truncate(Render *render, double number) {
    if (!(fabs(number) < 0x1p63)) render_fail(render, "%g does not fit an integer of 64 bits", number);
    return (int64_t)number;
}

static Value lasting(Value value) {
    value.lasting = true;
    return value;
}

Value value_from_json(Render *render, const Json *json) {
    render_earn(render, STEPS_FOR_A_VALUE + STEPS_FOR_A_BYTE * (json->key.size + json_string(json).size));
    if (json->type == JSON_NULL) return value_none();
    if (json->type == JSON_BOOL) return value_bool(json->boolean);
    if (json->type == JSON_INTEGER) return value_integer(json->integer);
    if (json->type == JSON_FLOAT)
        return (Value){.kind = VALUE_FLOAT, .number = json->number, .digits = json->digits};
    if (json->type == JSON_STRING) return lasting(value_string(json->string));
    Value value = value_new(render, json->type == JSON_OBJECT ? VALUE_DICT : VALUE_LIST, json->count);
    value.count = json->count;
    Value *next = value.items;
    JSON_FOR_EACH (item, json) {
        if (value.kind == VALUE_DICT) *next++ = lasting(value_string(item->key));
        *next++ = value_from_json(render, item);
    }
    return lasting(value);
}

Value value_new(Render *render, ValueKind kind, size_t capacity) {
    size_t item_size = (kind == VALUE_DICT ? 2 : 1) * sizeof(Value);
    return (Value){.kind = kind, .items = render_allocate(render, capacity, item_size)};
}

Value value_pair(Render *render, Value first, Value second) {
    Value pair = value_new(render, VALUE_TUPLE, 2);
    pair.items[pair.count++] = first;
    pair.items[pair.count++] = second;
    return pair;
}

Value value_object(Render *render, ValueKind kind, Value contents) {
    size_t age = render_age(render);
    return (Value){.kind = kind, .object = RENDER_NEW(render, Object, .contents = contents, .age = age)};
}

Value value_take_output(Render *render, size_t start) {
    Str written = str_after(buffer_str(render->out), start);
    char *copy = memcpy(render_allocate(render, written.size, 1), written.data, written.size);
    buffer_truncate(render->out, start);
    return value_string((Str){copy, written.size});
}

Value value_take_like(Render *render, size_t start, Value model) {
    return value_marked(value_take_output(render, start), model.markup);
}

// Values share the bytes from `begin` to `end`. One that touches either edge may grow outwards in
// place, since no other value can see what lies there.
typedef struct Room {
    char *begin, *end, *limit;
    char bytes[];
} Room;

static Str bytes_of(Value value) {
    return value.kind == VALUE_STRING ? value.text
                                      : (Str){(const char *)value.items, value.count * sizeof(Value)};
}

// Returns the room that holds both, and where they start.
static Room *place_together(Render *render, Value left, Value right, char **start) {
    Str head = bytes_of(left), tail = bytes_of(right);
    Room *room = left.room;
    if (room && room->end == head.data + head.size && (size_t)(room->limit - room->end) >= tail.size) {
        *start = room->end - head.size;
        room->end = mempcpy(room->end, tail.data, tail.size);
        return room;
    }
    room = right.room;
    if (room && room->begin == tail.data && (size_t)(room->begin - room->bytes) >= head.size) {
        *start = room->begin = memcpy(room->begin - head.size, head.data, head.size);
        return room;
    }
    size_t size = head.size + tail.size, spare = ROUND_UP(size / 2, sizeof(Value));
    room = render_allocate(render, 1, sizeof *room + size + 2 * spare);
    *start = room->begin = room->bytes + spare;
    room->end = mempcpy(mempcpy(room->begin, head.data, head.size), tail.data, tail.size);
    room->limit = room->end + spare;
    return room;
}

Value value_concatenate(Render *render, Value left, Value right) {
    if (bytes_of(right).size == 0) return left;
    if (bytes_of(left).size == 0) return right;
    char *start;
    Value both = {.kind = left.kind, .room = place_together(render, left, right, &start)};
    if (left.kind == VALUE_STRING) {
        both.text = (Str){start, left.text.size + right.text.size};
    } else {
        both.items = (Value *)start;
        both.count = left.count + right.count;
    }
    return both;
}

void value_append(Render *render, Value *list, Value item) {
    Value *place = list->count ? &item : RENDER_NEW(render, Value, 0);
    *place = item;
    *list = value_concatenate(render, *list, (Value){.kind = list->kind, .items = place, .count = 1});
}

Value value_take_first(Value *list) {
    if (list->count == 0) return (Value){0};
    list->count--;
    return *list->items++;
}

Value *dict_find(Render *render, Value dict, Value key) {
    for (size_t i = 0; i < dict.count; i++) {
        if (value_equal(render, dict.items[2 * i], key)) return &dict.items[2 * i + 1];
    }
    return NULL;
}

Value dict_get(Render *render, Value dict, Value key) {
    const Value *found = dict_find(render, dict, key);
    return found ? *found : (Value){0};
}

void dict_put(Render *render, Value *dict, Value key, Value value) {
    value_require_hashable(render, key);
    Value *place = dict_find(render, *dict, key);
    if (!place) {
        dict->items[2 * dict->count] = key;
        place = &dict->items[2 * dict->count++ + 1];
    }
    *place = value;
}

Value dict_merge(Render *render, Value dict, Value changes) {
    Value merged = value_new(render, VALUE_DICT, dict.count + changes.count);
    merged.count = dict.count;
    copy_items(merged.items, dict.items, 2 * dict.count, sizeof(Value));
    for (size_t i = 0; i < changes.count; i++)
        dict_put(render, &merged, changes.items[2 * i], changes.items[2 * i + 1]);
    return merged;
}

Value dict_with(Render *render, Value dict, Str name, Value value) {
    Value pair[] = {value_string(name), value};
    return dict_merge(render, dict, (Value){VALUE_DICT, .items = pair, .count = 1});
}

Value dict_view(Render *render, Value dict, ValueKind kind) {
    if (dict.kind != VALUE_DICT) value_refuse(render, dict, "a mapping");
    Value view = value_new(render, kind, dict.count);
    for (const Value *pair = dict.items; view.count < dict.count; pair += 2) {
        view.items[view.count++] =
            kind == VALUE_ITEMS ? value_pair(render, pair[0], pair[1]) : pair[kind == VALUE_VALUES];
    }
    return view;
}

bool value_is_true(Value value) {
    if (value_is_whole(value)) return value.integer != 0;
    if (value.kind == VALUE_FLOAT) return value.number != 0;
    if (value.kind == VALUE_STRING) return value.text.size > 0;
    if (value_has_count(value)) return value.count > 0;
    return value_is_given(value) && value.kind != VALUE_UNDEFINED;
}

size_t value_length(Render *render, Value value) {
    if (value.kind == VALUE_UNDEFINED) return 0;
    if (value_has_count(value)) return value.count;
    if (value.kind != VALUE_STRING) value_refuse(render, value, "something with a length");
    render_spend(render, value.text.size / BYTES_PER_STEP);
    return utf8_length(value.text);
}

static Value characters_of(Render *render, Str text) {
    Value list = value_new(render, VALUE_LIST, text.size);
    for (size_t at = 0, begin = 0; at < text.size; begin = at) {
        text_next(text, &at);
        list.items[list.count++] = value_string(str_slice(text, begin, at));
    }
    return list;
}

Value value_list(Render *render, Value value) {
    if (!value_is_iterable(value)) value_refuse(render, value, "something iterable");
    if (value.kind == VALUE_UNDEFINED) return value_new(render, VALUE_LIST, 0);
    if (value.kind == VALUE_STRING) return characters_of(render, value.text);
    if (value.kind == VALUE_DICT) value = dict_view(render, value, VALUE_KEYS);
    if (value.kind == VALUE_GENERATOR) {
        Object *generator = value.object;
        value = generator->contents;
        value.items += generator->position;
        value.count -= generator->position;
        generator->position += value.count;
    }
    value.kind = VALUE_LIST;
    return value;
}
