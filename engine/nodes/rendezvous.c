#include "engine/nodes/rendezvous.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"
#include "engine/nodes/handshake.h"

// A node says who it is as soon as it is admitted.
enum { HELLO_SECONDS = 5, LONGEST_VALUE = 120 };

static Str cut_at(Str *rest, char separator) {
    const char *found = memchr(rest->data, separator, rest->size);
    size_t size = found ? (size_t)(found - rest->data) : rest->size;
    Str head = str_slice(*rest, 0, size);
    *rest = str_slice(*rest, MIN(size + 1, rest->size), rest->size);
    return head;
}

// The build comes first among the settings, and with it all the others' names are the same.
static bool check_settings(Str ours, Str theirs, Str name, Error *error) {
    while (ours.size) {
        Str own = cut_at(&ours, '\n'), other = cut_at(&theirs, '\n');
        if (str_equal(own, other)) continue;
        Str setting = cut_at(&own, '\t');
        cut_at(&other, '\t');
        return error_set(error, "the nodes differ in %.*s: node 0 has %.*s, but %.*s has %.*s",
                         STR_ARGS(setting), (int)MIN(own.size, LONGEST_VALUE), own.data, STR_ARGS(name),
                         (int)MIN(other.size, LONGEST_VALUE), other.data);
    }
    return true;
}

typedef struct {
    const NodeOptions *options;
    NodeFacts *nodes; // one that has not come has no name
    Wire *wires;
    int present;
} Rendezvous;

static bool take_hello(Rendezvous *rendezvous, Wire *wire, Str hello, Error *error) {
    Str name = part_take(&hello), settings = part_take(&hello);
    if (!check_settings(str_from(rendezvous->options->settings), settings, name, error)) return false;
    int rank; // below the count of nodes, on which they have agreed
    memcpy(&rank, part_take(&hello).data, sizeof rank);
    NodeFacts *node = &rendezvous->nodes[rank];
    if (*node->name)
        return error_set(error, "%s has come already, and now %.*s: give each its own --node-rank",
                         node->name, STR_ARGS(name));
    memcpy(node, part_take(&hello).data, sizeof *node);
    socket_interface(wire->channel.socket, rendezvous->nodes[0].interface);
    rendezvous->wires[rank] = *wire;
    rendezvous->present++;
    log_info("%s has joined", node->name);
    return true;
}

static bool welcome(Rendezvous *rendezvous, Wire wire, Error *error) {
    Frame frame;
    if (!channel_await_message(&wire.channel, clock_seconds() + HELLO_SECONDS) || !wire_take(&wire, &frame)) {
        wire_close(&wire, wire.is_corrupt ? "this node's first message was changed on the way"
                                          : "this node did not say in time who it is");
        return true; // it counts as missing
    }
    if (take_hello(rendezvous, &wire, frame.body, error)) return true;
    wire_close(&wire, error->message);
    return false;
}

static bool check_those_present(Rendezvous *rendezvous, Error *error) {
    for (int rank = 1; rank < rendezvous->options->count; rank++) {
        Wire *wire = &rendezvous->wires[rank];
        if (!*rendezvous->nodes[rank].name) continue;
        wire_pump(wire);
        Frame goodbye; // nothing else can come yet
        bool has_left = wire_take(wire, &goodbye);
        if (!has_left && !wire_failure(wire)) continue;
        Str cause = has_left ? goodbye.body : str_from(wire_failure(wire));
        return error_set(error, "%s is lost: %.*s", rendezvous->nodes[rank].name, STR_ARGS(cause));
    }
    return true;
}

static bool name_the_missing(const Rendezvous *rendezvous, const Listener *listener, Error *error) {
    Buffer missing = {0};
    for (int rank = 1; rank < rendezvous->options->count; rank++) {
        if (!*rendezvous->nodes[rank].name)
            buffer_printf(&missing, "%snode %d", missing.size ? ", " : "", rank);
    }
    error_set(error, "missing after %g s at %s (see --dist-timeout): %s", rendezvous->options->seconds,
              listener_address(listener), missing.data);
    buffer_free(&missing);
    return false;
}

bool rendezvous_host(const NodeOptions *options, NodeFacts *nodes, Wire *wires, Error *error) {
    Listener *listener = listener_open(options, error);
    if (!listener) return false;
    log_info("waiting up to %g s for the other nodes at %s", options->seconds, listener_address(listener));
    Rendezvous rendezvous = {options, nodes, wires, .present = 1};
    double deadline = clock_seconds() + options->seconds;
    bool ok = true;
    while (ok && rendezvous.present < options->count) {
        Session session;
        int socket = listener_accept(listener, POLL_MILLISECONDS / 1000.0, &session);
        ok = socket >= 0 ? welcome(&rendezvous, wire_open(socket, &session), error)
                         : clock_seconds() < deadline || name_the_missing(&rendezvous, listener, error);
        ok = ok && check_those_present(&rendezvous, error);
    }
    listener_close(listener);
    for (int rank = 1; !ok && rank < options->count; rank++) {
        if (*nodes[rank].name) wire_close(&wires[rank], error->message);
    }
    return ok;
}

bool rendezvous_join(const NodeOptions *options, NodeFacts *own, Wire *wire, Error *error) {
    log_info("waiting up to %g s for node 0 at %s port %d", options->seconds, options->address,
             options->port);
    Session session;
    int socket = connect_to_first_node(options, &session, error);
    if (socket < 0) return false;
    *wire = wire_open(socket, &session);
    socket_interface(socket, own->interface);
    Buffer hello = {0};
    part_put(&hello, own->name, strlen(own->name));
    part_put(&hello, options->settings, strlen(options->settings));
    part_put(&hello, &options->rank, sizeof options->rank);
    part_put(&hello, own, sizeof *own);
    wire_send(wire, (Frame){FRAME_HELLO, .body = buffer_str(&hello)});
    buffer_free(&hello);
    return true;
}
