// Python's two kinds of string formatting. Both read a field into one Layout.
#include <ctype.h>
#include <inttypes.h>
#include <math.h>

#include "base/numbers.h"
#include "text/jinja/text.h"
#include "text/jinja/value.h"

enum { MAX_PRECISION = 1000 }; // of a number

typedef struct {
    Str fill;
    char align;     // < > ^, or = for padding after the sign; 0 for the type's own
    char sign;      // + or a space, before numbers that have no minus
    char separator; // of thousands
    char type;
    bool alternate, escape;
    int64_t width, precision; // the precision is negative if not given
} Layout;

// Consumes and returns the next byte if it is one of `choices`; else 0.
static char take(Str *rest, const char *choices) {
    if (rest->size == 0 || !rest->data[0] || !strchr(choices, rest->data[0])) return 0;
    *rest = str_after(*rest, 1);
    return rest->data[-1];
}

static int64_t take_number(Str *rest) {
    int64_t number = 0;
    for (char digit; (digit = take(rest, "0123456789"));)
        number = MIN(10 * number + (digit - '0'), INT32_MAX);
    return number;
}

static Str take_until(Str *rest, const char *ends) {
    Str taken = {rest->data, 0};
    while (taken.size < rest->size && !(rest->data[taken.size] && strchr(ends, rest->data[taken.size])))
        taken.size++;
    *rest = str_after(*rest, taken.size);
    return taken;
}

static void put_padded(Render *render, const Layout *layout, Str prefix, Value body, char usual_align) {
    int align = layout->align ? layout->align : usual_align;
    int64_t padding = MAX(layout->width - (int64_t)(prefix.size + value_length(render, body)), 0);
    int64_t before = align == '<' ? 0 : align == '^' ? padding / 2 : padding;
    if (align == '=') render_put(render, prefix);
    render_put_repeated(render, layout->fill, before);
    if (align != '=') render_put(render, prefix);
    value_print(render, layout->escape ? value_escape(render, body) : body);
    render_put_repeated(render, layout->fill, padding - before);
}

static void put_string(Render *render, const Layout *layout, Value string) {
    if (layout->precision >= 0)
        string = value_slice(render, string, value_none(), value_integer(layout->precision), value_none());
    put_padded(render, layout, STR(""), string, '<');
}

static void put_integer_digits(Render *render, const Layout *layout, int64_t integer) {
    uint64_t base = layout->type == 'd' ? 10 : layout->type == 'o' ? 8 : layout->type == 'b' ? 2 : 16;
    const char *alphabet = layout->type == 'X' ? "0123456789ABCDEF" : "0123456789abcdef";
    char digits[64];
    size_t size = 0;
    for (uint64_t rest = integer < 0 ? -(uint64_t)integer : (uint64_t)integer; rest || !size; rest /= base) {
        digits[sizeof digits - ++size] = alphabet[rest % base];
    }
    render_put_repeated(render, STR("0"), layout->precision - (int64_t)size);
    render_put(render, (Str){digits + sizeof digits - size, size});
}

static void put_float_digits(Render *render, const Layout *layout, double magnitude) {
    int precision = layout->precision < 0 ? 6 : (int)layout->precision;
    size_t start = render->out->size;
    render_reserve(render, (size_t)precision * BYTES_PER_STEP);
    if (layout->type == '%') {
        buffer_printf(render->out, "%.*f%%", precision, 100 * magnitude);
    } else if (layout->type) {
        buffer_printf(render->out, (char[]){'%', layout->alternate ? '#' : '-', '.', '*', layout->type, 0},
                      precision, magnitude);
    } else if (layout->precision < 0) {
        value_print(render, value_float(magnitude));
    } else {
        buffer_printf(render->out, "%.*g", precision, magnitude);
        if (!strpbrk(render->out->data + start, ".en")) render_put(render, STR(".0"));
    }
}

static Value separate_thousands(Render *render, Str digits, char separator) {
    size_t start = render->out->size, whole = 0;
    while (whole < digits.size && isdigit((unsigned char)digits.data[whole])) whole++;
    for (size_t i = 0; i < digits.size; i++) {
        if (i > 0 && i < whole && (whole - i) % 3 == 0) render_put_character(render, separator);
        render_put_character(render, digits.data[i]);
    }
    return value_take_output(render, start);
}

static void put_number(Render *render, const Layout *layout, Value value) {
    if (layout->precision > MAX_PRECISION) render_fail(render, "a precision above %d", MAX_PRECISION);
    double number = value_as_number(render, value);
    bool whole = layout->type && strchr("dxXob", layout->type);
    size_t start = render->out->size;
    if (whole) {
        put_integer_digits(render, layout, value_as_integer(render, value));
    } else {
        put_float_digits(render, layout, fabs(number));
    }
    Value digits = value_take_output(render, start);
    if (layout->separator) digits = separate_thousands(render, digits.text, layout->separator);

    char prefix[] = {signbit(number) && !isnan(number) ? '-' : layout->sign, '0', layout->type};
    size_t prefix_end = whole && layout->alternate && layout->type != 'd' ? 3 : 1;
    put_padded(render, layout, str_slice((Str){prefix, 3}, prefix[0] ? 0 : 1, prefix_end), digits, '>');
}

// `unused` is the tuple of arguments that no field has taken yet.
static Value next_argument(Render *render, Value *unused) {
    if (unused->count == 0) render_fail(render, "not enough arguments for the format");
    return value_take_first(unused);
}

static int64_t take_percent_size(Render *render, Str *rest, Value *unused) {
    if (!take(rest, "*")) return take_number(rest);
    int64_t size = value_as_integer(render, next_argument(render, unused));
    return MIN(MAX(size, -INT32_MAX), INT32_MAX);
}

// [flags][width][.precision]type
static Layout take_percent_layout(Render *render, Str *rest, Value *unused) {
    Layout layout = {.fill = STR(" "), .align = '>', .precision = -1};
    bool zeros = false;
    for (char flag; (flag = take(rest, "-+ #0"));) {
        if (flag == '-') layout.align = '<';
        if (flag == '+' || (flag == ' ' && !layout.sign)) layout.sign = flag;
        layout.alternate |= flag == '#';
        zeros |= flag == '0';
    }
    layout.width = take_percent_size(render, rest, unused);
    if (layout.width < 0) layout.align = '<';
    layout.width = imaxabs(layout.width);
    if (take(rest, ".")) layout.precision = take_percent_size(render, rest, unused);
    layout.type = take(rest, "srcdiuxXoeEfFgG");
    if (!layout.type) render_fail(render, "a format has an unsupported conversion after %%");
    if (strchr("iu", layout.type)) layout.type = 'd';
    if (zeros && layout.align == '>' && !strchr("src", layout.type)) {
        layout.align = '=';
        layout.fill = STR("0");
    }
    return layout;
}

static Value to_character(Render *render, Value value) {
    if (value.kind == VALUE_STRING && value_length(render, value) == 1) return value;
    int64_t code = value_as_integer(render, value);
    if (code < 0 || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff))
        render_fail(render, "%" PRId64 " is not a character", code);
    size_t start = render->out->size;
    render_put_character(render, (int32_t)code);
    return value_take_output(render, start);
}

static void put_percent_field(Render *render, const Layout *layout, Value value) {
    if (layout->type == 's') {
        put_string(render, layout, value_to_string(render, value));
    } else if (layout->type == 'r') {
        put_string(render, layout, value_to_repr(render, value));
    } else if (layout->type == 'c') {
        put_string(render, layout, to_character(render, value));
    } else if (layout->type == 'd' && value.kind == VALUE_FLOAT) {
        put_number(render, layout, value_integer(value_truncate(render, value.number)));
    } else {
        put_number(render, layout, value);
    }
}

static Value named_argument(Render *render, Value dict, Str name) {
    if (dict.kind != VALUE_DICT) value_refuse(render, dict, "a mapping");
    const Value *found = dict_find(render, dict, value_string(name));
    if (!found) render_fail(render, "the format has no argument '%.*s'", STR_ARGS(name));
    return *found;
}

Value value_format_percent(Render *render, Value format, Value arguments) {
    render_spend(render, format.text.size);
    Value unused = arguments.kind == VALUE_TUPLE ? arguments : (Value){.items = &arguments, .count = 1};
    size_t start = render->out->size;
    Str rest = format.text;
    for (render_put(render, take_until(&rest, "%")); take(&rest, "%");
         render_put(render, take_until(&rest, "%"))) {
        if (take(&rest, "%")) {
            render_put(render, STR("%"));
            continue;
        }
        Value named = {0};
        if (take(&rest, "(")) {
            named = named_argument(render, arguments, take_until(&rest, ")"));
            take(&rest, ")");
        }
        Layout layout = take_percent_layout(render, &rest, &unused);
        layout.escape = format.markup;
        put_percent_field(render, &layout,
                          named.kind == VALUE_ABSENT ? next_argument(render, &unused) : named);
    }
    // Python lets anything with items go unused, as it could have been meant as a mapping.
    bool may_go_unused =
        arguments.kind == VALUE_DICT || arguments.kind == VALUE_LIST || arguments.kind == VALUE_UNDEFINED;
    if (unused.count > 0 && !may_go_unused) render_fail(render, "too many arguments for the format");
    return value_take_like(render, start, format);
}

// [[fill]align][sign][#][0][width][separator][.precision][type]
static Layout read_brace_layout(Render *render, Str rest, bool is_string) {
    render_spend(render, rest.size); // its own fields may have made it long
    Layout layout = {.fill = STR(" "), .precision = -1};
    Str after_fill = str_after(rest, text_offset(rest, 1));
    layout.align = take(&after_fill, "<>^=");
    bool has_fill = layout.align != 0;
    if (has_fill) {
        layout.fill = str_slice(rest, 0, text_offset(rest, 1));
        rest = after_fill;
    } else {
        layout.align = take(&rest, "<>^=");
    }
    if (!take(&rest, "-")) layout.sign = take(&rest, "+ ");
    layout.alternate = take(&rest, "#");
    if (take(&rest, "0") && !has_fill) {
        layout.fill = STR("0");
        if (!layout.align && !is_string) layout.align = '=';
    }
    layout.width = take_number(&rest);
    layout.separator = take(&rest, ",_");
    if (take(&rest, ".")) layout.precision = take_number(&rest);
    layout.type = take(&rest, is_string ? "s" : layout.separator ? "deEfFgG%" : "dxXobeEfFgG%");
    if (rest.size > 0) render_fail(render, "a format has the unsupported part '%.*s'", STR_ARGS(rest));
    return layout;
}

typedef struct {
    Value positional, keywords;
    Value unused;
} BraceArguments;

static bool starts_with_digit(Str text) {
    return take(&text, "0123456789");
}

// A name or a number or nothing, then any attributes and items.
static Value take_field_value(Render *render, Str *rest, BraceArguments *arguments) {
    Str name = take_until(rest, ".[!:}");
    Value value;
    if (name.size == 0) {
        value = next_argument(render, &arguments->unused);
    } else if (starts_with_digit(name)) {
        Value from_there = value_slice(render, arguments->positional, value_integer(take_number(&name)),
                                       value_none(), value_none());
        value = next_argument(render, &from_there);
    } else {
        value = named_argument(render, arguments->keywords, name);
    }
    for (char access; (access = take(rest, ".["));) {
        name = take_until(rest, access == '.' ? ".[!:}" : "]");
        take(rest, "]");
        Value key = starts_with_digit(name) ? value_integer(take_number(&name)) : value_string(name);
        value = access == '.' ? value_attribute(render, value, name) : value_item(render, value, key);
    }
    if (!take(rest, "!")) return value;
    if (take(rest, "r")) return value_to_repr(render, value);
    if (!take(rest, "s")) render_fail(render, "a format has an unsupported conversion after !");
    return value_to_string(render, value);
}

static void take_closing_brace(Render *render, Str *rest) {
    if (!take(rest, "}")) render_fail(render, "a format has a single brace; write two");
}

// A layout may hold fields of its own, as in {:>{width}}.
static Str take_layout_text(Render *render, Str *rest, BraceArguments *arguments) {
    size_t start = render->out->size;
    for (render_put(render, take_until(rest, "{}")); take(rest, "{");
         render_put(render, take_until(rest, "{}"))) {
        value_print(render, take_field_value(render, rest, arguments));
        take_closing_brace(render, rest);
    }
    return value_take_output(render, start).text;
}

static void put_brace_field(Render *render, Str *rest, BraceArguments *arguments, bool escape) {
    Value value = take_field_value(render, rest, arguments);
    Str layout_text = take(rest, ":") ? take_layout_text(render, rest, arguments) : STR("");
    take_closing_brace(render, rest);
    if (layout_text.size == 0) value = value_to_string(render, value);
    Layout layout = read_brace_layout(render, layout_text, value.kind == VALUE_STRING);
    layout.escape = escape;
    if (!layout.type && value_is_whole(value)) layout.type = 'd';
    (value.kind == VALUE_STRING ? put_string : put_number)(render, &layout, value);
}

Value value_format_braces(Render *render, Value format, Value positional, Value keywords) {
    render_spend(render, format.text.size);
    BraceArguments arguments = {positional, keywords, positional};
    size_t start = render->out->size;
    for (Str rest = format.text; rest.size > 0;) {
        render_put(render, take_until(&rest, "{}"));
        char brace = take(&rest, "{}");
        if (brace == '}') {
            take_closing_brace(render, &rest);
            render_put(render, STR("}"));
        } else if (brace && take(&rest, "{")) {
            render_put(render, STR("{"));
        } else if (brace) {
            put_brace_field(render, &rest, &arguments, format.markup);
        }
    }
    return value_take_like(render, start, format);
}
