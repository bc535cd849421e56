#include "engine/worker/rank_groups.h"

#include <unistd.h>

static void all_gather_through_front(Bootstrap *bootstrap, const void *own, void *all, size_t size) {
    WorkerGroup *own_group = (WorkerGroup *)bootstrap;
    BootstrapMessage part = {own_group->range, .size = size};
    memcpy(part.bytes, own, size);
    Buffer message = {0};
    channel_send(own_group->channel, bootstrap_encode(&message, &part));
    buffer_free(&message);
    if (!channel_await_message(own_group->channel, INFINITY)) _exit(0); // the front holds the deadline
    Str reply = channel_take(own_group->channel);
    memcpy(all, reply.data, reply.size);
}

// A stage or a pipeline that has all of the engine's ranks uses the engine's group. NULL on error.
static RankGroup *join_group(RankGroups *groups, Channel *channel, const Assignment *assignment,
                             RankRange range, Error *error) {
    if (groups->count > 0 && range.count == groups->groups[0].range.count) return &groups->groups[0].group;
    WorkerGroup *own_group = &groups->groups[groups->count++];
    *own_group = (WorkerGroup){{all_gather_through_front}, channel, .range = range};
    bool joined = rank_group_open(&own_group->group, &own_group->bootstrap,
                                  (assignment->rank - range.first) / range.stride, range.count,
                                  assignment->placement.machine, error);
    return joined ? &own_group->group : NULL;
}

bool rank_groups_open(RankGroups *groups, Channel *channel, const Assignment *assignment, Device *device,
                      Error *error) {
    Layout layout = assignment->options.layout;
    int size = layout.tensor_size, place = assignment->rank % size;
    RankGroup *engine =
        join_group(groups, channel, assignment, (RankRange){0, 1, ranks_of_engine(layout)}, error);
    if (!engine) return false;
    RankGroup *stage =
        join_group(groups, channel, assignment, (RankRange){assignment->rank - place, 1, size}, error);
    if (!stage) return false;
    groups->pipeline =
        join_group(groups, channel, assignment, (RankRange){place, size, layout.stages}, error);
    if (!groups->pipeline) return false;
    groups->peers = (Peers){*engine, .ranks_on_device = assignment->placement.ranks_on_gpu,
                            .all_ranks_on_device = assignment->placement.all_ranks_on_gpu};
    if (size == 1) return true;
    TransportSetup setup = {device, stage, assignment->width, .gather_bytes = assignment->gather_bytes};
    groups->peers.comm = comm_create(&setup, &assignment->path, error);
    return groups->peers.comm != NULL;
}

static void describe_transports(const Peers *peers, Report *report) {
    Buffer transports = {0};
    if (peers->comm) comm_describe(peers->comm, &transports);
    if (peers->handoff)
        buffer_printf(&transports, "%s%s between stages", peers->comm ? ", and by " : "",
                      peers->handoff->name);
    SET_FACT_TEXT(report->transports, buffer_str(&transports));
    buffer_free(&transports);
}

bool rank_groups_try(RankGroups *groups, const Assignment *assignment, Device *device, CommPath trial,
                     Report *report) {
    Peers *peers = &groups->peers;
    TrialFacts outcome = {.result = TRIAL_PASSED};
    for (int size = 0; size < LATENCY_SIZES; size++) outcome.microseconds[size] = UNKNOWN;
    if (peers->comm) comm_try(peers->comm, trial, &outcome);
    if (outcome.result == TRIAL_PASSED && assignment->options.layout.stages > 1 &&
        trial == path_last_trial(&assignment->path))
        peers->handoff = handoff_try(device, groups->pipeline, &assignment->path, &outcome);

    *report = (Report){.result = outcome.result};
    memcpy(report->microseconds, outcome.microseconds, sizeof report->microseconds);
    error_set(&report->error, "%s", outcome.detail);
    if (outcome.result == TRIAL_PASSED) describe_transports(peers, report);
    return outcome.result == TRIAL_PASSED;
}

void rank_groups_close(RankGroups *groups) {
    comm_close(groups->peers.comm);
    free(groups->peers.handoff);
}
