#include "engine/nodes/cluster.h"

#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/log.h"
#include "engine/nodes/rendezvous.h"

// The far end of a worker's channel.
typedef struct {
    Channel channel;
    uint32_t worker;
    int node, rank;
    bool has_exited;
} Tunnel;

struct Cluster {
    const NodeFacts *nodes;
    int count;
    pthread_t thread;
    int doorbell;

    pthread_mutex_t lock;   // for all that follows; nothing blocks while it is held
    Wire wires[MAX_GPUS];   // by node
    Error losses[MAX_GPUS]; // empty until it is lost
    ARRAY(Tunnel) tunnels;  // oldest first
    uint32_t workers_started;
    int wait_statuses[MAX_GPUS]; // by rank
    bool closing;
};

static bool is_lost(const Cluster *cluster, int node) {
    return *cluster->losses[node].message;
}

// The thread.

static void lose(Cluster *cluster, int node, Str cause) {
    if (is_lost(cluster, node)) return;
    error_set(&cluster->losses[node], "%s is lost: %.*s", cluster->nodes[node].name, STR_ARGS(cause));
    log_warning("%s", cluster->losses[node].message);
    wire_send(&cluster->wires[node], (Frame){FRAME_BYE, .body = str_from(cluster->losses[node].message)});
    cluster->wires[node].channel.ended = true;
}

static void deliver(Cluster *cluster, Frame frame) {
    for (Tunnel *tunnel = cluster->tunnels.items; tunnel < cluster->tunnels.items + cluster->tunnels.count;
         tunnel++) {
        if (tunnel->worker != frame.worker) continue;
        if (frame.kind == FRAME_MESSAGE) channel_send(&tunnel->channel, frame.body);
        if (frame.kind != FRAME_EXIT && frame.kind != FRAME_FROZEN) continue;
        memcpy(&cluster->wait_statuses[tunnel->rank], frame.body.data, sizeof(int));
        tunnel->has_exited = frame.kind == FRAME_EXIT;
    }
}

static void tend_wire(Cluster *cluster, int node) {
    Wire *wire = &cluster->wires[node];
    if (is_lost(cluster, node)) return;
    wire_pump(wire);
    for (Frame frame; wire_take(wire, &frame);) {
        if (frame.kind == FRAME_BYE) lose(cluster, node, frame.body);
        deliver(cluster, frame);
    }
    if (wire_failure(wire)) lose(cluster, node, str_from(wire_failure(wire)));
}

// Returns whether it stays open.
static bool tend_tunnel(Cluster *cluster, Tunnel *tunnel) {
    Wire *wire = &cluster->wires[tunnel->node];
    Channel *channel = &tunnel->channel;
    while (channel_has_message(channel))
        wire_send(wire, (Frame){FRAME_MESSAGE, tunnel->worker, channel_take(channel)});
    bool is_spent = tunnel->has_exited && channel->outgoing.size == 0;
    if (!channel->ended && !is_spent && !is_lost(cluster, tunnel->node)) return true;
    wire_send(wire, (Frame){FRAME_KILL, .worker = tunnel->worker});
    channel_close(channel);
    return false;
}

static void *run_thread(void *argument) {
    Cluster *cluster = argument;
    ARRAY(struct pollfd) interests = {0};
    pthread_mutex_lock(&cluster->lock);
    while (!cluster->closing) {
        size_t polled = cluster->tunnels.count, kept = 0;
        interests.count = 0;
        for (size_t i = 0; i < polled; i++)
            ARRAY_PUSH(&interests, channel_interest(&cluster->tunnels.items[i].channel));
        for (int node = 1; node < cluster->count; node++)
            ARRAY_PUSH(&interests, channel_interest(&cluster->wires[node].channel));
        ARRAY_PUSH(&interests, (struct pollfd){cluster->doorbell, POLLIN, 0});
        pthread_mutex_unlock(&cluster->lock);
        poll(interests.items, interests.count, POLL_MILLISECONDS);
        if (interests.items[interests.count - 1].revents) eventfd_read(cluster->doorbell, &(eventfd_t){0});
        pthread_mutex_lock(&cluster->lock);

        for (int node = 1; node < cluster->count; node++) tend_wire(cluster, node);
        for (size_t i = 0; i < cluster->tunnels.count; i++) {
            Tunnel *tunnel = &cluster->tunnels.items[i];
            if (i < polled && interests.items[i].revents) channel_pump(&tunnel->channel);
            if (tend_tunnel(cluster, tunnel)) cluster->tunnels.items[kept++] = *tunnel;
        }
        cluster->tunnels.count = kept;
    }
    pthread_mutex_unlock(&cluster->lock);
    free(interests.items);
    return NULL;
}

// Other threads.

Cluster *cluster_open(const NodeOptions *options, NodeFacts *nodes, Error *error) {
    Cluster *cluster = NEW(Cluster, 1);
    if (!rendezvous_host(options, nodes, cluster->wires, error)) {
        free(cluster);
        return NULL;
    }
    cluster->nodes = nodes;
    cluster->count = options->count;
    cluster->doorbell = eventfd(0, EFD_CLOEXEC);
    pthread_mutex_init(&cluster->lock, NULL);
    if (cluster->doorbell < 0 || pthread_create(&cluster->thread, NULL, run_thread, cluster) != 0)
        die("cannot start the thread that talks to the other nodes");
    return cluster;
}

void cluster_close(Cluster *cluster, const char *cause) {
    pthread_mutex_lock(&cluster->lock);
    cluster->closing = true;
    pthread_mutex_unlock(&cluster->lock);
    eventfd_write(cluster->doorbell, 1);
    pthread_join(cluster->thread, NULL);
    for (int node = 1; node < cluster->count; node++) wire_close(&cluster->wires[node], cause);
    for (size_t i = 0; i < cluster->tunnels.count; i++) channel_close(&cluster->tunnels.items[i].channel);
    free(cluster->tunnels.items);
    close(cluster->doorbell);
    pthread_mutex_destroy(&cluster->lock);
    free(cluster);
}

void cluster_announce_stop(Cluster *cluster) {
    pthread_mutex_lock(&cluster->lock);
    for (int node = 1; node < cluster->count; node++)
        wire_send(&cluster->wires[node], (Frame){.kind = FRAME_STOPPING});
    pthread_mutex_unlock(&cluster->lock);
}

const char *cluster_name(const Cluster *cluster, int node) {
    return cluster->nodes[node].name;
}

bool cluster_has_lost(Cluster *cluster, int node, Error *error) {
    if (node == 0) return false;
    pthread_mutex_lock(&cluster->lock);
    bool lost = is_lost(cluster, node);
    if (lost) *error = cluster->losses[node];
    pthread_mutex_unlock(&cluster->lock);
    return lost;
}

bool cluster_start_worker(Cluster *cluster, const Assignment *assignment, Channel *channel, Error *error) {
    int socket = channel_open_pair(channel, error), rank = assignment->first_rank + assignment->rank;
    if (socket < 0) return false;
    assignment_send(channel, assignment);
    pthread_mutex_lock(&cluster->lock);
    cluster->wait_statuses[rank] = SIGKILL; // unless its node says otherwise
    ARRAY_PUSH(
        &cluster->tunnels,
        (Tunnel){{.socket = socket}, ++cluster->workers_started, assignment->placement.node, .rank = rank});
    pthread_mutex_unlock(&cluster->lock);
    eventfd_write(cluster->doorbell, 1);
    return true;
}

int cluster_wait_status(Cluster *cluster, int rank) {
    pthread_mutex_lock(&cluster->lock);
    int status = cluster->wait_statuses[rank];
    pthread_mutex_unlock(&cluster->lock);
    return status;
}
