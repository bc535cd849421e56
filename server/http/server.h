// An HTTP/1.1 server on one libuv loop. Nothing is written at once: whatever a turn of the loop adds to a
// connection leaves in one write before the loop sleeps. So no call here ever calls back.
#pragma once

#include <uv.h>

#include "base/quota.h"
#include "server/http/request.h"

typedef struct HttpServer HttpServer;
typedef struct HttpConnection HttpConnection;

// The request is valid during a call; the connection is, until the reply ends or the client leaves. A
// connection has one request at a time.
typedef struct {
    // Gets each request as soon as its head is there. If it replies, which it must do at once or not at all,
    // the body is never held.
    void (*on_head)(void *context, HttpConnection *connection, const HttpRequest *request);
    // Gets the others when they are complete, and those that cannot be read. It may take the body.
    void (*on_request)(void *context, HttpConnection *connection, HttpRequest *request);
    void *context;
} HttpHandler;

// The connections' buffers count in the quota.
HttpServer *http_server_new(uv_loop_t *loop, double idle_seconds, Quota *quota, HttpHandler handler);
// Takes the port; clients are turned away until http_server_listen.
bool http_server_bind(HttpServer *server, const char *host, int port, Error *error);
bool http_server_listen(HttpServer *server, Error *error);
const char *http_server_url(const HttpServer *server);
// Stops listening, and closes each connection once every request that has reached it is answered. The
// callback comes when none is left, and must close the server.
void http_server_drain(HttpServer *server, void (*on_drained)(void *context), void *context);
// Sends what it can without waiting, and closes every connection. Free it once the loop has ended.
void http_server_close(HttpServer *server);
void http_server_free(HttpServer *server);

uv_loop_t *http_loop(const HttpConnection *connection);
// A handler that replies later must ask to be told if the client leaves first.
void http_on_leave(HttpConnection *connection, void (*callback)(void *context), void *context);
// Whether the server listens on an address that only its own machine can reach.
bool http_is_on_loopback(const HttpConnection *connection);
// The status for a request whose holding was refused: 429, or `never` if waiting cannot help.
int http_status_of_denial(const Holding *holding, int never, Error *error);

// For the coming reply. The value must hold no line break; a request's header never does.
void http_add_header(HttpConnection *connection, const char *name, Str value);
// A whole reply: JSON, or empty.
void http_reply(HttpConnection *connection, int status, Str json);
void http_reply_as(HttpConnection *connection, int status, const char *content_type, Str body);

// A reply in parts. The first is of server-sent events. The second is JSON with the status 200, which is sent
// whole if it ends before it runs out of room, and else in chunks.
void http_stream_begin(HttpConnection *connection);
void http_long_reply_begin(HttpConnection *connection);
// Where to append, until the loop next sleeps.
Buffer *http_stream(HttpConnection *connection);
// How many bytes a writer may add in one go, give or take its last item; perhaps none. So a slow reader costs
// little memory, and a long reply holds nobody up.
size_t http_room(const HttpConnection *connection);
// Calls back once, with the context of http_on_leave, in a later turn of the loop in which there is room.
void http_await_room(HttpConnection *connection, void (*callback)(void *context));
void http_stream_end(HttpConnection *connection);
// Ends it so that the client can tell that something is missing.
void http_stream_cut(HttpConnection *connection);
