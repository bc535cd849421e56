// Connections: their input, their memory, their deadlines and their end.
#include "server/http/connection.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include "base/numbers.h"

enum {
    // With this much unparsed, reading pauses. While memory is short, it pauses sooner.
    BACKLOG_PAUSE = 256 << 10,
    // How long a closing connection still takes in bytes. Closing on unread ones would reset it, and the
    // client could lose the reply.
    LINGER_MS = 5000,
    // Of one connection's pipelined requests, before the others get their turn.
    REQUESTS_PER_TURN = 16,
    // A head may be from anybody. A larger one than this that arrives in pieces takes only spare memory.
    USUAL_HEAD = 4 << 10,
};

static bool handler_has(const HttpConnection *connection) {
    return connection->phase == ANSWERING || connection->phase == STREAMING;
}

int connection_descriptor(const HttpConnection *connection) {
    uv_os_fd_t descriptor = -1;
    uv_fileno((const uv_handle_t *)&connection->socket, &descriptor);
    return descriptor;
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

void connection_renew_deadline(HttpConnection *connection) {
    connection->deadline = uv_now(http_loop(connection)) + connection->server->idle_ms;
}

static void on_closed(uv_handle_t *handle) {
    HttpConnection *connection = handle->data;
    http_request_free(&connection->request);
    buffer_free(&connection->input);
    buffer_free(&connection->headers);
    buffer_free(&connection->parts);
    buffer_free(&connection->unsent);
    buffer_free(&connection->sending);
    holding_release(&connection->holding);
    free(connection);
}

void connection_drop(HttpConnection *connection) {
    if (connection->phase == CLOSED) return;
    if (handler_has(connection)) connection->on_leave(connection->leave_context);
    connection->phase = CLOSED;
    connection_set_due(connection, false);
    LIST_REMOVE(connection, link);
    uv_close((uv_handle_t *)&connection->socket, on_closed);
}

// Memory

void connection_measure(HttpConnection *connection) {
    holding_resize(&connection->holding, sizeof *connection + http_request_size(&connection->request) +
                                             connection->input.capacity + connection->headers.capacity +
                                             connection->parts.capacity + connection->unsent.capacity +
                                             connection->sending.capacity);
}

int http_status_of_denial(const Holding *holding, int never, Error *error) {
    return holding_explain(holding, error) ? 429 : never;
}

static void refuse_for_memory(HttpConnection *connection, size_t wanted) {
    Error error;
    int status = http_status_of_denial(&(Holding){connection->server->quota, .denied = wanted}, 413, &error);
    http_request_refuse(&connection->request, status, error.message);
}

// Refuses the request unless there is room for its body to take so many bytes more.
static void reserve_body(HttpConnection *connection, size_t more) {
    const HttpRequest *request = &connection->request;
    if (request->announced_size > quota_largest(connection->server->quota)) {
        refuse_for_memory(connection, request->announced_size);
        return;
    }
    if (request->announced_size) more = MIN(more, request->announced_size - request->body.size);
    size_t size = request->body.size + more;
    if (size < request->body.capacity) return;
    Holding *holding = &connection->holding;
    connection_measure(connection);
    if (!holding_reserve(holding, holding->size - request->body.capacity + size + size / 2))
        refuse_for_memory(connection, holding->denied);
    holding->denied = 0;
}

// Reading

// Any number of connections may be read from before one of them is parsed. So while memory is short, each
// reads in proportion to what it has been granted.
static size_t most_backlog(const HttpConnection *connection) {
    if (quota_has_spare(connection->server->quota)) return BACKLOG_PAUSE;
    return MIN(USUAL_HEAD + connection->request.body.size / 8, BACKLOG_PAUSE);
}

static bool has_backlog(const HttpConnection *connection) {
    return connection->input.size >= most_backlog(connection);
}

static void lend_read_space(uv_handle_t *handle, size_t suggested_size, uv_buf_t *space) {
    (void)suggested_size;
    HttpConnection *connection = handle->data;
    *space = uv_buf_init(connection->server->read_space, (unsigned)MIN(most_backlog(connection), READ_SIZE));
}

// Reading goes on during a reply, since that is how a client's leaving shows.
static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *space) {
    HttpConnection *connection = stream->data;
    connection_set_due(connection, true);
    if (size == UV_EOF) {
        connection->input_ended = true;
    } else if (size < 0) {
        connection_drop(connection);
    } else if (size > 0 && connection->phase < CLOSING) {
        buffer_append(&connection->input, (Str){space->base, (size_t)size});
        connection_measure(connection);
        connection->input_paused = has_backlog(connection);
        if (connection->input_paused) uv_read_stop(stream);
    }
}

bool connection_has_input(const HttpConnection *connection) {
    int in_kernel = 0;
    ioctl(connection_descriptor(connection), FIONREAD, &in_kernel);
    return connection->parsed < connection->input.size || in_kernel > 0;
}

// So that a trickle cannot hold the connection, a head has one deadline for all of it, and each byte of a
// body puts the deadline off by only a millisecond.
static void read_request(HttpConnection *connection) {
    HttpRequest *request = &connection->request;
    Str input = str_after(buffer_str(&connection->input), connection->parsed);
    bool in_body = request->head_complete;
    if (in_body) reserve_body(connection, input.size);
    size_t old_size = request->body.size;
    if (!request->complete) connection->parsed += http_request_read(request, input);
    uint64_t earned = connection->deadline + request->body.size - old_size;
    if (request->head_complete) connection_renew_deadline(connection);
    if (in_body) connection->deadline = MIN(connection->deadline, earned);
    if (!request->head_complete && request->head_size > USUAL_HEAD &&
        !quota_has_spare(connection->server->quota))
        refuse_for_memory(connection, 0);
}

static void hand_over(HttpConnection *connection) {
    HttpRequest *request = &connection->request;
    const HttpHandler *handler = &connection->server->handler;
    if (request->head_complete && !request->head_accepted && !request->refusal_status) {
        connection->phase = ANSWERING;
        handler->on_head(handler->context, connection, request);
        if (connection->phase != ANSWERING) return;
        connection->phase = READING;
        request->head_accepted = true;
        if (!request->complete) reserve_body(connection, 0);
    }
    if (request->complete) {
        connection->phase = ANSWERING;
        holding_release(&connection->holding); // the handler counts the body if it takes it
        handler->on_request(handler->context, connection, request);
        INVARIANT(!handler_has(connection) || connection->on_leave);
    } else if (request->awaits_continue) {
        request->awaits_continue = false;
        buffer_append(&connection->unsent, STR("HTTP/1.1 100 Continue\r\n\r\n"));
    }
}

static bool can_parse(const HttpConnection *connection) {
    return connection->phase == READING && connection->parsed < connection->input.size &&
           !connection->sending.size && http_room(connection);
}

static void answer_requests(HttpConnection *connection) {
    for (int i = 0; i < REQUESTS_PER_TURN && can_parse(connection); i++) {
        read_request(connection);
        hand_over(connection);
    }
    if (connection->phase >= CLOSING) connection->parsed = connection->input.size;
    buffer_consume(&connection->input, connection->parsed);
    connection->parsed = 0;
    if (!connection->input.size) buffer_free(&connection->input);
    if (connection->input_paused && !has_backlog(connection)) {
        connection->input_paused = false;
        uv_read_start(stream_of(connection), lend_read_space, on_read);
    }
}

// Its life

// While nothing is read, only writing shows that the client is gone.
static bool has_left(HttpConnection *connection) {
    return handler_has(connection) && (connection->input_ended || connection->input_paused) &&
           !output_probe(connection);
}

static bool is_done(const HttpConnection *connection) {
    if (handler_has(connection) || connection->sending.size) return false;
    bool awaits_request = connection->phase == READING && !connection->request.head_complete;
    return connection->input_ended ||
           (connection->server->on_drained && awaits_request && !connection_has_input(connection));
}

static bool can_write(const HttpConnection *connection) {
    return connection->on_room && http_room(connection);
}

void connection_advance(HttpConnection *connection) {
    if (can_write(connection)) {
        void (*on_room)(void *context) = connection->on_room;
        connection->on_room = NULL;
        on_room(connection->leave_context);
    }
    answer_requests(connection);
    bool usable = output_send(connection) && !has_left(connection);
    connection_measure(connection);
    connection_set_due(connection, false); // a write that ends makes it due again
    if (usable && (can_parse(connection) || can_write(connection))) {
        connection_set_due(connection, true); // behind the others
    } else if (!usable || is_done(connection)) {
        connection_drop(connection);
    } else if (connection->phase == CLOSING && !connection->sending.size) {
        connection->phase = LINGERING;
        uv_shutdown(&connection->shutdown, stream_of(connection), NULL);
    }
}

void connection_check(HttpConnection *connection) {
    uint64_t now = uv_now(http_loop(connection));
    if (output_has_moved(connection)) connection_renew_deadline(connection);
    if (connection->phase == LINGERING && !connection->undelivered)
        connection->deadline = MIN(connection->deadline, now + LINGER_MS);
    if (connection->due) return;
    bool waits_for_client = connection->sending.size || !handler_has(connection);
    if ((waits_for_client && now > connection->deadline) || has_left(connection)) connection_drop(connection);
}

void connection_close(HttpConnection *connection) {
    output_send(connection);
    connection_drop(connection);
}

static HttpConnection *connection_new(HttpServer *server) {
    HttpConnection *connection = NEW(HttpConnection, 1);
    connection->server = server;
    connection->holding.quota = server->quota;
    connection->socket.data = connection;
    uv_tcp_init(server->listener.loop, &connection->socket);
    LIST_INSERT_HEAD(&server->connections, connection, link);
    http_request_init(&connection->request);
    connection_renew_deadline(connection);
    connection_measure(connection);
    return connection;
}

static void begin_reading(HttpConnection *connection, int status) {
    if (status != 0 || quota_is_overdrawn(connection->server->quota) ||
        uv_tcp_nodelay(&connection->socket, true) != 0 ||
        uv_read_start(stream_of(connection), lend_read_space, on_read) != 0)
        connection_drop(connection);
}

void connection_accept(uv_stream_t *listener, int status) {
    if (status < 0) return; // out of descriptors, libuv closes those that wait
    HttpConnection *connection = connection_new(listener->data);
    begin_reading(connection, uv_accept(listener, stream_of(connection)));
}

void connection_adopt(HttpServer *server, int descriptor) {
    HttpConnection *connection = connection_new(server);
    int status = uv_tcp_open(&connection->socket, descriptor);
    if (status != 0) close(descriptor);
    begin_reading(connection, status);
}

uv_loop_t *http_loop(const HttpConnection *connection) {
    return connection->socket.loop;
}

bool http_is_on_loopback(const HttpConnection *connection) {
    return connection->server->on_loopback;
}

void http_on_leave(HttpConnection *connection, void (*callback)(void *context), void *context) {
    connection->on_leave = callback;
    connection->leave_context = context;
}
