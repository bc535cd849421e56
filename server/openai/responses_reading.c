// A model knows only functions. A tool in a namespace is shown to it as NAMESPACE__NAME, and a custom tool,
// which takes free text, as a function of one string.
#include "server/openai/responses_reading.h"

#include "base/json_values.h"
#include "base/map.h"
#include "base/numbers.h"
#include "server/generate/foreign_fields.h"
#include "server/generate/reading.h"
#include "server/generate/tools.h"
#include "server/generate/translation.h"

#define CUSTOM_PARAMETERS                                                                                    \
    "{\"type\": \"object\", \"properties\": {\"input\": {\"type\": \"string\"}}, \"required\": [\"input\"]}"

typedef struct {
    Translation translation;
    ARRAY(Json) offered; // those of the body's tools that the model is shown
    ARRAY(Json) renamed;
    Map names; // that the model is shown
    const Json *custom_parameters;
} Reader;

static Str joined(Arena *arena, Str first, Str separator, Str second) {
    if (!first.size || !second.size) return first.size ? first : second;
    Buffer text = {0};
    buffer_append(&text, first);
    buffer_append(&text, separator);
    buffer_append(&text, second);
    return buffer_keep(&text, arena);
}

// Of a tool, a call or a tool choice.
static Str shown_name(const Fields *fields, Str namespace) {
    Str name = json_string(field_required(fields, "name", JSON_STRING));
    return name.size ? joined(fields->arena, namespace, STR("__"), name) : name;
}

// Tools.

// The model is told a custom tool's grammar, but is not held to it.
static Str describe(const Fields *tool, Str preface) {
    Str text = joined(tool->arena, preface, STR("\n\n"), field_string(tool, "description"));
    Fields format = field_object(tool, "format");
    Str grammar = field_string(&format, "definition");
    if (!grammar.size) return text;
    grammar = joined(tool->arena, STR("The input must follow this grammar:"), STR("\n"), grammar);
    return joined(tool->arena, text, STR("\n\n"), grammar);
}

// Codex offers these tools of OpenAI's unasked, so they are dropped where the others are refused.
static bool is_dropped(Str type) {
    return str_starts_with(type, STR("web_search")) || str_is(type, "image_generation") ||
           str_is(type, "tool_search");
}

// False if the model is not shown it.
static bool read_tool(Reader *reader, const Fields *tool, Str namespace, Str preface) {
    Str type = json_string(field_required(tool, "type", JSON_STRING));
    bool is_custom = str_is(type, "custom");
    if (is_dropped(type)) return false;
    if (!is_custom && !str_is(type, "function"))
        return field_refuse(tool, "type",
                            "is '%.40s', but only function, custom and namespace tools are supported",
                            type.data);
    tool_check_parameters_name(tool);
    if (json_get(tool->object, "function") && !json_get(tool->object, "name"))
        field_refuse(tool, "function", "is not a field of this route; put its members in the tool itself");
    Str name = shown_name(tool, namespace);
    int32_t *seen = map_entry(&reader->names, name);
    if (*seen != MAP_ABSENT) field_refuse(tool, "name", "makes a second tool called '%.80s'", name.data);
    *seen = 0;

    Json description = json_of_string(describe(tool, preface));
    translation_add_tool(&reader->translation, tool, name, description.string.size ? &description : NULL,
                         is_custom ? reader->custom_parameters
                                   : field_of_type(tool, "parameters", JSON_OBJECT));
    if (is_custom || namespace.size)
        ARRAY_PUSH(&reader->renamed,
                   JSON_OF(tool->arena, JSON_OBJECT, json_named("name", json_of_string(name)),
                           json_named("own_name", json_of_string(field_string(tool, "name"))),
                           json_named("namespace", json_of_text(namespace.size ? namespace.data : NULL)),
                           json_named("custom", json_of_bool(is_custom))));
    return true;
}

// Its description is shown once, before that of its first tool.
static void read_namespace(Reader *reader, const Fields *namespace) {
    Str name = field_string(namespace, "name"), preface = field_string(namespace, "description");
    tool_check_name(namespace, name);
    JSON_FOR_EACH (item, field_required(namespace, "tools", JSON_ARRAY)) {
        if (namespace->refusal->status) return;
        Fields tool = field_item(namespace, "tools", item);
        if (read_tool(reader, &tool, name, preface)) preface = STR("");
    }
}

static void read_tools(Reader *reader, const Fields *body) {
    Error ignored;
    reader->custom_parameters = json_parse(body->arena, STR(CUSTOM_PARAMETERS), &ignored);
    JSON_FOR_EACH (item, field_of_type(body, "tools", JSON_ARRAY)) {
        if (body->refusal->status) return;
        Fields tool = field_item(body, "tools", item);
        bool is_namespace = str_is(field_string(&tool, "type"), "namespace");
        if (is_namespace) read_namespace(reader, &tool);
        if (is_namespace || read_tool(reader, &tool, STR(""), STR(""))) ARRAY_PUSH(&reader->offered, *item);
    }
}

static void read_tool_choice(Translation *translation, const Fields *body) {
    if (!json_is(json_get(body->object, "tool_choice"), JSON_OBJECT)) return;
    Fields choice = field_object(body, "tool_choice");
    Str type = json_string(field_required(&choice, "type", JSON_STRING));
    if (!str_is(type, "function") && !str_is(type, "custom"))
        field_refuse(&choice, "type", "is '%.40s', but only 'function' and 'custom' are supported",
                     type.data);
    translation_choose_tool(translation, shown_name(&choice, field_string(&choice, "namespace")));
}

// The input.

static Str call_id_of(const Fields *item) {
    return json_string(field_required(item, "call_id", JSON_STRING));
}

static void read_call(Translation *translation, const Fields *item, Str arguments) {
    Str id = call_id_of(item);
    translation_add_call(translation, id, shown_name(item, field_string(item, "namespace")), arguments);
}

static void read_item(Translation *translation, const Fields *item) {
    Str type = field_string(item, "type");
    bool is_reference = !type.size && json_get(item->object, "id") && !json_get(item->object, "role");
    if (is_reference || str_is(type, "item_reference")) {
        field_refuse(item, "id", STORES_NOTHING "set store to false, and send the item itself");
    } else if (!type.size || str_is(type, "message")) {
        Role role = translation_read_role(item);
        translation_add_text(translation, role, chat_text_of(item, "content"));
    } else if (str_is(type, "reasoning")) {
        Str text = chat_text_of(item, "content");
        translation_add_reasoning(translation, text.size ? text : chat_text_of(item, "summary"));
    } else if (str_is(type, "function_call")) {
        foreign_member_check(item, "arguments", NAMES("args", "input", "parameters"));
        read_call(translation, item, field_string(item, "arguments"));
    } else if (str_is(type, "custom_tool_call")) {
        foreign_member_check(item, "input", NAMES("arguments"));
        Json arguments = JSON_OF(item->arena, JSON_OBJECT,
                                 json_named("input", json_of_string(field_string(item, "input"))));
        read_call(translation, item, json_text(item->arena, &arguments));
    } else if (str_is(type, "function_call_output") || str_is(type, "custom_tool_call_output")) {
        Str id = call_id_of(item);
        foreign_member_check(item, "output", NAMES("content", "result", "text"));
        translation_add_result(translation, id,
                               chat_join_parts(item, "output", translation_text_of_result_part));
    } else {
        field_refuse(item, "type",
                     "is '%.40s', but only messages, reasoning, and the calls and outputs of function and "
                     "custom tools are supported",
                     type.data);
    }
}

static void read_input(Translation *translation, const Fields *body) {
    Str instructions = field_string(body, "instructions");
    if (instructions.size) translation_add_text(translation, ROLE_SYSTEM, instructions);
    translation_drop(translation, "instructions");
    const Json *input = json_get(body->object, "input");
    if (json_is(input, JSON_STRING)) {
        translation_add_text(translation, ROLE_USER, input->string);
        return;
    }
    if (!json_is(input, JSON_ARRAY)) field_refuse(body, "input", "must be a string or a list of items");
    for (size_t i = 0; i < json_count(input) && !body->refusal->status; i++) {
        Fields item = field_item(body, "input", &input->items[i]);
        read_item(translation, &item);
    }
}

// The other fields.

static void refuse_unsupported(const Fields *body) {
    static const struct {
        const char *name, *complaint;
    } fields[] = {
        {"previous_response_id", STORES_NOTHING "send the whole conversation as input"},
        {"conversation", STORES_NOTHING "send the whole conversation as input"},
        {"prompt", STORES_NOTHING "send its text as instructions"},
        {"moderation", "is not supported; leave it out"},
        {"messages", "is not a field of this route; use input"},
    };
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (json_get(body->object, fields[i].name))
            field_refuse(body, fields[i].name, "%s", fields[i].complaint);
    if (field_bool(body, "background", false)) field_refuse(body, "background", STORES_NOTHING "use stream");
    JSON_FOR_EACH (wanted, field_of_type(body, "include", JSON_ARRAY)) {
        if (str_is(json_string(wanted), "message.output_text.logprobs"))
            field_refuse(body, "include", "asks for log-probabilities; use /v1/chat/completions for those");
    }
}

static void read_settings(Translation *translation, const Fields *body) {
    translation_rename(translation, "max_tokens", "max_output_tokens");
    Fields text = field_object(body, "text");
    foreign_member_check(&text, "format", NAMES("json_schema", "response_format", "schema", "type"));
    translation_set(translation, "response_format", "text.format",
                    field_of_type(&text, "format", JSON_OBJECT));
    Str truncation = field_string(body, "truncation");
    Json to_fit = json_of_integer(-1);
    if (str_is(truncation, "auto")) {
        translation_set(translation, "truncate_prompt_tokens", "truncation", &to_fit);
    } else if (truncation.size && !str_is(truncation, "disabled")) {
        field_refuse(body, "truncation", "must be auto or disabled, not '%.40s'", truncation.data);
    }
}

// Each member has a comma before it.
static Str repeated_fields(const Reader *reader, const Fields *body, Request *request) {
    static const struct {
        const char *name, *fallback;
    } fields[] = {{"instructions", "null"}, {"max_output_tokens", "null"}, {"metadata", "null"},
                  {"reasoning", "null"},    {"temperature", "null"},       {"text", "null"},
                  {"top_p", "null"},        {"tool_choice", "\"auto\""},   {"truncation", "\"disabled\""}};
    Buffer out = {0};
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        const Json *value = json_get(body->object, fields[i].name);
        buffer_printf(&out, ",\"%s\":%s", fields[i].name, value ? "" : fields[i].fallback);
        if (value) json_write(&out, value);
    }
    buffer_printf(&out, ",\"parallel_tool_calls\":%s,\"tools\":",
                  field_bool(body, "parallel_tool_calls", true) ? "true" : "false");
    Json tools = json_of_items(JSON_ARRAY, reader->offered.items, reader->offered.count);
    json_write(&out, &tools);
    return buffer_keep(&out, &request->arena);
}

Request *responses_read(const Service *service, const Fields *body) {
    Reader reader = {.translation = {.service = service, .body = body}};
    refuse_unsupported(body);
    translation_check_spelling(&reader.translation, NAMES("instructions", "max_output_tokens",
                                                          "previous_response_id", "reasoning", "truncation"));
    read_input(&reader.translation, body);
    read_tools(&reader, body);
    read_tool_choice(&reader.translation, body);
    read_settings(&reader.translation, body);
    Fields chat = translation_finish(&reader.translation, "input");
    Request *request = request_read_translated(service, &chat);
    if (request) {
        Json renamed = json_of_items(JSON_ARRAY, reader.renamed.items, reader.renamed.count);
        request->renamed_tools = request_keep(request, &renamed);
        request->repeated = repeated_fields(&reader, body, request);
    }
    deallocate(reader.offered.items);
    deallocate(reader.renamed.items);
    map_free(&reader.names);
    return request;
}
