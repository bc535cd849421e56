// An X25519 key exchange, authenticated by the cluster key. The first node sends a greeting with a public key
// that it has made for this connection. The joining node answers with one of its own and a proof, which is an
// HMAC of its role and both public keys. If that is right, the first node sends its own proof.
#include "engine/nodes/handshake.h"

#include <errno.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <sodium.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"
#include "engine/link/channel.h"

enum {
    PUBLIC_KEY_BYTES = crypto_kx_PUBLICKEYBYTES,
    PROOF_BYTES = crypto_auth_hmacsha256_BYTES,
    NAME_BYTES = 96
};
enum { MOST_CONNECTIONS = 128, MOST_WARNINGS = 16, ANSWER_SECONDS = 5, RETRY_MICROSECONDS = 100000 };
_Static_assert(CIPHER_KEY_BYTES == crypto_kx_SESSIONKEYBYTES, "the exchange makes the ciphers' keys");
static const char MAGIC[16] = "lockstep wire 2";

typedef struct {
    char magic[sizeof MAGIC];
    unsigned char public_key[PUBLIC_KEY_BYTES];
} Greeting;

typedef struct {
    unsigned char public_key[PUBLIC_KEY_BYTES], proof[PROOF_BYTES];
} Reply;

typedef struct {
    int socket; // or -1
    char name[NAME_BYTES];
    unsigned char secret_key[crypto_kx_SECRETKEYBYTES];
    Greeting greeting;
    Reply reply;
    size_t received;
} Connection;

struct Listener {
    const char *key;
    int socket;
    char name[NAME_BYTES];
    Connection connections[MOST_CONNECTIONS]; // a ring, in which a newcomer takes the place of the oldest
    size_t arrivals;
    int warnings;
};

static void prove(unsigned char *proof, const char *key, const char *role, const Greeting *greeting,
                  const Reply *reply) {
    crypto_auth_hmacsha256_state state;
    crypto_auth_hmacsha256_init(&state, (const unsigned char *)key, strlen(key));
    crypto_auth_hmacsha256_update(&state, (const unsigned char *)role, strlen(role));
    crypto_auth_hmacsha256_update(&state, greeting->public_key, PUBLIC_KEY_BYTES);
    crypto_auth_hmacsha256_update(&state, reply->public_key, PUBLIC_KEY_BYTES);
    crypto_auth_hmacsha256_final(&state, proof);
}

static bool is_proof(const unsigned char *proof, const char *key, const char *role, const Greeting *greeting,
                     const Reply *reply) {
    unsigned char right[PROOF_BYTES];
    prove(right, key, role, greeting, reply);
    return sodium_memcmp(proof, right, PROOF_BYTES) == 0;
}

// Addresses.

// NULL on error.
static struct addrinfo *resolve(const NodeOptions *options, Error *error) {
    if (sodium_init() < 0) die("libsodium does not start");
    char port[16];
    snprintf(port, sizeof port, "%d", options->port);
    struct addrinfo *found = NULL;
    int status = getaddrinfo(options->address, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (status)
        error_set(error, "cannot resolve --master-addr %.200s: %s", options->address, gai_strerror(status));
    return status ? NULL : found;
}

static void write_host(const struct sockaddr *address, char host[NAME_BYTES]) {
    socklen_t size = address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    if (getnameinfo(address, size, host, NAME_BYTES, NULL, 0, NI_NUMERICHOST) != 0) *host = '\0';
}

void socket_interface(int socket, char name[16]) {
    struct sockaddr_storage own = {0};
    struct ifaddrs *all;
    *name = '\0';
    if (getsockname(socket, (struct sockaddr *)&own, &(socklen_t){sizeof own}) != 0 || getifaddrs(&all) != 0)
        return;
    char wanted[NAME_BYTES], host[NAME_BYTES];
    write_host((struct sockaddr *)&own, wanted);
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        if (!each->ifa_addr || each->ifa_addr->sa_family != own.ss_family) continue;
        write_host(each->ifa_addr, host);
        if (strcmp(host, wanted) == 0) snprintf(name, 16, "%s", each->ifa_name);
    }
    freeifaddrs(all);
}

// The first node.

static int listen_on(const struct addrinfo *address) {
    int listener = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (listener < 0 ||
        (bind(listener, address->ai_addr, address->ai_addrlen) == 0 && listen(listener, SOMAXCONN) == 0))
        return listener;
    int cause = errno;
    close(listener);
    errno = cause;
    return -1;
}

Listener *listener_open(const NodeOptions *options, Error *error) {
    struct addrinfo *found = resolve(options, error);
    if (!found) return NULL;
    Listener *listener = NEW(Listener, 1);
    *listener = (Listener){options->key, .socket = -1};
    for (int i = 0; i < MOST_CONNECTIONS; i++) listener->connections[i].socket = -1;
    for (const struct addrinfo *address = found; address && listener->socket < 0;
         address = address->ai_next) {
        write_host(address->ai_addr, listener->name);
        snprintf(strchr(listener->name, '\0'), 16, " port %d", options->port);
        listener->socket = listen_on(address);
    }
    if (listener->socket < 0) {
        error_set(error, "cannot listen for the other nodes on %s: %s; %s", listener->name, strerror(errno),
                  errno == EADDRINUSE ? "give all nodes another --master-port"
                                      : "--master-addr must be an address of node 0");
        free(listener);
        listener = NULL;
    }
    freeaddrinfo(found);
    // Debian maps a machine's own name to 127.0.1.1.
    if (listener && strncmp(listener->name, "127.", 4) == 0 && strncmp(options->address, "127.", 4) != 0 &&
        strcmp(options->address, "localhost") != 0)
        log_warning("%s is %s here, which no other machine can reach: for those, give node 0's IP address as "
                    "--master-addr",
                    options->address, listener->name);
    return listener;
}

static void disconnect(Connection *connection) {
    if (connection->socket >= 0) close(connection->socket);
    connection->socket = -1;
    sodium_memzero(connection->secret_key, sizeof connection->secret_key);
}

void listener_close(Listener *listener) {
    for (int i = 0; i < MOST_CONNECTIONS; i++) disconnect(&listener->connections[i]);
    close(listener->socket);
    free(listener);
}

const char *listener_address(const Listener *listener) {
    return listener->name;
}

static void greet(Listener *listener) {
    struct sockaddr_storage address = {0};
    int socket = accept4(listener->socket, (struct sockaddr *)&address, &(socklen_t){sizeof address},
                         SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0) return;
    Connection *connection = &listener->connections[listener->arrivals++ % MOST_CONNECTIONS];
    disconnect(connection);
    *connection = (Connection){.socket = socket};
    write_host((struct sockaddr *)&address, connection->name);
    memcpy(connection->greeting.magic, MAGIC, sizeof MAGIC);
    crypto_kx_keypair(connection->greeting.public_key, connection->secret_key);
    send(socket, &connection->greeting, sizeof connection->greeting, MSG_NOSIGNAL);
}

// Whether it has now shown the key.
static bool hear(Listener *listener, Connection *connection, Session *session) {
    ssize_t count = recv(connection->socket, (char *)&connection->reply + connection->received,
                         sizeof connection->reply - connection->received, 0);
    if (count <= 0) disconnect(connection);
    if (count <= 0 || (connection->received += count) < sizeof connection->reply) return false;
    unsigned char proof[PROOF_BYTES] = {0}; // which tells a node with another key so
    bool is_ours = is_proof(connection->reply.proof, listener->key, "joining node", &connection->greeting,
                            &connection->reply) &&
                   crypto_kx_server_session_keys(session->receiving.key, session->sending.key,
                                                 connection->greeting.public_key, connection->secret_key,
                                                 connection->reply.public_key) == 0;
    if (is_ours) prove(proof, listener->key, "first node", &connection->greeting, &connection->reply);
    send(connection->socket, proof, sizeof proof, MSG_NOSIGNAL);
    if (is_ours) return true;
    if (listener->warnings++ < MOST_WARNINGS)
        log_warning("%s was turned away, since it does not hold this LOCKSTEP_CLUSTER_KEY", connection->name);
    disconnect(connection);
    return false;
}

int listener_accept(Listener *listener, double seconds, Session *session) {
    *session = (Session){0};
    struct pollfd interests[MOST_CONNECTIONS + 1] = {[MOST_CONNECTIONS] = {listener->socket, POLLIN, 0}};
    for (int i = 0; i < MOST_CONNECTIONS; i++)
        interests[i] = (struct pollfd){listener->connections[i].socket, POLLIN, 0};
    poll(interests, COUNT_OF(interests), poll_milliseconds(seconds));
    for (int i = 0; i < MOST_CONNECTIONS; i++) {
        if (!interests[i].revents || !hear(listener, &listener->connections[i], session)) continue;
        listener->connections[i].socket = -1;
        return interests[i].fd;
    }
    if (interests[MOST_CONNECTIONS].revents) greet(listener);
    return -1;
}

// A joining node.

typedef enum { CONNECTED, UNANSWERED, REFUSED } Attempt;

static bool receive(int socket, void *bytes, size_t size) {
    errno = ECONNRESET; // if it only ends
    return recv(socket, bytes, size, MSG_WAITALL) == (ssize_t)size;
}

// False if the greeting's public key is one that no key pair has.
static bool write_reply(Reply *reply, Session *session, const char *key, const Greeting *greeting) {
    unsigned char secret_key[crypto_kx_SECRETKEYBYTES];
    crypto_kx_keypair(reply->public_key, secret_key);
    prove(reply->proof, key, "joining node", greeting, reply);
    *session = (Session){0};
    int status = crypto_kx_client_session_keys(session->receiving.key, session->sending.key,
                                               reply->public_key, secret_key, greeting->public_key);
    sodium_memzero(secret_key, sizeof secret_key);
    return status == 0;
}

static Attempt shake_hands(int socket, const struct addrinfo *address, const char *key, Session *session,
                           Error *error) {
    struct timeval timeout = {.tv_sec = ANSWER_SECONDS};
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout); // which bounds connect too
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    Greeting greeting;
    Reply reply;
    unsigned char proof[PROOF_BYTES];
    if (connect(socket, address->ai_addr, address->ai_addrlen) == 0 &&
        receive(socket, &greeting, sizeof greeting)) {
        if (memcmp(greeting.magic, MAGIC, sizeof MAGIC) != 0 ||
            !write_reply(&reply, session, key, &greeting)) {
            error_set(error, "another program answers there, or another version of lockstep; give all nodes "
                             "another --master-port, or the same build");
            return REFUSED;
        }
        send(socket, &reply, sizeof reply, MSG_NOSIGNAL);
        if (receive(socket, proof, sizeof proof)) {
            error_set(error, "it holds another LOCKSTEP_CLUSTER_KEY; give all nodes the same");
            return is_proof(proof, key, "first node", &greeting, &reply) ? CONNECTED : REFUSED;
        }
    }
    error_set(error, "%s", errno == EAGAIN || errno == EINPROGRESS ? "no answer" : strerror(errno));
    return UNANSWERED;
}

// Tries each of the name's addresses once. A cluster may publish the name only once the first node runs.
static Attempt try_to_connect(const NodeOptions *options, int *connected, Session *session, Error *error) {
    struct addrinfo *found = resolve(options, error);
    Attempt attempt = UNANSWERED;
    for (const struct addrinfo *address = found; address && attempt == UNANSWERED;
         address = address->ai_next) {
        *connected = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
        attempt = shake_hands(*connected, address, options->key, session, error);
        if (attempt != CONNECTED) close(*connected);
    }
    if (found) freeaddrinfo(found);
    return attempt;
}

int connect_to_first_node(const NodeOptions *options, Session *session, Error *error) {
    double deadline = clock_seconds() + options->seconds;
    int connected = -1;
    Attempt attempt;
    while ((attempt = try_to_connect(options, &connected, session, error)) == UNANSWERED &&
           clock_seconds() < deadline)
        usleep(RETRY_MICROSECONDS);
    if (attempt == CONNECTED) return connected;
    if (attempt == REFUSED) {
        error_prefix(error, "cannot join node 0 at %.200s port %d", options->address, options->port);
    } else {
        error_prefix(error, "node 0 is missing at %.200s port %d after %g s (see --dist-timeout)",
                     options->address, options->port, options->seconds);
    }
    return -1;
}
