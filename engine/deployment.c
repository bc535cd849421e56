#include "engine/deployment.h"

#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "comm/faults.h"
#include "engine/nodes/follower.h"

// Ranks open each other's memory through /proc, which takes one kernel, one view of its processes, and one
// user.
static void identify_machine(NodeFacts *node, const char *host) {
    char boot[40] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (file && !fgets(boot, sizeof boot, file)) *boot = '\0';
    if (file) fclose(file);
    struct stat view = {0};
    stat("/proc/self/ns/pid", &view);
    snprintf(node->machine, sizeof node->machine, "%.40s %s %lu %u %d", host, boot,
             (unsigned long)view.st_ino, getuid(), faults_set_node_apart() ? getpid() : 0);
}

// A launcher may have given each node cores, or a number of threads, of its own.
static int identify_cores(int node_rank) {
    cpu_set_t allowed;
    if (getenv("OMP_NUM_THREADS") || sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return -1 - node_rank;
    int first = 0;
    while (!CPU_ISSET(first, &allowed)) first++;
    return first;
}

// A GPU that cannot be used is refused, so the CPU is only for machines that have none.
DeviceKind deployment_find_device(MachineFacts *facts, bool *gathered) {
    if (gpus_are_hidden()) return DEVICE_CPU;
    if (machine_has_gpu()) return DEVICE_CUDA;
    facts_gather(facts);
    *gathered = true;
    Arena arena = {0};
    PathChoice *choice = ARENA_NEW(&arena, PathChoice, 1);
    choose_paths(&arena, facts, (CommWishes){0}, choice);
    DeviceKind kind = choice->no_gpu ? DEVICE_CPU : DEVICE_CUDA;
    arena_free(&arena);
    return kind;
}

static bool describe_node(const EngineOptions *options, const NodeOptions *nodes, NodeFacts *node,
                          Error *error) {
    char host[64] = "";
    gethostname(host, sizeof host - 1);
    snprintf(node->name, sizeof node->name, "node %d (%s)", nodes->rank, host);
    identify_machine(node, host);
    node->cores = identify_cores(nodes->rank);
    facts_clear(&node->facts);
    node->facts.nodes = nodes->count;
    if (!facts_set_ranks(&node->facts, ranks_in_all(options->layout) / nodes->count, options->devices, error))
        return false;
    bool gathered = false;
    node->device = options->device.kind;
    if (node->device == DEVICE_AUTO) node->device = deployment_find_device(&node->facts, &gathered);
    if (node->device == DEVICE_CUDA && !gathered) facts_gather(&node->facts);
    return true;
}

static bool gather_nodes(Deployment *deployment, const NodeOptions *nodes, Error *error) {
    if (nodes->count > 1) deployment->cluster = cluster_open(nodes, deployment->nodes, error);
    return nodes->count == 1 || deployment->cluster;
}

Deployment *deployment_open(const EngineOptions *options, const NodeOptions *nodes, Error *error) {
    Deployment *deployment = NEW(Deployment, 1);
    deployment->nodes = NEW(NodeFacts, nodes->count);
    if (describe_node(options, nodes, deployment->nodes, error) && gather_nodes(deployment, nodes, error) &&
        rank_map_join(&deployment->map, deployment->nodes, nodes->count, error))
        return deployment;
    deployment_close(deployment, error->message);
    return NULL;
}

void deployment_close(Deployment *deployment, const char *cause) {
    if (!deployment) return;
    if (deployment->cluster) cluster_close(deployment->cluster, cause);
    free(deployment->nodes);
    free(deployment);
}

bool deployment_follow(const EngineOptions *options, const NodeOptions *nodes, Error *error) {
    NodeFacts *own = NEW(NodeFacts, 1);
    bool ok = describe_node(options, nodes, own, error) && follow_first_node(nodes, own, options, error);
    free(own);
    return ok;
}
