// Each part of the reply is a content block.
#include "server/anthropic/messages.h"

#include <inttypes.h>

#include "server/anthropic/reading.h"
#include "server/generate/parts.h"

// Blocks.

static const struct {
    const char *type, *text_name, *delta_type, *delta_name;
} kinds[] = {
    [PART_REASONING] = {"thinking", "thinking", "thinking_delta", "thinking"},
    [PART_TEXT] = {"text", "text", "text_delta", "text"},
    [PART_CALL] = {"tool_use", "input", "input_json_delta", "partial_json"},
};

// Up to the value of its text or input.
static void open_block(const Response *response, const Part *part, Buffer *out) {
    buffer_printf(out, "{\"type\":\"%s\"", kinds[part->kind].type);
    if (part->kind == PART_CALL) {
        buffer_printf(out, ",\"id\":\"toolu_%016" PRIx64 "\",\"name\":", part_id(response, part));
        json_write_string(out, buffer_str(&part->name));
    }
    buffer_printf(out, ",\"%s\":", kinds[part->kind].text_name);
}

// Clients drop thinking that has none. It is not checked when it comes back.
static void write_signature(const Response *response, const Part *part, Buffer *out) {
    buffer_printf(out, ",\"signature\":\"%016" PRIx64 "\"", part_id(response, part));
}

// An input has to be an object. Anything else is wrapped, so that no tool runs with arguments missing.
static void write_input(const Part *call, Buffer *out) {
    Arena arena = {0};
    const Json *arguments = part_arguments(call, &arena);
    if (arguments) {
        json_write(out, arguments);
    } else {
        buffer_append(out, STR("{\"INVALID_JSON\":"));
        json_write_string(out, buffer_str(&call->text));
        buffer_append_char(out, '}');
    }
    arena_free(&arena);
}

static void write_part(Response *response, const Part *part, Buffer *out) {
    open_block(response, part, out);
    if (part->kind == PART_CALL) {
        write_input(part, out);
    } else {
        json_write_string(out, buffer_str(&part->text));
    }
    if (part->kind == PART_REASONING) write_signature(response, part, out);
    buffer_append_char(out, '}');
}

static void open_block_event(const Response *response, const char *type, Buffer *out) {
    event_open(type, out);
    buffer_printf(out, ",\"index\":%zu", response->parts.written);
}

// The opening is what each delta of the block starts with.
static void open_part(Response *response, const Part *part, Buffer *out) {
    open_block_event(response, "content_block_start", out);
    buffer_append(out, STR(",\"content_block\":"));
    open_block(response, part, out);
    buffer_append(out, part->kind == PART_CALL ? STR("{}") : STR("\"\""));
    if (part->kind == PART_REASONING) buffer_append(out, STR(",\"signature\":\"\""));
    buffer_append_char(out, '}');
    event_close(out);

    buffer_truncate(&response->opening, 0);
    open_block_event(response, "content_block_delta", &response->opening);
    buffer_printf(&response->opening, ",\"delta\":{\"type\":\"%s\",\"%s\":", kinds[part->kind].delta_type,
                  kinds[part->kind].delta_name);
}

static void write_delta(Response *response, Str text, Buffer *out) {
    buffer_append(out, buffer_str(&response->opening));
    json_write_string(out, text);
    buffer_append_char(out, '}');
    event_close(out);
}

static void close_part(Response *response, const Part *part, Buffer *out) {
    if (part->kind == PART_REASONING) {
        open_block_event(response, "content_block_delta", out);
        buffer_append(out, STR(",\"delta\":{\"type\":\"signature_delta\""));
        write_signature(response, part, out);
        buffer_append_char(out, '}');
        event_close(out);
    }
    open_block_event(response, "content_block_stop", out);
    event_close(out);
}

static const PartWriter part_writer = {open_part, write_delta, close_part, write_part, .keeps_text = false};

// The message.

// Up to its first block.
static void open_message(const Response *response, Buffer *out) {
    buffer_printf(out,
                  "{\"id\":\"msg_%016" PRIx64 "\",\"type\":\"message\",\"role\":\"assistant\",\"model\":",
                  response->request->id);
    json_write_string(out, str_from(response->service->options->served_names.items[0]));
    buffer_append(out, STR(",\"content\":["));
}

// Here input_tokens leaves out those from the cache.
static void write_usage(Usage usage, Buffer *out) {
    buffer_printf(
        out,
        ",\"usage\":{\"input_tokens\":%zu,\"cache_read_input_tokens\":%zu,\"cache_creation_input_tokens\":0,"
        "\"output_tokens\":%zu,\"output_tokens_details\":{\"thinking_tokens\":%zu}}",
        usage.prompt - usage.cached, usage.cached, usage.completion, usage.reasoning);
}

// It waits for the first token, since only then is it known how much of the prompt was cached.
static void write_start(const Response *response, Buffer *out) {
    Usage usage = response_usage(response);
    event_open("message_start", out);
    buffer_append(out, STR(",\"message\":"));
    open_message(response, out);
    buffer_append(out, STR("],\"stop_reason\":null,\"stop_sequence\":null"));
    write_usage((Usage){.prompt = usage.prompt, .cached = usage.cached}, out);
    buffer_append_char(out, '}');
    event_close(out);
}

static bool write_choice(Response *response, Choice *choice, Buffer *out, size_t end) {
    if (!choice->announced) (response->request->stream ? write_start : open_message)(response, out);
    choice->announced = true;
    return parts_write(&part_writer, response, out, end);
}

static const char *stop_reason(const Response *response) {
    const Choice *choice = &response->choices[0];
    if (choice->finish == FINISH_STOP) {
        if (choice_has_called(choice)) return "tool_use";
        return choice->stop_reason.type == JSON_STRING ? "stop_sequence" : "end_turn";
    }
    size_t length = choice->prompt->tokens.count + (size_t)choice->token_count;
    bool is_full = length >= (size_t)response->service->limits.max_model_len;
    return is_full && choice->token_count != response->request->max_tokens ? "model_context_window_exceeded"
                                                                           : "max_tokens";
}

static void write_stop(const Response *response, Buffer *out) {
    const char *reason = stop_reason(response);
    buffer_printf(out, "\"stop_reason\":\"%s\",\"stop_sequence\":", reason);
    json_write(out, strcmp(reason, "stop_sequence") == 0 ? &response->choices[0].stop_reason : NULL);
}

static void end_response(Response *response, Buffer *out) {
    if (!response->request->stream) {
        buffer_append(out, STR("],"));
        write_stop(response, out);
        write_usage(response_usage(response), out);
        buffer_append_char(out, '}');
        return;
    }
    event_open("message_delta", out);
    buffer_append(out, STR(",\"delta\":{"));
    write_stop(response, out);
    buffer_append_char(out, '}');
    write_usage(response_usage(response), out);
    event_close(out);
    event_open("message_stop", out);
    event_close(out);
}

// Errors.

static const char *error_type(int status) {
    if (status == 401) return "authentication_error";
    if (status == 403) return "permission_error";
    if (status == 404) return "not_found_error";
    if (status == 413) return "request_too_large";
    if (status == 429) return "rate_limit_error";
    if (status == 503) return "overloaded_error";
    return status < 500 ? "invalid_request_error" : "api_error";
}

static void write_refusal(const Refusal *refusal, Buffer *out) {
    buffer_printf(out,
                  "{\"type\":\"error\",\"error\":{\"type\":\"%s\",\"message\":", error_type(refusal->status));
    if (refusal->prompt_tokens) { // Claude Code shortens its history for these very words
        buffer_printf(out, "\"prompt is too long: %zu tokens > %zu maximum\"", refusal->prompt_tokens,
                      refusal->most_prompt_tokens);
    } else {
        json_write_string(out, str_from(refusal->error.message));
    }
    buffer_append(out, STR("}}"));
}

static void fail(Response *response, const Refusal *refusal, Buffer *out) {
    (void)response;
    buffer_append(out, STR("event: error\ndata: "));
    write_refusal(refusal, out);
    buffer_append(out, STR("\n\n"));
}

const Protocol messages_protocol = {messages_read,       write_refusal, .write_choice = write_choice,
                                    .end = end_response, .fail = fail,  .writes_whole_events = true};
