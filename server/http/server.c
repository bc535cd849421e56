// The port, the connections' turns, and the server's end.
#include "server/http/server.h"

#include <errno.h>

#include "base/numbers.h"
#include "server/http/connection.h"

enum { CHECK_PERIOD_MS = 200 };

static void stay_awake(uv_idle_t *handle) {
    (void)handle;
}

static void advance_due_connections(uv_prepare_t *handle) {
    HttpServer *server = handle->data;
    for (size_t left = server->due_count; left > 0; left--) connection_advance(TAILQ_FIRST(&server->due));
    if (server->due_count) {
        uv_idle_start(&server->insomnia, stay_awake);
    } else {
        uv_idle_stop(&server->insomnia);
    }
    if (server->on_drained && LIST_EMPTY(&server->connections)) server->on_drained(server->drain_context);
}

static void check_connections(uv_timer_t *timer) {
    HttpServer *server = timer->data;
    for (HttpConnection *connection = LIST_FIRST(&server->connections), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, link);
        connection_check(connection);
    }
}

HttpServer *http_server_new(uv_loop_t *loop, double idle_seconds, Quota *quota, HttpHandler handler) {
    HttpServer *server = NEW(HttpServer, 1);
    server->quota = quota;
    server->idle_ms = (uint64_t)(idle_seconds * 1000);
    server->handler = handler;
    TAILQ_INIT(&server->due);
    uv_tcp_init(loop, &server->listener);
    uv_prepare_init(loop, &server->before_sleep);
    uv_idle_init(loop, &server->insomnia);
    uv_timer_init(loop, &server->sweeper);
    server->listener.data = server->before_sleep.data = server->sweeper.data = server;
    return server;
}

static bool refuse_address(const char *host, int port, int status, Error *error) {
    return error_set(error, "cannot listen on %s port %d: %s; choose another --host or --port", host, port,
                     uv_strerror(status));
}

static bool is_loopback(const struct sockaddr *address) {
    if (address->sa_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    const struct in6_addr *ipv6 = &((const struct sockaddr_in6 *)address)->sin6_addr;
    return IN6_IS_ADDR_LOOPBACK(ipv6) || (IN6_IS_ADDR_V4MAPPED(ipv6) && ipv6->s6_addr[12] == IN_LOOPBACKNET);
}

bool http_server_bind(HttpServer *server, const char *host, int port, Error *error) {
    bool is_ipv6 = strchr(host, ':');
    struct addrinfo hints = {.ai_family = is_ipv6 ? AF_INET6 : AF_INET, .ai_socktype = SOCK_STREAM};
    char port_text[16];
    snprintf(port_text, sizeof port_text, "%d", port);
    uv_getaddrinfo_t lookup;
    int status = uv_getaddrinfo(server->listener.loop, &lookup, NULL, host, port_text, &hints);
    if (status != 0) return refuse_address(host, port, status, error);
    status = uv_tcp_bind(&server->listener, lookup.addrinfo->ai_addr, 0);
    server->on_loopback = is_loopback(lookup.addrinfo->ai_addr);
    uv_freeaddrinfo(lookup.addrinfo);

    // libuv reports a taken port only here. Both families keep the port in the same place.
    struct sockaddr_in6 bound = {0};
    int size = sizeof bound;
    if (status == 0) status = uv_tcp_getsockname(&server->listener, (struct sockaddr *)&bound, &size);
    if (status != 0) return refuse_address(host, port, status, error);
    buffer_printf(&server->url, is_ipv6 ? "http://[%s]:%d" : "http://%s:%d", host, ntohs(bound.sin6_port));
    return true;
}

bool http_server_listen(HttpServer *server, Error *error) {
    int status = uv_listen((uv_stream_t *)&server->listener, SOMAXCONN, connection_accept);
    if (status != 0)
        return error_set(error, "cannot listen on %s: %s; choose another --port", server->url.data,
                         uv_strerror(status));
    uint64_t period = MIN(server->idle_ms / 4, CHECK_PERIOD_MS);
    uv_timer_start(&server->sweeper, check_connections, period, period);
    uv_prepare_start(&server->before_sleep, advance_due_connections);
    return true;
}

const char *http_server_url(const HttpServer *server) {
    return server->url.data;
}

// Closing the port would reset the connections that the kernel has made, whose requests may have arrived.
static void accept_those_waiting(HttpServer *server) {
    uv_os_fd_t listener = -1;
    uv_fileno((uv_handle_t *)&server->listener, &listener);
    for (int left = 2 * SOMAXCONN; left > 0; left--) { // more may come as fast as these go
        int descriptor = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (descriptor >= 0) connection_adopt(server, descriptor);
        if (descriptor < 0 && errno != ECONNABORTED) return;
    }
}

void http_server_drain(HttpServer *server, void (*on_drained)(void *context), void *context) {
    server->on_drained = on_drained;
    server->drain_context = context;
    accept_those_waiting(server);
    uv_close((uv_handle_t *)&server->listener, NULL);
    HttpConnection *connection;
    LIST_FOREACH(connection, &server->connections, link) connection_set_due(connection, true);
}

void http_server_close(HttpServer *server) {
    while (!LIST_EMPTY(&server->connections)) connection_close(LIST_FIRST(&server->connections));
    if (!server->on_drained) uv_close((uv_handle_t *)&server->listener, NULL);
    uv_close((uv_handle_t *)&server->before_sleep, NULL);
    uv_close((uv_handle_t *)&server->insomnia, NULL);
    uv_close((uv_handle_t *)&server->sweeper, NULL);
}

void http_server_free(HttpServer *server) {
    buffer_free(&server->url);
    free(server);
}
