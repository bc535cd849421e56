#include "server/anthropic/reading.h"

#include "base/json_values.h"
#include "server/generate/foreign_fields.h"
#include "server/generate/prompts.h"
#include "server/generate/reading.h"
#include "server/generate/translation.h"

// Claude Code opens its system prompt with this line, whose rest differs from one request to the next.
#define BILLING_LINE "x-anthropic-billing-header"

// The conversation.

static void add_instruction(Buffer *lines, Str text) {
    if (str_starts_with(text, STR(BILLING_LINE))) {
        ptrdiff_t end = str_find(text, STR("\n"));
        text = str_after(text, end < 0 ? text.size : (size_t)end + 1);
    }
    if (lines->size && text.size) buffer_append_char(lines, '\n');
    buffer_append(lines, text);
}

static void read_instructions(Translation *translation, Role role, const Fields *fields, const char *name) {
    const Json *blocks = json_get(fields->object, name);
    Buffer lines = {0};
    if (json_is(blocks, JSON_ARRAY)) {
        for (size_t i = 0; i < blocks->count && !fields->refusal->status; i++)
            add_instruction(&lines, chat_text_of_part(fields, name, &blocks->items[i]));
    } else {
        add_instruction(&lines, field_string(fields, name));
    }
    if (lines.size) translation_add_text(translation, role, buffer_str(&lines));
    buffer_free(&lines);
}

static void read_call(Translation *translation, const Fields *block) {
    Str id = json_string(field_required(block, "id", JSON_STRING));
    Str name = json_string(field_required(block, "name", JSON_STRING));
    foreign_member_check(block, "input", NAMES("args", "arguments", "parameters"));
    translation_add_call(translation, id, name,
                         json_text(block->arena, field_of_type(block, "input", JSON_OBJECT)));
}

// A search for tools answers with references. The model is shown all tools anyway, deferred or not.
static Str text_of_result_part(const Fields *result, const char *name, const Json *part) {
    if (!str_is(json_string(json_get(part, "type")), "tool_reference"))
        return translation_text_of_result_part(result, name, part);
    Fields reference = field_item(result, name, part);
    Str tool = json_string(field_required(&reference, "tool_name", JSON_STRING));
    return str_from(str_format(result->arena, "You can now call the tool %s.", tool.data));
}

// No template has a place for is_error, so the text says it.
static void read_result(Translation *translation, const Fields *block) {
    Str id = json_string(field_required(block, "tool_use_id", JSON_STRING));
    foreign_member_check(block, "content", NAMES("output", "result", "text"));
    Buffer text = {0};
    if (field_bool(block, "is_error", false)) buffer_append(&text, STR("Error: "));
    buffer_append(&text, chat_join_parts(block, "content", text_of_result_part));
    translation_add_result(translation, id, buffer_str(&text));
    buffer_free(&text);
}

static void read_block(Translation *translation, Role role, const Fields *block) {
    Str type = json_string(field_required(block, "type", JSON_STRING));
    bool is_reply = role == ROLE_ASSISTANT;
    if (str_is(type, "text")) {
        translation_add_text(translation, role, json_string(field_required(block, "text", JSON_STRING)));
    } else if (is_reply && str_is(type, "thinking")) {
        translation_add_reasoning(translation, field_string(block, "thinking"));
    } else if (is_reply && str_is(type, "tool_use")) {
        read_call(translation, block);
    } else if (!is_reply && str_is(type, "tool_result")) {
        read_result(translation, block);
    } else if (!str_is(type, "redacted_thinking")) { // which only Anthropic can read
        field_refuse(block, "type", "is '%.40s', but only %s blocks are supported here", type.data,
                     is_reply ? "text, thinking and tool_use" : "text and tool_result");
    }
}

static void read_message(Translation *translation, const Fields *message) {
    Role role = translation_read_role(message);
    const Json *content = json_get(message->object, "content");
    if (role == ROLE_SYSTEM || role == ROLE_DEVELOPER) {
        read_instructions(translation, role, message, "content");
    } else if (json_is(content, JSON_ARRAY)) {
        // Without this turn, the reply would continue the assistant's before it.
        if (!content->count && role == ROLE_USER) translation_add_text(translation, role, STR(""));
        for (size_t i = 0; i < content->count && !message->refusal->status; i++) {
            Fields block = field_item(message, "content", &content->items[i]);
            read_block(translation, role, &block);
        }
    } else {
        translation_add_text(translation, role, json_string(field_required(message, "content", JSON_STRING)));
    }
}

// A reply goes on from a final message of the assistant's.
static void read_conversation(Translation *translation, const Fields *body) {
    read_instructions(translation, ROLE_SYSTEM, body, "system");
    translation_drop(translation, "system");
    const Json *messages = field_required(body, "messages", JSON_ARRAY);
    if (!json_count(messages)) field_refuse(body, "messages", "must hold at least one message");
    for (size_t i = 0; i < json_count(messages) && !body->refusal->status; i++) {
        Fields message = field_item(body, "messages", &messages->items[i]);
        read_message(translation, &message);
    }
    Json yes = json_of_bool(true);
    if (translation->role == ROLE_ASSISTANT && !translation->calls.count)
        translation_set(translation, "continue_final_message", "continue_final_message", &yes);
}

// Tools.

// No template has a place for input_examples, so they follow the description.
static Str describe(const Fields *tool) {
    Buffer text = {0};
    buffer_append(&text, field_string(tool, "description"));
    const Json *examples = field_of_type(tool, "input_examples", JSON_ARRAY);
    if (json_count(examples)) {
        buffer_printf(&text, "%sExamples of its input: ", text.size ? "\n\n" : "");
        json_write(&text, examples);
    }
    return buffer_keep(&text, tool->arena);
}

static void read_tools(Translation *translation, const Fields *body) {
    JSON_FOR_EACH (item, field_of_type(body, "tools", JSON_ARRAY)) {
        if (body->refusal->status) return;
        Fields tool = field_item(body, "tools", item);
        Str type = field_string(&tool, "type");
        if (type.size && !str_is(type, "custom"))
            field_refuse(&tool, "type", "is '%.40s', but only tools with an input_schema are supported",
                         type.data);
        const Json *schema = field_required(&tool, "input_schema", JSON_OBJECT);
        Json description = json_of_string(describe(&tool));
        translation_add_tool(translation, &tool, field_string(&tool, "name"),
                             description.string.size ? &description : NULL, schema);
    }
}

static void read_tool_choice(Translation *translation, const Fields *body) {
    Fields choice = field_object(body, "tool_choice");
    if (!choice.object) return;
    Str type = json_string(field_required(&choice, "type", JSON_STRING));
    Json mode = json_of_string(str_is(type, "any") ? STR("required") : type), no = json_of_bool(false);
    if (str_is(type, "tool")) {
        translation_choose_tool(translation, json_string(field_required(&choice, "name", JSON_STRING)));
    } else if (str_is(type, "any") && !translation->tools.count) {
        field_refuse(&choice, "type", "is any, but there are no tools");
    } else if (str_is(type, "any") || str_is(type, "auto") || str_is(type, "none")) {
        translation_set(translation, "tool_choice", "tool_choice", &mode);
    } else {
        field_refuse(&choice, "type", "must be auto, any, tool or none, not '%.40s'", type.data);
    }
    if (field_bool(&choice, "disable_parallel_tool_use", false))
        translation_set(translation, "parallel_tool_calls", "parallel_tool_calls", &no);
}

// The other fields.

static void refuse_unsupported(const Fields *body) {
    if (json_count(json_get(body->object, "mcp_servers")))
        field_refuse(body, "mcp_servers",
                     "is not supported; have the client call them, and send their tools");
    if (json_get(body->object, "container"))
        field_refuse(body, "container", "is not supported; leave it out");
    if (json_get(body->object, "compaction"))
        field_refuse(body, "compaction", "is not supported; ask for a summary in a message");
    Fields thread = field_object(body, "thread");
    if (json_get(thread.object, "previous_message_id"))
        field_refuse(&thread, "previous_message_id",
                     STORES_NOTHING "send the whole conversation as messages");
}

// In this protocol a model thinks only when asked, and clients that do not ask take the first block for the
// answer. Every request for thinking has to carry a budget, which is taken as a wish and not enforced.
static void read_thinking(Translation *translation, const Fields *body) {
    Fields thinking = field_object(body, "thinking");
    const Json *usual = json_get(translation->service->options->template_variables, "enable_thinking");
    Json thinks = json_of_bool(json_is_true(usual));
    if (thinking.object) {
        Str type = json_string(field_required(&thinking, "type", JSON_STRING));
        thinks.boolean = str_is(type, "enabled") || str_is(type, "adaptive") || str_is(type, "between_tools");
        if (!thinks.boolean && !str_is(type, "disabled"))
            field_refuse(&thinking, "type",
                         "must be enabled, adaptive, between_tools or disabled, not '%.40s'", type.data);
    }
    translation_set(translation, "thinking", "thinking", &thinks);
}

static void read_output_config(Translation *translation, const Fields *body) {
    Fields config = field_object(body, "output_config");
    foreign_member_check(&config, "format", NAMES("json_schema", "response_format", "schema", "type"));
    translation_rename(translation, "response_format", "output_format");
    translation_set(translation, "response_format", "output_config.format",
                    field_of_type(&config, "format", JSON_OBJECT));
    const Json *effort = field_of_type(&config, "effort", JSON_STRING);
    if (effort)
        translation_set(translation, "reasoning", "output_config",
                        json_with(body->arena, NULL, "effort", *effort));
}

static Fields translate(const Service *service, const Fields *body) {
    Translation translation = {.service = service, .body = body};
    refuse_unsupported(body);
    translation_check_spelling(&translation, NAMES("output_config", "stop_sequences", "system", "thinking"));
    read_conversation(&translation, body);
    read_tools(&translation, body);
    read_tool_choice(&translation, body);
    read_thinking(&translation, body);
    read_output_config(&translation, body);
    translation_rename(&translation, "stop", "stop_sequences");
    return translation_finish(&translation, "messages");
}

Request *messages_read(const Service *service, const Fields *body) {
    Fields chat = translate(service, body);
    return request_read_translated(service, &chat);
}

void messages_count_tokens(const Service *service, const Fields *body, Buffer *reply) {
    Fields chat = translate(service, body);
    foreign_fields_check(&chat, true);
    bool add_special = field_bool(&chat, "add_special_tokens", false);
    ChatPrompt prompt;
    if (body->refusal->status || !chat_render(service, &chat, &prompt)) return;
    Tokens tokens = {0};
    if (prompt_encode(service, &chat, "messages", prompt.text, prompt.mask, add_special, &tokens))
        buffer_printf(reply, "{\"input_tokens\":%zu}", tokens.count);
    free(tokens.items);
}
