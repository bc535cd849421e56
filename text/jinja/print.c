// Values as text: Python's str, repr and json.dumps, and HTML's escapes.
#include <inttypes.h>
#include <math.h>

#include "text/jinja/text.h"
#include "text/jinja/value.h"

static void print_number(Render *render, Value value, Str not_a_number, Str infinity) {
    render_reserve(render, 4 * BYTES_PER_STEP);
    if (value.kind == VALUE_INTEGER) {
        buffer_printf(render->out, "%" PRId64, value.integer);
    } else if (value.digits) {
        render_put(render, str_from(value.digits));
    } else if (isfinite(value.number)) {
        json_write_double(render->out, value.number);
    } else {
        if (value.number < 0) render_put(render, STR("-"));
        render_put(render, isnan(value.number) ? not_a_number : infinity);
    }
}

static void print_quoted(Render *render, Str text) {
    bool prefers_double = str_find(text, STR("'")) >= 0 && str_find(text, STR("\"")) < 0;
    char quote = prefers_double ? '"' : '\'';
    render_put_character(render, quote);
    for (size_t at = 0; at < text.size;) {
        int32_t character = text_next(text, &at);
        if (character == quote || character == '\\') render_put(render, STR("\\"));
        if (character_is_printable(character)) {
            render_put_character(render, character);
        } else if (character == '\n' || character == '\r' || character == '\t') {
            render_put(render, character == '\n' ? STR("\\n") : character == '\r' ? STR("\\r") : STR("\\t"));
        } else {
            render_reserve(render, 4 * BYTES_PER_STEP);
            text_append_escape(render->out, character);
        }
    }
    render_put_character(render, quote);
}

static void print_items(Render *render, const char *opening, Value value, const char *closing) {
    bool is_dict = value.kind == VALUE_DICT;
    render_put(render, str_from(opening));
    for (size_t i = 0; i < (is_dict ? 2 : 1) * value.count; i++) {
        if (i > 0) render_put(render, is_dict && i % 2 ? STR(": ") : STR(", "));
        value_print_repr(render, value.items[i]);
    }
    render_put(render, str_from(closing));
}

static void print_range(Render *render, Value range) {
    // Only the items are kept, so this spells an equal range, which for a step of 1 is the same one.
    int64_t first = range.count ? range.items[0].integer : 0;
    Value step = range.count > 1 ? value_operate(render, OPERATOR_SUBTRACT, range.items[1], range.items[0])
                                 : value_integer(1);
    Value stop = range.count ? value_operate(render, OPERATOR_ADD, range.items[range.count - 1], step)
                             : value_integer(0);
    Value bounds[] = {value_integer(first), stop, step};
    print_items(render, "range(",
                (Value){.kind = VALUE_LIST, .items = bounds, .count = step.integer == 1 ? 2 : 3}, ")");
}

void value_print_repr(Render *render, Value value) {
    render_descend(render);
    switch (value.kind) {
    case VALUE_NONE:
        render_put(render, STR("None"));
        break;
    case VALUE_BOOL:
        render_put(render, value.integer ? STR("True") : STR("False"));
        break;
    case VALUE_INTEGER:
    case VALUE_FLOAT:
        print_number(render, value, STR("nan"), STR("inf"));
        break;
    case VALUE_UNDEFINED:
        render_put(render, STR("Undefined"));
        break;
    case VALUE_STRING:
        if (value.markup) render_put(render, STR("Markup("));
        print_quoted(render, value.text);
        if (value.markup) render_put(render, STR(")"));
        break;
    case VALUE_LIST:
        print_items(render, "[", value, "]");
        break;
    case VALUE_TUPLE:
        print_items(render, "(", value, value.count == 1 ? ",)" : ")");
        break;
    case VALUE_RANGE:
        print_range(render, value);
        break;
    case VALUE_KEYS:
    case VALUE_VALUES:
    case VALUE_ITEMS:
        render_put(render, str_from(value_type_name(value)));
        print_items(render, "([", value, "])");
        break;
    case VALUE_DICT:
        print_items(render, "{", value, "}");
        break;
    case VALUE_NAMESPACE:
        print_items(render, "<Namespace {", value.object->contents, "}>");
        break;
    default: // Python prints an address here, which nobody can match
        render_reserve(render, BYTES_PER_STEP);
        buffer_printf(render->out, "<%s>", value_type_name(value));
    }
    render_ascend(render);
}

void value_print(Render *render, Value value) {
    if (value.kind == VALUE_STRING) {
        render_put(render, value.text);
    } else if (value.kind != VALUE_UNDEFINED) {
        value_print_repr(render, value);
    }
}

Value value_to_repr(Render *render, Value value) {
    size_t start = render->out->size;
    value_print_repr(render, value);
    return value_take_output(render, start);
}

Value value_to_string(Render *render, Value value) {
    if (value.kind == VALUE_STRING) return value;
    return value.kind == VALUE_UNDEFINED ? value_string(STR("")) : value_to_repr(render, value);
}

Value value_escape(Render *render, Value value) {
    static const char *const entities[128] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['\''] = "&#39;", ['"'] = "&#34;"};
    if (value.markup) return value;
    Str text = value_to_string(render, value).text;
    size_t start = render->out->size;
    for (size_t at = 0; at < text.size; at++) {
        unsigned char byte = (unsigned char)text.data[at];
        render_put(render,
                   byte < 128 && entities[byte] ? str_from(entities[byte]) : str_slice(text, at, at + 1));
    }
    return value_marked(value_take_output(render, start), true);
}

static void print_json_string(Render *render, Str text, const JsonStyle *style) {
    size_t start = render->out->size;
    render_reserve(render, text.size);
    json_write_string(render->out, text);
    if (!style->ensure_ascii) return;
    text = value_take_output(render, start).text;
    for (size_t at = 0; at < text.size;) {
        int32_t character = text_next(text, &at);
        render_reserve(render, 1);
        if (character < 0x7f) {
            buffer_append_char(render->out, (char)character);
        } else if (character <= 0xffff) {
            buffer_printf(render->out, "\\u%04x", character);
        } else {
            buffer_printf(render->out, "\\u%04x\\u%04x", 0xd7c0 + (character >> 10),
                          0xdc00 + (character & 0x3ff));
        }
    }
}

static void print_json_key(Render *render, Value key, const JsonStyle *style) {
    if (key.kind == VALUE_TUPLE) value_refuse(render, key, "a key that JSON can hold");
    if (key.kind != VALUE_STRING) render_put(render, STR("\""));
    value_print_json(render, key, style, 0);
    if (key.kind != VALUE_STRING) render_put(render, STR("\""));
    render_put(render, style->key_separator);
}

static void break_line(Render *render, const JsonStyle *style, int level) {
    if (!style->multiline) return;
    render_put(render, STR("\n"));
    render_put_repeated(render, style->indent, level);
}

static void print_json_items(Render *render, Value value, const JsonStyle *style, int level) {
    bool is_dict = value.kind == VALUE_DICT, sorted = is_dict && style->sort_keys;
    if (sorted)
        value = value_sort(render, dict_view(render, value, VALUE_ITEMS),
                           dict_view(render, value, VALUE_KEYS), false);
    render_put(render, is_dict ? STR("{") : STR("["));
    for (size_t i = 0; i < value.count; i++) {
        if (i > 0) render_put(render, style->item_separator);
        break_line(render, style, level + 1);
        const Value *item = sorted ? value.items[i].items : &value.items[is_dict ? 2 * i : i];
        if (is_dict) print_json_key(render, *item++, style);
        value_print_json(render, *item, style, level + 1);
    }
    if (value.count > 0) break_line(render, style, level);
    render_put(render, is_dict ? STR("}") : STR("]"));
}

void value_print_json(Render *render, Value value, const JsonStyle *style, int level) {
    render_descend(render);
    if (value.kind == VALUE_STRING) {
        print_json_string(render, value.text, style);
    } else if (value.kind == VALUE_NONE) {
        render_put(render, STR("null"));
    } else if (value.kind == VALUE_BOOL) {
        render_put(render, value.integer ? STR("true") : STR("false"));
    } else if (value_is_number(value)) {
        print_number(render, value, STR("NaN"), STR("Infinity"));
    } else if (value.kind == VALUE_LIST || value.kind == VALUE_TUPLE || value.kind == VALUE_DICT) {
        print_json_items(render, value, style, level);
    } else {
        value_refuse(render, value, "something that JSON can hold");
    }
    render_ascend(render);
}
