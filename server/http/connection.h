// What the server and its connections know of each other. Only this folder includes it.
#pragma once

#include <sys/queue.h>

#include "server/http/server.h"

enum { READ_SIZE = 64 << 10 };

typedef enum { READING, ANSWERING, STREAMING, CLOSING, LINGERING, CLOSED } Phase;

struct HttpConnection {
    uv_tcp_t socket;
    HttpServer *server;
    Phase phase;
    uint64_t deadline; // in the loop's milliseconds; counts only while we wait for the client
    void (*on_leave)(void *context);
    void (*on_room)(void *context); // or NULL
    void *leave_context;
    Holding holding; // this struct and all its buffers

    Buffer input;
    size_t parsed; // of the input; 0 between turns
    bool input_paused, input_ended;
    HttpRequest request;

    // Output moves from left to right.
    Buffer headers, parts, unsent, sending;
    bool gathers;        // the parts wait, in the hope of a whole reply
    size_t undelivered;  // to the client when last looked at, or SIZE_MAX if more was written since
    size_t probes;       // bytes of the next status line or chunk size that were sent ahead
    uint64_t next_probe; // in the loop's milliseconds
    uv_write_t write;
    uv_shutdown_t shutdown;

    LIST_ENTRY(HttpConnection) link;
    TAILQ_ENTRY(HttpConnection) due_link;
    bool due;
};

struct HttpServer {
    uv_tcp_t listener;
    uv_prepare_t before_sleep;
    uv_idle_t insomnia; // keeps the loop awake while connections are due
    uv_timer_t sweeper;
    uint64_t idle_ms;
    Quota *quota;
    bool on_loopback;
    void (*on_drained)(void *context); // set while it drains
    void *drain_context;
    HttpHandler handler;
    LIST_HEAD(, HttpConnection) connections;
    TAILQ_HEAD(, HttpConnection) due; // those that have work to do before the loop sleeps
    size_t due_count;
    Buffer url;
    char read_space[READ_SIZE];
};

static inline uv_stream_t *stream_of(HttpConnection *connection) {
    return (uv_stream_t *)&connection->socket;
}

// In connection.c.

// The listener's callback.
void connection_accept(uv_stream_t *listener, int status);
// For a socket that is already accepted.
void connection_adopt(HttpServer *server, int descriptor);
int connection_descriptor(const HttpConnection *connection);
void connection_set_due(HttpConnection *connection, bool due);
void connection_renew_deadline(HttpConnection *connection);
// Brings its holding up to date.
void connection_measure(HttpConnection *connection);
// Whether bytes have arrived that are not yet parsed, here or in the kernel.
bool connection_has_input(const HttpConnection *connection);
// One turn of a connection that is due. If it has more to do, it goes to the end of the line.
void connection_advance(HttpConnection *connection);
// Drops it if its client has left, or has kept it waiting for too long.
void connection_check(HttpConnection *connection);
void connection_drop(HttpConnection *connection);
// Sends what it can without waiting.
void connection_close(HttpConnection *connection);

// In output.c. Those that return a bool return false if the connection is of no further use.

bool output_send(HttpConnection *connection);
// Finds out whether a client that we do not hear from is still there.
bool output_probe(HttpConnection *connection);
// Whether the client has taken more since the last call.
bool output_has_moved(HttpConnection *connection);
