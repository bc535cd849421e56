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
} Layout;

static const Layout layouts[] = {
    [TOOLS_HERMES] = {"", HERMES_OPEN "\n{\"name\": ", ", \"arguments\": ", "}\n" HERMES_CLOSE, "\n", "",
                      true},
    [TOOLS_LLAMA3] = {"", "{\"name\": ", ", \"parameters\": ", "}", NULL, "", true},
    [TOOLS_DEEPSEEK_V3] = {DEEPSEEK_CALLS_OPEN, DEEPSEEK_OPEN "function" DEEPSEEK_SEPARATOR, "\n```json\n",
                           "\n```" DEEPSEEK_CLOSE, "\n", DEEPSEEK_CALLS_CLOSE, false},
    [TOOLS_DEEPSEEK_V31] = {DEEPSEEK_CALLS_OPEN, DEEPSEEK_OPEN, DEEPSEEK_SEPARATOR, DEEPSEEK_CLOSE, "",
                            DEEPSEEK_CALLS_CLOSE, false},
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

static Shape arguments_shape(Arena *arena, const Json *schema) {
    if (!json_count(schema)) return (Shape){SHAPE_TEXT, .text = STR("{}")};
    if (!json_get(schema, "$ref"))
        schema = json_merge(arena, json_with(arena, NULL, "type", json_of_text("object")), schema);
    return (Shape){SHAPE_JSON_SCHEMA, .schema = schema};
}

Shape shape_of_calls(Arena *arena, const ParserSettings *settings) {
    // A schema cannot be enforced on XML, so Qwen3-Coder is held to JSON between its tags.
    const Layout *layout = &layouts[settings->format == TOOLS_QWEN3_CODER ? TOOLS_HERMES : settings->format];
    const Json *functions = settings->functions;
    Shape *each = ARENA_NEW(arena, Shape, functions->count);
    for (size_t i = 0; i < functions->count; i++) {
        const Json *function = &functions->items[i];
        each[i] = SHAPE_OF(
            arena, SHAPE_SEQUENCE, name_shape(arena, layout, json_string(json_get(function, "name"))),
            markup(layout->after_name), arguments_shape(arena, json_get(function, "parameters")));
    }
    Shape any = {SHAPE_CHOICE, .parts = each, .count = functions->count}, more = {.kind = SHAPE_SEQUENCE};
    Shape call =
        SHAPE_OF(arena, SHAPE_SEQUENCE, markup(layout->before_name), any, markup(layout->after_arguments));
    if (layout->between && !settings->one_call)
        more = SHAPE_OF(arena, SHAPE_REPEAT, markup(layout->between), call);
    return SHAPE_OF(arena, SHAPE_SEQUENCE, markup(layout->open), call, more, markup(layout->close));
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
