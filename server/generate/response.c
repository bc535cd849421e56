// Writes JSON straight into the connection's buffer. A streamed token costs a few copies, and no printf or
// allocation.
#include "server/generate/response.h"

#include <inttypes.h>

#include "server/openai/message.h"

typedef struct {
    size_t prompt, completion, cached;
} Usage;

static void write_count(Buffer *out, size_t count) {
    if (count >= 10) write_count(out, count / 10);
    buffer_append_char(out, (char)('0' + count % 10));
}

void response_write_ids(Buffer *out, const char *name, const Tokens *ids) {
    buffer_printf(out, ",\"%s\":[", name);
    for (size_t i = 0; i < ids->count; i++) {
        if (i) buffer_append_char(out, ',');
        write_count(out, (size_t)ids->items[i]);
    }
    buffer_append_char(out, ']');
}

static void write_usage(const Response *response, Usage usage, Buffer *out) {
    buffer_printf(out, ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu",
                  usage.prompt, usage.completion, usage.prompt + usage.completion);
    if (response->reports_cached_tokens)
        buffer_printf(out, ",\"prompt_tokens_details\":{\"cached_tokens\":%zu}", usage.cached);
    buffer_append_char(out, '}');
}

static void open_choice(const Choice *choice, Buffer *out) {
    buffer_append(out, STR("{\"index\":"));
    write_count(out, (size_t)choice->index);
}

static void write_text(Choice *choice, Buffer *out) {
    const Request *request = choice->request;
    if (!request->chat) {
        Str ready = choice_ready_text(choice);
        buffer_append(out, STR(",\"text\":"));
        json_write_string(out, ready);
        buffer_consume(&choice->text, ready.size);
    } else if (request->stream) {
        buffer_append(out, STR(",\"delta\":"));
        message_write_delta(choice, out);
    } else {
        buffer_append(out, STR(",\"message\":"));
        message_write(choice, out);
    }
}

static const char *finish_reason(const Choice *choice) {
    if (choice->finish != FINISH_STOP) return "length";
    return choice_has_called(choice) ? "tool_calls" : "stop";
}

// What follows the log-probabilities. It takes away what it writes.
static void close_choice(Choice *choice, Buffer *out) {
    if (choice->request->return_token_ids) {
        if (!choice->request->chat && !choice->announced)
            response_write_ids(out, "prompt_token_ids", &choice->prompt->tokens);
        response_write_ids(out, "token_ids", &choice->tokens);
        choice->tokens.count = 0;
    }
    choice->announced = true;
    if (!choice->finish) {
        buffer_append(out, STR(",\"finish_reason\":null}"));
        return;
    }
    buffer_printf(out, ",\"finish_reason\":\"%s\",\"stop_reason\":", finish_reason(choice));
    json_write(out, &choice->stop_reason);
    buffer_append_char(out, '}');
}

// A chat has one prompt, so its ids stand beside the choices and not in each.
static void write_chat_prompt_ids(const Request *request, Buffer *out) {
    if (request->chat && request->return_token_ids)
        response_write_ids(out, "prompt_token_ids", &request->prompts[0].tokens);
}

static void close_chunk(const Response *response, const Choice *choice, int token_count, Buffer *out) {
    if (response->request->continuous_usage)
        write_usage(response,
                    (Usage){choice->prompt->tokens.count, (size_t)token_count, (size_t)choice->cached_count},
                    out);
    buffer_append(out, STR("}\n\n"));
}

static void end_stream(Response *response) {
    buffer_append(http_stream(response->connection), STR("data: [DONE]\n\n"));
    http_stream_end(response->connection);
}

void response_begin(Response *response, const Service *service, const Request *request, Choice *choices,
                    HttpConnection *connection) {
    int count = request->prompt_count * request->n;
    *response = (Response){request,
                           connection,
                           service->options->prompt_tokens_details,
                           .choices = choices,
                           .choice_count = count,
                           .queue = NEW(int, count),
                           .is_queued = NEW(bool, count)};
    const char *chat_object = request->stream ? "chat.completion.chunk" : "chat.completion";
    buffer_printf(&response->opening,
                  "%s{\"id\":\"%s-%016" PRIx64 "\",\"object\":\"%s\",\"created\":%jd,\"model\":",
                  request->stream ? "data: " : "", request->chat ? "chatcmpl" : "cmpl", request->id,
                  request->chat ? chat_object : "text_completion", (intmax_t)time(NULL));
    json_write_string(&response->opening, str_from(service->options->served_names.items[0]));
    buffer_append(&response->opening, STR(",\"choices\":["));
    if (request->stream) http_stream_begin(connection);
}

static void enqueue(Response *response, int index) {
    if (response->is_queued[index]) return;
    response->is_queued[index] = true;
    response->queue[(response->first_queued + response->queued_count++) % response->choice_count] = index;
}

static Choice *dequeue(Response *response) {
    int index = response->queue[response->first_queued];
    response->first_queued = (response->first_queued + 1) % response->choice_count;
    response->queued_count--;
    response->is_queued[index] = false;
    return &response->choices[index];
}

void response_update(Response *response, const Choice *choice) {
    if (response->request->stream) enqueue(response, choice->index);
}

void response_complete(Response *response) {
    response->complete = true;
    if (response->request->stream) return;
    http_long_reply_begin(response->connection);
    for (int i = 0; i < response->choice_count; i++) enqueue(response, i);
}

// The role waits for the first token, since clients time the first chunk.
static void write_role_chunk(const Response *response, const Choice *choice, Buffer *out) {
    buffer_append(out, buffer_str(&response->opening));
    open_choice(choice, out);
    buffer_append(out, STR(",\"delta\":{\"role\":\"assistant\",\"content\":\"\"},\"logprobs\":null,"
                           "\"finish_reason\":null}]"));
    write_chat_prompt_ids(response->request, out);
    close_chunk(response, choice, 0, out);
}

// The closing is made now, since the choice may advance before its log-probabilities are written.
static void begin_choice(Response *response, Choice *choice, Buffer *out) {
    const Request *request = response->request;
    if (request->stream && request->chat && !choice->announced) write_role_chunk(response, choice, out);
    buffer_append(out, request->stream || choice->index == 0 ? buffer_str(&response->opening) : STR(","));
    open_choice(choice, out);
    write_text(choice, out);
    buffer_append(out, STR(",\"logprobs\":"));
    logprobs_begin_writing(&choice->logprobs);
    response->unfinished = choice;

    buffer_truncate(&response->closing, 0);
    close_choice(choice, &response->closing);
    if (!request->stream) return;
    buffer_append_char(&response->closing, ']');
    close_chunk(response, choice, choice->token_count, &response->closing);
}

// False if `out` reaches the size `end` first.
static bool finish_choice(Response *response, Buffer *out, size_t end) {
    if (!logprobs_write(&response->unfinished->logprobs, out, end)) return false;
    buffer_append(out, buffer_str(&response->closing));
    response->unfinished = NULL;
    return true;
}

static Usage total_usage(const Response *response) {
    Usage usage = {0};
    for (int i = 0; i < response->choice_count; i++) {
        const Choice *choice = &response->choices[i];
        usage.completion += (size_t)choice->token_count;
        if (i % response->request->n != 0) continue; // a prompt counts once
        usage.prompt += choice->prompt->tokens.count;
        usage.cached += (size_t)choice->cached_count;
    }
    return usage;
}

static void end_response(Response *response, Buffer *out) {
    if (response->request->stream) {
        if (response->request->include_usage) {
            buffer_printf(out, "%s]", response->opening.data);
            write_usage(response, total_usage(response), out);
            buffer_append(out, STR("}\n\n"));
        }
        end_stream(response);
    } else {
        buffer_append_char(out, ']');
        write_chat_prompt_ids(response->request, out);
        write_usage(response, total_usage(response), out);
        buffer_append_char(out, '}');
        http_stream_end(response->connection);
    }
    response->connection = NULL;
}

bool response_write(Response *response) {
    if (!response->unfinished && !response->queued_count && !response->complete) return true;
    Buffer *out = http_stream(response->connection);
    size_t end = out->size + http_room(response->connection);
    while (response->unfinished || response->queued_count) {
        if (out->size >= end) return false;
        if (!response->unfinished) begin_choice(response, dequeue(response), out);
        if (!finish_choice(response, out, end)) return false;
    }
    if (response->complete) end_response(response, out);
    return true;
}

void response_fail(Response *response, const Refusal *refusal) {
    // An error can stand only between events, or in place of a whole reply.
    enum { MOST_TO_FINISH = 64 << 10 };
    if (response->request->stream) {
        Buffer *out = http_stream(response->connection);
        if (!response->unfinished || finish_choice(response, out, out->size + MOST_TO_FINISH)) {
            buffer_append(out, STR("data: "));
            refusal_write(refusal, out);
            buffer_append(out, STR("\n\n"));
            end_stream(response);
        } else {
            http_stream_cut(response->connection);
        }
    } else if (response->complete) {
        http_stream_cut(response->connection);
    } else {
        refusal_send(refusal, response->connection);
    }
    response->connection = NULL;
}

void response_free(Response *response) {
    buffer_free(&response->opening);
    buffer_free(&response->closing);
    free(response->queue);
    free(response->is_queued);
}
