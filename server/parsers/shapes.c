#include "server/parsers/shapes.h"

#include "base/json_values.h"
#include "server/parsers/machine.h"

// A reply is: open, a call, any number of (between, a call), close. A call is: before_name, the name,
// after_name, the arguments, after_arguments.
typedef struct {
    const char *open, *before_name, *after_name, *after_arguments;
    const char *between; // NULL if the model's template takes only one call a turn
    const char *close;
    bool quotes_name;
    ShapeKind arguments;
    // Amid free text, these patterns stand for before_name. The parser takes nothing for a call of a strict
    // function that does not match the first.
    const char *opening, *after_opening;
    bool opens_with_name; // a strict function's name is part of the opening, so other calls are free text
    const char *banned;   // the pattern of another way to begin a call, or NULL
} Layout;

#define HERMES_OPENING HERMES_OPEN "\\s*\\{"

static const Layout layouts[] = {
    [TOOLS_HERMES] = {"", HERMES_OPEN "\n{\"name\": ", ", \"arguments\": ", "}\n" HERMES_CLOSE, "\n", "",
                      true, SHAPE_JSON_SCHEMA, .opening = HERMES_OPENING, "[ \\n]{0,8}\"name\": ?"},
    [TOOLS_LLAMA3] = {"", "{\"name\": ", ", \"parameters\": ", "}", NULL, "", true, SHAPE_JSON_SCHEMA,
                      .opening = "\"name\"\\s*:\\s*", "", true},
    [TOOLS_QWEN3_CODER] = {"", HERMES_OPEN "\n" FUNCTION_OPEN, ">\n", FUNCTION_CLOSE "\n" HERMES_CLOSE, "\n",
                           "", false, SHAPE_PARAMETERS, FUNCTION_OPEN, "", true, HERMES_OPENING},
    [TOOLS_DEEPSEEK_V3] = {DEEPSEEK_CALLS_OPEN, DEEPSEEK_OPEN "function" DEEPSEEK_SEPARATOR, "\n```json\n",
                           "\n```" DEEPSEEK_CLOSE, "\n", DEEPSEEK_CALLS_CLOSE, false, SHAPE_JSON_SCHEMA,
                           .opening = DEEPSEEK_OPEN, "function" DEEPSEEK_SEPARATOR},
    [TOOLS_DEEPSEEK_V31] = {DEEPSEEK_CALLS_OPEN, DEEPSEEK_OPEN, DEEPSEEK_SEPARATOR, DEEPSEEK_CLOSE, "",
                            DEEPSEEK_CALLS_CLOSE, false, SHAPE_JSON_SCHEMA, .opening = DEEPSEEK_OPEN, ""},
};

Shape shape_of(Arena *arena, ShapeKind kind, const Shape *parts, size_t count) {
    return (Shape){kind, .parts = ARENA_COPY(arena, parts, count), .count = count};
}

static Shape markup(const char *text) {
    return (Shape){SHAPE_MARKUP, .text = str_from(text)};
}

static Shape name_shape(Arena *arena, const Layout *layout, Str name) {
    if (!layout->quotes_name) return (Shape){SHAPE_TEXT, .text = name};
    Buffer quoted = {0};
    json_write_string(&quoted, name);
    return (Shape){SHAPE_TEXT, .text = buffer_keep(&quoted, arena)};
}

static Shape regex(const char *pattern) {
    return (Shape){SHAPE_REGEX, .text = str_from(pattern)};
}

// `kind` is SHAPE_JSON_SCHEMA or SHAPE_PARAMETERS.
static Shape arguments_shape(Arena *arena, ShapeKind kind, const Json *function) {
    const Json *schema = json_get(function, "parameters");
    if (!json_count(schema))
        return (Shape){SHAPE_TEXT, .text = kind == SHAPE_PARAMETERS ? STR("") : STR("{}")};
    if (!json_get(schema, "$ref"))
        schema = json_merge(arena, json_with(arena, NULL, "type", json_of_text("object")), schema);
    return (Shape){kind, .schema = schema};
}

static Str name_of(const Json *function) {
    return json_string(json_get(function, "name"));
}

// From a call's name to its end. With `only_strict`, the other functions take any arguments.
static Shape shape_from_name(Arena *arena, const Layout *layout, const Json *functions, bool only_strict) {
    Shape *held = ARENA_NEW(arena, Shape, functions->count + 1),
          *others = ARENA_NEW(arena, Shape, functions->count);
    size_t held_count = 0, other_count = 0;
    JSON_FOR_EACH (function, functions) {
        Shape name = name_shape(arena, layout, name_of(function));
        if (only_strict && !function_is_strict(function)) {
            others[other_count++] = name;
        } else {
            held[held_count++] = SHAPE_OF(arena, SHAPE_SEQUENCE, name, markup(layout->after_name),
                                          arguments_shape(arena, layout->arguments, function));
        }
    }
    if (other_count && !layout->opens_with_name)
        held[held_count++] =
            SHAPE_OF(arena, SHAPE_SEQUENCE, {SHAPE_CHOICE, .parts = others, .count = other_count},
                     markup(layout->after_name), {.kind = SHAPE_JSON_OBJECT});
    return SHAPE_OF(arena, SHAPE_SEQUENCE, {SHAPE_CHOICE, .parts = held, .count = held_count},
                    markup(layout->after_arguments));
}

Shape shape_of_calls(Arena *arena, const ParserSettings *settings) {
    const Layout *layout = &layouts[settings->format];
    Shape more = {.kind = SHAPE_SEQUENCE};
    Shape call = SHAPE_OF(arena, SHAPE_SEQUENCE, markup(layout->before_name),
                          shape_from_name(arena, layout, settings->functions, false));
    if (layout->between && !settings->one_call)
        more = SHAPE_OF(arena, SHAPE_REPEAT, markup(layout->between), call);
    return SHAPE_OF(arena, SHAPE_SEQUENCE, markup(layout->open), call, more, markup(layout->close));
}

static void append_escaped(Buffer *pattern, Str text) {
    for (size_t i = 0; i < text.size; i++) {
        if (strchr("\\^$.|?*+()[]{}", text.data[i])) buffer_append_char(pattern, '\\');
        buffer_append_char(pattern, text.data[i]);
    }
}

// The pattern of what begins a call that is held to the layout.
static Str opening_pattern(Arena *arena, const Layout *layout, const Json *functions) {
    Buffer pattern = {0};
    buffer_append(&pattern, str_from(layout->opening));
    const char *before = "(";
    JSON_FOR_EACH (function, layout->opens_with_name ? functions : NULL) {
        if (!function_is_strict(function)) continue;
        buffer_append(&pattern, str_from(before));
        append_escaped(&pattern, name_shape(arena, layout, name_of(function)).text);
        if (!layout->quotes_name) buffer_append_char(&pattern, '>');
        before = "|";
    }
    if (layout->opens_with_name) buffer_append_char(&pattern, ')');
    if (layout->banned) buffer_printf(&pattern, "|%s", layout->banned);
    return buffer_keep(&pattern, arena);
}

Shape shape_with_strict_calls(Arena *arena, const ParserSettings *settings, Str stop_tokens) {
    const Layout *layout = &layouts[settings->format];
    Shape text = {SHAPE_WITHOUT, .text = opening_pattern(arena, layout, settings->functions)};
    Shape call = SHAPE_OF(arena, SHAPE_SEQUENCE, regex(layout->opening), regex(layout->after_opening),
                          shape_from_name(arena, layout, settings->functions, true));
    Shape whole = SHAPE_OF(arena, SHAPE_SPELLING, text, SHAPE_OF(arena, SHAPE_REPEAT, call, text));
    Buffer markers = {0};
    write_markers(settings->format, &markers);
    buffer_append(&markers, stop_tokens);
    whole.text = buffer_keep(&markers, arena);
    return whole;
}

Shape shape_after_reasoning(Arena *arena, Thinking thinking, Shape answer) {
    if (thinking == THINKING_OVER) return answer;
    Shape reasoning = SHAPE_OF(arena, SHAPE_SEQUENCE, {SHAPE_UNTIL, .text = STR(THINK_CLOSE)},
                               {SHAPE_REGEX, .text = STR("\n{0,2}")});
    if (thinking == THINKING_POSSIBLE) {
        Shape whole = SHAPE_OF(arena, SHAPE_SEQUENCE, markup(THINK_OPEN), reasoning);
        reasoning = SHAPE_OF(arena, SHAPE_CHOICE, whole, {.kind = SHAPE_SEQUENCE});
    }
    return SHAPE_OF(arena, SHAPE_SEQUENCE, reasoning, answer);
}
