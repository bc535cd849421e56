// Each part of the reply is an output item. A stream sends an item's text as deltas, whole when the item is
// done, and once more in the last event, so the choice keeps all of it.
#include "server/openai/responses.h"

#include <inttypes.h>

#include "server/generate/parts.h"
#include "server/openai/errors.h"
#include "server/openai/responses_reading.h"

#define OVERFLOW_CODE "context_length_exceeded"

typedef struct {
    const char *type, *id_prefix;
    const char *members; // that all its items have alike
    const char *delta_event, *done_event;
    const char *text_name;     // of the member that holds its text
    const char *content_part;  // up to its text; NULL for a call, which holds the text itself
    const char *event_members; // that the events of its text have alike
} ItemKind;

static const ItemKind reasoning_item = {"reasoning",
                                        "rs",
                                        ",\"summary\":[]",
                                        "response.reasoning_text.delta",
                                        "response.reasoning_text.done",
                                        "text",
                                        "{\"type\":\"reasoning_text\",\"text\":",
                                        ",\"content_index\":0"};
static const ItemKind message_item = {
    "message",
    "msg",
    ",\"role\":\"assistant\"",
    "response.output_text.delta",
    "response.output_text.done",
    "text",
    "{\"type\":\"output_text\",\"annotations\":[],\"logprobs\":[],\"text\":",
    ",\"content_index\":0,\"logprobs\":[]"};
static const ItemKind function_item = {"function_call",
                                       "fc",
                                       "",
                                       "response.function_call_arguments.delta",
                                       "response.function_call_arguments.done",
                                       "arguments",
                                       NULL,
                                       ""};
static const ItemKind custom_item = {"custom_tool_call",
                                     "ctc",
                                     "",
                                     "response.custom_tool_call_input.delta",
                                     "response.custom_tool_call_input.done",
                                     "input",
                                     NULL,
                                     ""};

// Items.

typedef struct {
    const ItemKind *kind;
    uint64_t id;
    Str name, namespace; // of a call, as the client knows them
    Str text;
    const char *status;
} Item;

// As it begins.
static Item item_of(const Response *response, const Part *part) {
    Item item = {.id = part_id(response, part), .name = buffer_str(&part->name), .status = "in_progress"};
    item.kind = part->kind == PART_REASONING ? &reasoning_item : &message_item;
    if (part->kind != PART_CALL) return item;
    const Json *tool = function_named(response->request->renamed_tools, item.name);
    item.kind = json_is_true(json_get(tool, "custom")) ? &custom_item : &function_item;
    if (tool) item.name = json_string(json_get(tool, "own_name"));
    item.namespace = json_string(json_get(tool, "namespace"));
    return item;
}

// The one string among the arguments, whatever the model has named it. Anything else stays as it was written.
static Str custom_input(const Part *call, Arena *arena) {
    const Json *arguments = part_arguments(call, arena);
    const Json *input = json_count(arguments) == 1 ? &arguments->items[0] : json_get(arguments, "input");
    return json_is(input, JSON_STRING) ? input->string : buffer_str(&call->text);
}

static Item finished_item(const Response *response, const Part *part, Arena *arena) {
    Item item = item_of(response, part);
    item.text = item.kind == &custom_item ? custom_input(part, arena) : buffer_str(&part->text);
    item.status = part_is_cut_off(response, part) ? "incomplete" : "completed";
    return item;
}

static void write_member(const char *name, Str text, Buffer *out) {
    buffer_printf(out, ",\"%s\":", name);
    json_write_string(out, text);
}

static void write_content_part(const Item *item, Buffer *out) {
    buffer_append(out, str_from(item->kind->content_part));
    json_write_string(out, item->text);
    buffer_append_char(out, '}');
}

static void write_item(const Item *item, Buffer *out) {
    const ItemKind *kind = item->kind;
    buffer_printf(out, "{\"type\":\"%s\",\"id\":\"%s_%016" PRIx64 "\",\"status\":\"%s\"%s", kind->type,
                  kind->id_prefix, item->id, item->status, kind->members);
    if (kind->content_part) {
        buffer_append(out, STR(",\"content\":["));
        if (item->text.size) write_content_part(item, out);
        buffer_append_char(out, ']');
    } else {
        buffer_printf(out, ",\"call_id\":\"call_%016" PRIx64 "\"", item->id);
        write_member("name", item->name, out);
        if (item->namespace.size) write_member("namespace", item->namespace, out);
        write_member(kind->text_name, item->text, out);
    }
    buffer_append_char(out, '}');
}

static void write_part(Response *response, const Part *part, Buffer *out) {
    Arena arena = {0};
    Item item = finished_item(response, part, &arena);
    write_item(&item, out);
    arena_free(&arena);
}

// The events of an item.

static void close_event(Response *response, Buffer *out) {
    buffer_append(out, STR(",\"sequence_number\":"));
    buffer_append_count(out, response->event_count++);
    event_close(out);
}

static void write_item_event(Response *response, const char *type, const Item *item, Buffer *out) {
    event_open(type, out);
    buffer_printf(out, ",\"output_index\":%zu,\"item\":", response->parts.written);
    write_item(item, out);
    close_event(response, out);
}

static void open_inner_event(const Response *response, const char *type, const Item *item, Buffer *out) {
    event_open(type, out);
    buffer_printf(out, ",\"item_id\":\"%s_%016" PRIx64 "\",\"output_index\":%zu", item->kind->id_prefix,
                  item->id, response->parts.written);
}

static void write_content_event(Response *response, const char *type, const Item *item, Buffer *out) {
    if (!item->kind->content_part) return;
    open_inner_event(response, type, item, out);
    buffer_append(out, STR(",\"content_index\":0,\"part\":"));
    write_content_part(item, out);
    close_event(response, out);
}

// The opening is what each delta of the item starts with.
static void open_part(Response *response, const Part *part, Buffer *out) {
    Item item = item_of(response, part);
    write_item_event(response, "response.output_item.added", &item, out);
    write_content_event(response, "response.content_part.added", &item, out);
    buffer_truncate(&response->opening, 0);
    open_inner_event(response, item.kind->delta_event, &item, &response->opening);
    buffer_printf(&response->opening, "%s,\"delta\":", item.kind->event_members);
    response->parts.is_held = item.kind == &custom_item; // its input is known only from whole arguments
}

static void write_delta(Response *response, Str text, Buffer *out) {
    buffer_append(out, buffer_str(&response->opening));
    json_write_string(out, text);
    close_event(response, out);
}

static void close_part(Response *response, const Part *part, Buffer *out) {
    Arena arena = {0};
    Item item = finished_item(response, part, &arena);
    if (response->parts.is_held) write_delta(response, item.text, out);
    open_inner_event(response, item.kind->done_event, &item, out);
    buffer_append(out, str_from(item.kind->event_members));
    if (part->kind == PART_CALL) write_member("name", item.name, out);
    write_member(item.kind->text_name, item.text, out);
    close_event(response, out);
    write_content_event(response, "response.content_part.done", &item, out);
    write_item_event(response, "response.output_item.done", &item, out);
    arena_free(&arena);
}

static const PartWriter part_writer = {open_part, write_delta, close_part, write_part, .keeps_text = true};

// The response object.

// The closing is what every copy of the object ends with.
static void begin(Response *response) {
    Buffer *out = &response->closing;
    buffer_printf(
        out, ",\"id\":\"resp_%016" PRIx64 "\",\"object\":\"response\",\"created_at\":%jd,\"store\":false",
        response->request->id, (intmax_t)time(NULL));
    write_member("model", str_from(response->service->options->served_names.items[0]), out);
}

// What follows the list `output`, once its status is written.
static void close_object(const Response *response, Buffer *out) {
    buffer_append(out, buffer_str(&response->closing));
    buffer_append(out, response->request->repeated);
    buffer_append_char(out, '}');
}

static void open_object_event(const char *type, Buffer *out) {
    event_open(type, out);
    buffer_append(out, STR(",\"response\":{\"output\":["));
}

static void announce(Response *response, Buffer *out) {
    static const char *const types[] = {"response.created", "response.in_progress"};
    while (response->event_count < 2) {
        open_object_event(types[response->event_count], out);
        buffer_append(
            out,
            STR("],\"status\":\"in_progress\",\"error\":null,\"incomplete_details\":null,\"usage\":null"));
        close_object(response, out);
        close_event(response, out);
    }
}

static bool write_choice(Response *response, Choice *choice, Buffer *out, size_t end) {
    (void)choice;
    if (response->request->stream) {
        announce(response, out);
    } else if (!response->unfinished) {
        buffer_append(out, STR("{\"output\":["));
    }
    return parts_write(&part_writer, response, out, end);
}

static void write_all_parts(Response *response, Buffer *out) {
    const Message *message = &response->choices[0].message;
    for (size_t i = 0, written = 0; i < message->parts.count; i++) {
        if (!part_is_shown(response, &message->parts.items[i])) continue;
        if (written++) buffer_append_char(out, ',');
        write_part(response, &message->parts.items[i], out);
    }
}

static void end_response(Response *response, Buffer *out) {
    bool is_whole = response->choices[0].finish == FINISH_STOP;
    if (response->request->stream) {
        open_object_event(is_whole ? "response.completed" : "response.incomplete", out);
        write_all_parts(response, out);
    }
    Usage usage = response_usage(response);
    buffer_printf(
        out,
        "],\"status\":\"%s\",\"error\":null,\"incomplete_details\":%s,\"usage\":{\"input_tokens\":%zu,"
        "\"input_tokens_details\":{\"cached_tokens\":%zu,\"cache_write_tokens\":0},\"output_tokens\":%zu,"
        "\"output_tokens_details\":{\"reasoning_tokens\":%zu},\"total_tokens\":%zu}",
        is_whole ? "completed" : "incomplete", is_whole ? "null" : "{\"reason\":\"max_output_tokens\"}",
        usage.prompt, usage.cached, usage.completion, usage.reasoning, usage.prompt + usage.completion);
    close_object(response, out);
    if (response->request->stream) close_event(response, out);
}

// Errors.

static void write_refusal(const Refusal *refusal, Buffer *out) {
    openai_write_coded_refusal(refusal, refusal->prompt_tokens ? OVERFLOW_CODE : NULL, out);
}

static const char *failure_code(const Refusal *refusal) {
    if (refusal->prompt_tokens) return OVERFLOW_CODE;
    if (refusal->status == 429) return "rate_limit_exceeded";
    return refusal->status < 500 ? "invalid_prompt" : "server_error";
}

static void fail(Response *response, const Refusal *refusal, Buffer *out) {
    announce(response, out);
    open_object_event("response.failed", out);
    buffer_printf(
        out, "],\"status\":\"failed\",\"incomplete_details\":null,\"usage\":null,\"error\":{\"code\":\"%s\"",
        failure_code(refusal));
    write_member("message", str_from(refusal->error.message), out);
    buffer_append_char(out, '}');
    close_object(response, out);
    close_event(response, out);
}

// Codex shortens its history only for this event, and not for a 400.
static void stream_overflow(const Service *service, const Refusal *refusal, Buffer *out) {
    Request request = {.repeated =
                           STR(",\"tool_choice\":\"auto\",\"parallel_tool_calls\":true,\"tools\":[]")};
    INVARIANT(uv_random(NULL, NULL, &request.id, sizeof request.id, 0, NULL) == 0);
    Response response = {.service = service, .request = &request};
    begin(&response);
    fail(&response, refusal, out);
    response_free(&response);
}

const Protocol responses_protocol = {responses_read,  write_refusal, begin,
                                     write_choice,    end_response,  fail,
                                     stream_overflow, .repeats = 4,  .writes_whole_events = true};
