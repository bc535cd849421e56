// Connections: their bytes in and out, their deadlines, and their end.
#include "server/http/connection.h"

#include "base/numbers.h"

enum {
    // With this much unparsed, reading pauses; with this much unsent, parsing does.
    BACKLOG_PAUSE = 1 << 20,
    // A stream that is this far ahead of its reader is dropped.
    MAX_UNSENT = 64 << 20,
    // How long a closing connection still takes in bytes. Closing on unread ones would reset it, and the
    // client could lose the reply.
    LINGER_MS = 5000,
    // Of one connection's pipelined requests, before the others get their turn.
    REQUESTS_PER_TURN = 16,
    // A request that holds no more is never refused for what others hold.
    SMALL_HOLDING = 64 << 10,
};

static uv_stream_t *stream_of(HttpConnection *connection) {
    return (uv_stream_t *)&connection->socket;
}

static bool handler_has(const HttpConnection *connection) {
    return connection->phase == ANSWERING || connection->phase == STREAMING;
}

void connection_set_due(HttpConnection *connection, bool due) {
    if (connection->due == due) return;
    connection->due = due;
    HttpServer *server = connection->server;
    if (due) {
        TAILQ_INSERT_TAIL(&server->due, connection, due_link);
        server->due_count++;
    } else {
        TAILQ_REMOVE(&server->due, connection, due_link);
        server->due_count--;
    }
}

static void renew_deadline(HttpConnection *connection) {
    connection->deadline = uv_now(http_loop(connection)) + connection->server->idle_ms;
}

bool http_hold(HttpConnection *connection, size_t bytes) {
    HttpServer *server = connection->server;
    bool is_alone = server->held == connection->held, is_small = connection->held + bytes <= SMALL_HOLDING;
    if (!is_alone && !is_small && server->held + bytes > server->most_held) return false;
    connection->held += bytes;
    server->held += bytes;
    return true;
}

static void release_request(HttpConnection *connection) {
    connection->server->held -= connection->held;
    connection->held = 0;
    http_request_free(&connection->request);
}

static void on_closed(uv_handle_t *handle) {
    HttpConnection *connection = handle->data;
    buffer_free(&connection->input);
    buffer_free(&connection->headers);
    buffer_free(&connection->events);
    buffer_free(&connection->unsent);
    buffer_free(&connection->sending);
    free(connection);
}

static void drop(HttpConnection *connection) {
    if (connection->phase == CLOSED) return;
    if (handler_has(connection)) connection->on_leave(connection->leave_context);
    connection->phase = CLOSED;
    connection_set_due(connection, false);
    release_request(connection);
    LIST_REMOVE(connection, link);
    uv_close((uv_handle_t *)&connection->socket, on_closed);
}

// Writing

static void frame_events(HttpConnection *connection) {
    Str events = buffer_str(&connection->events);
    if (!events.size) return;
    if (connection->request.takes_chunks) buffer_printf(&connection->unsent, "%zx\r\n", events.size);
    buffer_append(&connection->unsent, events);
    if (connection->request.takes_chunks) buffer_append(&connection->unsent, STR("\r\n"));
    buffer_truncate(&connection->events, 0);
}

// A stream reuses its buffer; an idle connection keeps no large one.
static void empty_output(Buffer *output) {
    if (output->capacity > READ_SIZE) buffer_free(output);
    buffer_truncate(output, 0);
}

static void on_written(uv_write_t *write, int status) {
    HttpConnection *connection = write->handle->data;
    if (status < 0) drop(connection);
    if (connection->phase == CLOSED) return;
    buffer_free(&connection->sending);
    renew_deadline(connection);
    connection_set_due(connection, true);
}

// False if the connection is of no further use.
static bool send_output(HttpConnection *connection) {
    frame_events(connection);
    Buffer *unsent = &connection->unsent;
    if (uv_stream_get_write_queue_size(stream_of(connection)) > 0)
        return connection->phase != STREAMING || unsent->size < MAX_UNSENT;
    if (!unsent->size) return true;

    // The socket nearly always takes it all, and a queued write costs libuv a second system call.
    renew_deadline(connection);
    int taken =
        uv_try_write(stream_of(connection), &(uv_buf_t){.base = unsent->data, .len = unsent->size}, 1);
    if (taken < 0 && taken != UV_EAGAIN) return false;
    size_t sent = (size_t)MAX(taken, 0);
    if (sent == unsent->size) {
        empty_output(unsent);
        return true;
    }
    buffer_consume(unsent, sent);
    if (connection->sending.size) return true; // written, but on_written is still to come

    connection->sending = *unsent;
    *unsent = (Buffer){0};
    uv_buf_t rest = {.base = connection->sending.data, .len = connection->sending.size};
    return uv_write(&connection->write, stream_of(connection), &rest, 1, on_written) == 0;
}

static void write_head(HttpConnection *connection, int status) {
    INVARIANT(connection->phase == ANSWERING);
    static const char *const reasons[] = {[200] = "OK",
                                          [400] = "Bad Request",
                                          [401] = "Unauthorized",
                                          [403] = "Forbidden",
                                          [404] = "Not Found",
                                          [405] = "Method Not Allowed",
                                          [413] = "Content Too Large",
                                          [415] = "Unsupported Media Type",
                                          [429] = "Too Many Requests",
                                          [431] = "Request Header Fields Too Large",
                                          [500] = "Internal Server Error",
                                          [503] = "Service Unavailable"};
    INVARIANT((size_t)status < COUNT_OF(reasons) && reasons[status]);
    if (connection->server->on_drained) connection->request.keep_alive = false;
    if (!connection->request.keep_alive) http_add_header(connection, "Connection", STR("close"));
    buffer_printf(&connection->unsent, "HTTP/1.1 %d %s\r\n%s\r\n", status, reasons[status],
                  connection->headers.data);
    buffer_truncate(&connection->headers, 0);
    connection_set_due(connection, true);
}

static void end_reply(HttpConnection *connection) {
    connection->phase = connection->request.keep_alive ? READING : CLOSING;
    connection->on_leave = NULL;
    release_request(connection);
    http_request_init(&connection->request);
    connection_set_due(connection, true);
}

void http_add_header(HttpConnection *connection, const char *name, Str value) {
    buffer_printf(&connection->headers, "%s: %.*s\r\n", name, STR_ARGS(value));
}

void http_reply_as(HttpConnection *connection, int status, const char *content_type, Str body) {
    if (body.size) http_add_header(connection, "Content-Type", str_from(content_type));
    buffer_printf(&connection->headers, "Content-Length: %zu\r\n", body.size);
    write_head(connection, status);
    if (connection->request.method != HTTP_HEAD) buffer_append(&connection->unsent, body);
    end_reply(connection);
}

void http_reply(HttpConnection *connection, int status, Str json) {
    http_reply_as(connection, status, "application/json", json);
}

void http_stream_begin(HttpConnection *connection) {
    http_add_header(connection, "Content-Type", STR("text/event-stream; charset=utf-8"));
    http_add_header(connection, "Cache-Control", STR("no-cache"));
    if (connection->request.takes_chunks) http_add_header(connection, "Transfer-Encoding", STR("chunked"));
    write_head(connection, 200);
    connection->phase = STREAMING;
}

Buffer *http_stream(HttpConnection *connection) {
    connection_set_due(connection, true);
    return &connection->events;
}

void http_stream_end(HttpConnection *connection) {
    frame_events(connection);
    buffer_free(&connection->events);
    if (connection->request.takes_chunks) buffer_append(&connection->unsent, STR("0\r\n\r\n"));
    end_reply(connection);
}

// Reading

static void lend_read_space(uv_handle_t *handle, size_t suggested_size, uv_buf_t *space) {
    (void)suggested_size;
    HttpConnection *connection = handle->data;
    *space = uv_buf_init(connection->server->read_space, READ_SIZE);
}

// Reading goes on during a reply, since that is how a client's leaving shows.
static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *space) {
    HttpConnection *connection = stream->data;
    connection_set_due(connection, true);
    if (size == UV_EOF) {
        connection->input_ended = true;
    } else if (size < 0) {
        drop(connection);
    } else if (connection->phase < CLOSING) {
        buffer_append(&connection->input, (Str){space->base, (size_t)size});
        connection->input_paused = connection->input.size >= BACKLOG_PAUSE;
        if (connection->input_paused) uv_read_stop(stream);
    }
}

// So that a trickle cannot hold the connection, a head has one deadline for all of it, and each byte of a
// body puts the deadline off by only a millisecond.
static size_t read_request(HttpConnection *connection, Str input) {
    HttpRequest *request = &connection->request;
    bool in_body = request->head_complete;
    size_t old_size = request->body.size, taken = http_request_read(request, input);
    size_t added = request->body.size - old_size;
    uint64_t earned = connection->deadline + added;
    if (request->head_complete) renew_deadline(connection);
    if (in_body) connection->deadline = MIN(connection->deadline, earned);
    if (!http_hold(connection, added)) http_request_refuse(request, 429, HTTP_HOLDS_TOO_MUCH);
    return taken;
}

static void answer_requests(HttpConnection *connection) {
    HttpRequest *request = &connection->request;
    Str input = buffer_str(&connection->input);
    size_t taken = 0;
    for (int i = 0; i < REQUESTS_PER_TURN; i++) {
        if (connection->phase != READING || taken == input.size || connection->unsent.size >= BACKLOG_PAUSE)
            break;
        taken += read_request(connection, str_after(input, taken));
        if (request->complete) {
            connection->phase = ANSWERING;
            connection->server->handler(connection->server->context, connection, request);
            INVARIANT(!handler_has(connection) || connection->on_leave);
        } else if (request->awaits_continue) {
            request->awaits_continue = false;
            buffer_append(&connection->unsent, STR("HTTP/1.1 100 Continue\r\n\r\n"));
        }
    }
    if (connection->phase >= CLOSING) taken = input.size;
    buffer_consume(&connection->input, taken);
    if (!connection->input.size) buffer_free(&connection->input);
    if (connection->input_paused && connection->input.size < BACKLOG_PAUSE) {
        connection->input_paused = false;
        uv_read_start(stream_of(connection), lend_read_space, on_read);
    }
}

// Its life

void connection_advance(HttpConnection *connection) {
    answer_requests(connection);
    bool usable = send_output(connection), idle = !connection->sending.size;
    bool reads = idle && connection->phase == READING;
    connection_set_due(connection, false); // a write that ends makes it due again
    if (usable && reads && connection->input.size) {
        connection_set_due(connection, true); // behind the others
    } else if (!usable || (connection->input_ended && (idle || handler_has(connection))) ||
               (connection->server->on_drained && reads && !connection->request.head_complete)) {
        drop(connection);
    } else if (connection->phase == CLOSING && idle) {
        connection->phase = LINGERING;
        connection->deadline = uv_now(http_loop(connection)) + LINGER_MS;
        uv_shutdown(&connection->shutdown, stream_of(connection), NULL);
    }
}

void connection_drop_if_overdue(HttpConnection *connection) {
    size_t queue_size = uv_stream_get_write_queue_size(stream_of(connection));
    if (queue_size != connection->last_queue_size) renew_deadline(connection);
    connection->last_queue_size = queue_size;
    bool waits_for_client = !connection->due && (queue_size > 0 || !handler_has(connection));
    if (waits_for_client && uv_now(http_loop(connection)) > connection->deadline) drop(connection);
}

void connection_close(HttpConnection *connection) {
    send_output(connection);
    drop(connection);
}

void connection_accept(uv_stream_t *listener, int status) {
    if (status < 0) return; // out of descriptors, libuv closes those that wait
    HttpConnection *connection = NEW(HttpConnection, 1);
    connection->server = listener->data;
    connection->socket.data = connection;
    uv_tcp_init(listener->loop, &connection->socket);
    LIST_INSERT_HEAD(&connection->server->connections, connection, link);
    http_request_init(&connection->request);
    renew_deadline(connection);
    if (uv_accept(listener, stream_of(connection)) != 0 || uv_tcp_nodelay(&connection->socket, true) != 0 ||
        uv_read_start(stream_of(connection), lend_read_space, on_read) != 0)
        drop(connection);
}

uv_loop_t *http_loop(const HttpConnection *connection) {
    return connection->socket.loop;
}

void http_on_leave(HttpConnection *connection, void (*callback)(void *context), void *context) {
    connection->on_leave = callback;
    connection->leave_context = context;
}
