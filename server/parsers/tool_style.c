#include "server/parsers/tool_style.h"

#include "base/numbers.h"
#include "server/parsers/machine.h"

#define TOOLS                                                                                                \
    "[{\"type\": \"function\", \"function\": {\"name\": \"probe\", \"description\": \"d\", \"parameters\": " \
    "{\"type\": \"object\", \"properties\": {\"key\": {\"type\": \"string\", \"description\": \"d\"}}}}}]"
#define MESSAGES(id, arguments)                                                                              \
    "[{\"role\": \"user\", \"content\": \"q\"}, {\"role\": \"assistant\", \"content\": \"\", "               \
    "\"tool_calls\": [{\"id\": \"" id "\", \"type\": \"function\", "                                         \
    "\"function\": {\"name\": \"probe\", \"arguments\": " arguments "}}]}]"
#define SHORT_ID "123456789"
#define VALUE "7391046285"
#define AS_OBJECT "{\"key\": \"" VALUE "\"}"

// Found in the prompt, white space aside: in the call, or in the instructions of a template that omits calls.
static const struct {
    const char *text;
    ToolFormat format;
} signatures[] = {
    {"<function=probe><parameter=key>", TOOLS_QWEN3_CODER},
    {HERMES_OPEN "{\"name\":", TOOLS_HERMES},
    {HERMES_OPEN "{\"arguments\":", TOOLS_HERMES},
    {DEEPSEEK_OPEN "function" DEEPSEEK_SEPARATOR, TOOLS_DEEPSEEK_V3},
    {DEEPSEEK_OPEN "probe" DEEPSEEK_SEPARATOR, TOOLS_DEEPSEEK_V31},
    {"{\"name\":\"probe\",\"parameters\":{\"key\"", TOOLS_LLAMA3},
};

// False if the template fails on the messages.
static bool find_format(const ChatTemplate *template, Str messages, ToolFormat *format, bool *shows_value) {
    Arena arena = {0};
    Error ignored;
    Conversation conversation = {.messages = json_parse(&arena, messages, &ignored),
                                 .tools = json_parse(&arena, STR(TOOLS), &ignored)};
    Buffer prompt = {0};
    bool rendered = chat_template_render(template, &conversation, &prompt, &ignored);
    size_t kept = 0;
    for (size_t i = 0; i < prompt.size; i++)
        if (!is_space(prompt.data[i])) prompt.data[kept++] = prompt.data[i];
    buffer_truncate(&prompt, kept);
    for (size_t i = 0; rendered && !*format && i < COUNT_OF(signatures); i++)
        if (str_find(buffer_str(&prompt), str_from(signatures[i].text)) >= 0) *format = signatures[i].format;
    *shows_value |= str_find(buffer_str(&prompt), STR(VALUE)) >= 0;
    buffer_free(&prompt);
    arena_free(&arena);
    return rendered;
}

ToolStyle tool_style_of(const ChatTemplate *template) {
    ToolStyle style = {0};
    bool shown = false;
    bool takes_object = find_format(template, STR(MESSAGES(SHORT_ID, AS_OBJECT)), &style.format, &shown);
    bool takes_text = find_format(template, STR(MESSAGES(SHORT_ID, "\"{}\"")), &style.format, &shown);
    style.wants_arguments_text = takes_text && !takes_object;
    style.wants_arguments_object = takes_object && !takes_text;
    style.wants_short_ids = takes_object && !find_format(template, STR(MESSAGES("call_" SHORT_ID, AS_OBJECT)),
                                                         &style.format, &shown);
    style.omits_calls = takes_object && !shown;
    return style;
}

// Asked for no thinking, the template of a model that reasons either closes the reasoning or opens it anyway.
ReasoningFormat reasoning_format_of(const ChatTemplate *template) {
    Arena arena = {0};
    Error ignored;
    Conversation conversation = {
        .messages = json_parse(&arena, STR("[{\"role\": \"user\", \"content\": \"q\"}]"), &ignored),
        .variables = json_parse(&arena, STR("{\"enable_thinking\": false}"), &ignored),
        .add_generation_prompt = true};
    Buffer prompt = {0};
    chat_template_render(template, &conversation, &prompt, &ignored);
    Str text = str_trim(buffer_str(&prompt));
    bool reasons = str_ends_with(text, STR("<think>")) || str_ends_with(text, STR("</think>"));
    buffer_free(&prompt);
    arena_free(&arena);
    return reasons ? REASONING_TAGGED : REASONING_NONE;
}
