// The filters that work on one value.
#include <ctype.h>
#include <errno.h>
#include <math.h>

#include "base/numbers.h"
#include "text/jinja/builtins.h"
#include "text/jinja/text.h"

static Value plain_string(Render *render, Value value) {
    return value_marked(value_to_string(render, value), false);
}

static Value to_string(Render *render, const Call *call) {
    Value string = value_to_string(render, call->self);
    return value_marked(string, string.markup || call->variant);
}

static Value escape(Render *render, const Call *call) {
    return value_escape(render, call->variant ? plain_string(render, call->self) : call->self);
}

static Value or_default(Render *render, const Call *call) {
    (void)render;
    bool lacking =
        call->self.kind == VALUE_UNDEFINED || (value_is_true(call->at[1]) && !value_is_true(call->self));
    return lacking ? value_or(call->at[0], value_string(STR(""))) : call->self;
}

static Value attribute(Render *render, const Call *call) {
    Str name = value_as_text(render, call->at[0]);
    return value_or(value_member(render, call->self, name), value_undefined(name));
}

// A string as it is, or so many spaces.
static Value indentation(Render *render, Value width) {
    return width.kind == VALUE_STRING
               ? width
               : value_operate(render, OPERATOR_MULTIPLY, value_string(STR(" ")), width);
}

// transformers' own, which is json.dumps.
static Value to_json(Render *render, const Call *call) {
    JsonStyle style = {.ensure_ascii = value_is_true(call->at[0]),
                       .multiline = value_is_given(call->at[1]),
                       .sort_keys = value_is_true(call->at[3]),
                       .key_separator = STR(": ")};
    style.item_separator = style.multiline ? STR(",") : STR(", ");
    if (style.multiline) style.indent = indentation(render, call->at[1]).text;
    if (value_is_given(call->at[2])) {
        Value separators = value_list(render, call->at[2]);
        if (separators.count != 2)
            render_fail(render, "tojson takes two separators, not %zu", separators.count);
        style.item_separator = value_as_text(render, separators.items[0]);
        style.key_separator = value_as_text(render, separators.items[1]);
    }
    size_t start = render->out->size;
    value_print_json(render, call->self, &style, 0);
    return value_take_output(render, start);
}

static Value replace(Render *render, const Call *call) {
    Call strings = {.self = plain_string(render, call->self),
                    .at = {value_to_string(render, call->at[0]), value_to_string(render, call->at[1])}};
    if (value_is_given(call->at[2])) strings.at[2] = call->at[2];
    return string_replace(render, &strings);
}

static Value format(Render *render, const Call *call) {
    Value positional = call->arguments.positional, keywords = call->arguments.keywords;
    if (positional.count > 0 && keywords.count > 0)
        render_fail(render, "format takes arguments with names or without, not both");
    return value_format_percent(render, value_to_string(render, call->self),
                                keywords.count > 0 ? keywords : positional);
}

static Value indent(Render *render, const Call *call) {
    Str prefix = indentation(render, value_or(call->at[0], value_integer(4))).text;
    Value lines =
        string_lines(render, value_operate(render, OPERATOR_ADD, call->self, value_string(STR("\n"))), false);
    size_t start = render->out->size;
    for (size_t i = 0; i < lines.count; i++) {
        Str line = lines.items[i].text;
        if (i > 0) render_put(render, STR("\n"));
        if (i == 0 ? value_is_true(call->at[1]) : line.size > 0 || value_is_true(call->at[2]))
            render_put(render, prefix);
        render_put(render, line);
    }
    return value_take_like(render, start, call->self);
}

static Value shorten(Render *render, const Call *call) {
    int64_t length = value_as_integer(render, value_or(call->at[0], value_integer(255)));
    int64_t leeway = value_is_given(call->at[3]) ? value_as_integer(render, call->at[3]) : 5;
    Value end = value_or(call->at[2], value_string(STR("...")));
    int64_t end_length = (int64_t)value_length(render, end);
    if (length < end_length || leeway < 0) render_fail(render, "truncate's length or leeway is too small");
    if ((int64_t)value_length(render, call->self) - length <= leeway) return call->self;
    Value kept =
        value_slice(render, call->self, value_none(), value_integer(length - end_length), value_none());
    if (!value_is_true(call->at[1]) && value_as_text(render, kept).size > 0) {
        const char *space = memrchr(kept.text.data, ' ', kept.text.size);
        if (space) kept.text.size = (size_t)(space - kept.text.data);
    }
    return value_operate(render, OPERATOR_ADD, kept, end);
}

static Value count_words(Render *render, const Call *call) {
    Str text = value_to_string(render, call->self).text;
    render_spend(render, text.size);
    int64_t count = 0;
    bool was_in_word = false;
    for (size_t at = 0; at < text.size;) {
        int32_t character = text_next(text, &at);
        bool in_word = character == '_' || character_is_alphanumeric(character);
        count += in_word && !was_in_word;
        was_in_word = in_word;
    }
    return value_integer(count);
}

// The text of a number for strtod and strtoll: no spaces, no underscores between digits, and a final NUL.
static Str number_text(Render *render, Str text) {
    render_spend(render, text.size);
    text = text_strip(text, SIDE_BOTH, NULL);
    char *clean = render_allocate(render, text.size + 1, 1);
    size_t size = 0;
    for (size_t at = 0; at < text.size; at++) {
        bool between_digits = at > 0 && at + 1 < text.size && isdigit((unsigned char)text.data[at - 1]) &&
                              isdigit((unsigned char)text.data[at + 1]);
        if (text.data[at] != '_' || !between_digits) clean[size++] = text.data[at];
    }
    clean[size] = '\0';
    return (Str){clean, size};
}

static bool read_float(Render *render, Value value, double *number) {
    if (value.kind == VALUE_UNDEFINED || value_is_number(value)) {
        *number = value_as_number(render, value);
        return true;
    }
    if (value.kind != VALUE_STRING) return false;
    Str text = number_text(render, value.text);
    char *end;
    *number = strtod(text.data, &end);
    return text.size > 0 && end == text.data + text.size &&
           !strpbrk(text.data, "xX("); // forms that only C has
}

static Value to_float(Render *render, const Call *call) {
    double number;
    return read_float(render, call->self, &number) ? value_float(number)
                                                   : value_or(call->at[0], value_float(0));
}

static Value to_integer(Render *render, const Call *call) {
    if (value_is_whole(call->self)) return value_integer(call->self.integer);
    int64_t base = value_as_integer(render, value_or(call->at[1], value_integer(10)));
    if (call->self.kind == VALUE_STRING && base >= 0 && base != 1 && base <= 36) {
        Str text = number_text(render, call->self.text);
        if ((base == 2 && str_starts_with(text, STR("0b"))) ||
            (base == 8 && str_starts_with(text, STR("0o"))))
            text = str_after(text, 2);
        char *end;
        errno = 0;
        int64_t integer = strtoll(text.data, &end, (int)base);
        if (text.size > 0 && end == text.data + text.size && !errno) return value_integer(integer);
    }
    double number;
    if (read_float(render, call->self, &number) && isfinite(number))
        return value_integer(value_truncate(render, number));
    return value_or(call->at[0], value_integer(0));
}

static Value absolute(Render *render, const Call *call) {
    bool negative = signbit(value_as_number(render, call->self));
    return value_operate(render, OPERATOR_MULTIPLY, call->self, value_integer(negative ? -1 : 1));
}

static Value round_number(Render *render, const Call *call) {
    double number = value_as_number(render, call->self);
    int64_t digits = value_as_integer(render, value_or(call->at[0], value_integer(0)));
    Str method = value_as_text(render, value_or(call->at[1], value_string(STR("common"))));
    double scale = pow(10, (double)digits);
    // Python passes through an integer here, which has no negative zero.
    if (str_is(method, "ceil")) return value_float((ceil(number * scale) + 0.0) / scale);
    if (str_is(method, "floor")) return value_float((floor(number * scale) + 0.0) / scale);
    if (!str_is(method, "common")) render_fail(render, "round's method must be common, ceil or floor");
    if (digits < 0) {
        double unit = pow(10, -(double)digits), rounded = nearbyint(number / unit) * unit;
        return value_is_whole(call->self) ? value_integer(value_truncate(render, rounded))
                                          : value_float(rounded);
    }
    if (value_is_whole(call->self)) return value_integer(call->self.integer);
    // Through decimal digits, because scaling would round twice.
    Value arguments = value_pair(render, value_integer(MIN(digits, 400)), call->self);
    read_float(render, value_format_percent(render, value_string(STR("%.*f")), arguments), &number);
    return value_float(number);
}

const Builtin builtin_filters[] = {
    {"tojson", to_json, "ensure_ascii? indent? separators? sort_keys?", 0},
    {"default", or_default, "default_value? boolean?", 0},
    {"d", or_default, "default_value? boolean?", 0},
    {"attr", attribute, "name", 0},
    {"string", to_string, "", false},
    {"safe", to_string, "", true},
    {"escape", escape, "", false},
    {"e", escape, "", false},
    {"forceescape", escape, "", true},
    {"trim", string_strip, "chars?", SIDE_BOTH},
    {"lower", string_change_case, "", CASE_LOWER},
    {"upper", string_change_case, "", CASE_UPPER},
    {"capitalize", string_change_case, "", CASE_CAPITALIZE},
    {"title", string_change_case, "", CASE_TITLE_WORDS},
    {"center", string_pad, "width?", SIDE_BOTH},
    {"replace", replace, "old new count?", 0},
    {"format", format, "*", 0},
    {"indent", indent, "width? first? blank?", 0},
    {"truncate", shorten, "length? killwords? end? leeway?", 0},
    {"wordcount", count_words, "", 0},
    {"int", to_integer, "default? base?", 0},
    {"float", to_float, "default?", 0},
    {"abs", absolute, "", 0},
    {"round", round_number, "precision? method?", 0},
    {0},
};
