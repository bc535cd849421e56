#include "server/generate/response.h"

#include "server/generate/protocol.h"

void response_begin(Response *response, const Service *service, const Request *request, Choice *choices,
                    HttpConnection *connection) {
    int count = request->prompt_count * request->n;
    *response = (Response){service,
                           request,
                           connection,
                           choices,
                           count,
                           .queue = NEW(int, count),
                           .is_queued = NEW(bool, count)};
    if (request->stream) http_stream_begin(connection);
    if (request->protocol->begin) request->protocol->begin(response);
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

// False if `out` reaches the size `end` first.
static bool write_choice(Response *response, Choice *choice, Buffer *out, size_t end) {
    bool done = response->request->protocol->write_choice(response, choice, out, end);
    response->unfinished = done ? NULL : choice;
    return done;
}

bool response_write(Response *response) {
    if (!response->unfinished && !response->queued_count && !response->complete) return true;
    Buffer *out = http_stream(response->connection);
    size_t end = out->size + http_room(response->connection);
    while (response->unfinished || response->queued_count) {
        if (out->size >= end) return false;
        if (!write_choice(response, response->unfinished ? response->unfinished : dequeue(response), out,
                          end))
            return false;
    }
    if (!response->complete) return true;
    response->request->protocol->end(response, out);
    http_stream_end(response->connection);
    response->connection = NULL;
    return true;
}

void response_fail(Response *response, const Refusal *refusal) {
    // An error can stand only between events, or in place of a whole reply.
    enum { MOST_TO_FINISH = 64 << 10 };
    const Protocol *protocol = response->request->protocol;
    if (response->request->stream) {
        Buffer *out = http_stream(response->connection);
        if (!response->unfinished || protocol->writes_whole_events ||
            write_choice(response, response->unfinished, out, out->size + MOST_TO_FINISH)) {
            protocol->fail(response, refusal, out);
            http_stream_end(response->connection);
        } else {
            http_stream_cut(response->connection);
        }
    } else if (response->complete) {
        http_stream_cut(response->connection);
    } else {
        response_refuse(protocol, refusal, response->connection);
    }
    response->connection = NULL;
}

void response_free(Response *response) {
    buffer_free(&response->opening);
    buffer_free(&response->closing);
    free(response->queue);
    free(response->is_queued);
}

Usage response_usage(const Response *response) {
    Usage usage = {0};
    for (int i = 0; i < response->choice_count; i++) {
        const Choice *choice = &response->choices[i];
        usage.completion += (size_t)choice->token_count;
        usage.reasoning += (size_t)choice->reasoning_count;
        if (i % response->request->n != 0) continue;
        usage.prompt += choice->prompt->tokens.count;
        usage.cached += (size_t)choice->cached_count;
    }
    return usage;
}

void response_refuse(const Protocol *protocol, const Refusal *refusal, HttpConnection *connection) {
    if (refusal->status == 429) http_add_header(connection, "Retry-After", STR("1"));
    Buffer body = {0};
    protocol->write_refusal(refusal, &body);
    http_reply(connection, refusal->status, buffer_str(&body));
    buffer_free(&body);
}
