#include "engine/worker/ties.h"

#include <unistd.h>

static void exchange_through_front(Courier *courier, const void *own, void *all, size_t size) {
    Company *company = (Company *)courier;
    Note note = {company->circle, .size = size};
    memcpy(note.bytes, own, size);
    Buffer message = {0};
    channel_send(company->channel, note_encode(&message, &note));
    buffer_free(&message);
    if (!channel_await_message(company->channel, INFINITY)) _exit(0); // the front holds the deadline
    Str reply = channel_take(company->channel);
    memcpy(all, reply.data, reply.size);
}

// A stage or a pipeline that has all of the engine's ranks uses the engine's meeting. NULL on error.
static Meeting *meet(Ties *ties, Channel *channel, const Assignment *assignment, Circle circle,
                     Error *error) {
    if (ties->company_count > 0 && circle.count == ties->companies[0].circle.count)
        return &ties->companies[0].meeting;
    Company *company = &ties->companies[ties->company_count++];
    *company = (Company){{exchange_through_front}, channel, .circle = circle};
    bool met =
        meeting_open(&company->meeting, &company->courier, (assignment->rank - circle.first) / circle.stride,
                     circle.count, assignment->placement.machine, error);
    return met ? &company->meeting : NULL;
}

bool ties_open(Ties *ties, Channel *channel, const Assignment *assignment, Device *device, Error *error) {
    Layout layout = assignment->options.layout;
    int size = layout.tensor_size, place = assignment->rank % size;
    Meeting *engine = meet(ties, channel, assignment, (Circle){0, 1, ranks_of_engine(layout)}, error);
    if (!engine) return false;
    Meeting *stage = meet(ties, channel, assignment, (Circle){assignment->rank - place, 1, size}, error);
    if (!stage) return false;
    ties->pipeline = meet(ties, channel, assignment, (Circle){place, size, layout.stages}, error);
    if (!ties->pipeline) return false;
    ties->peers = (Peers){*engine, .ranks_on_device = assignment->placement.ranks_on_gpu,
                          .all_ranks_on_device = assignment->placement.all_ranks_on_gpu};
    if (size == 1) return true;
    Link link = {device, stage, assignment->width, .gather_bytes = assignment->gather_bytes};
    ties->peers.comm = comm_create(&link, &assignment->path, error);
    return ties->peers.comm != NULL;
}

static void describe_routes(const Peers *peers, Report *report) {
    Buffer routes = {0};
    if (peers->comm) comm_describe(peers->comm, &routes);
    if (peers->handoff)
        buffer_printf(&routes, "%s%s between stages", peers->comm ? ", and by " : "", peers->handoff->name);
    SET_FACT_TEXT(report->routes, buffer_str(&routes));
    buffer_free(&routes);
}

bool ties_try(Ties *ties, const Assignment *assignment, Device *device, CommPath trial, Report *report) {
    Peers *peers = &ties->peers;
    TrialFacts outcome = {.result = TRIAL_PASSED};
    for (int size = 0; size < LATENCY_SIZES; size++) outcome.microseconds[size] = UNKNOWN;
    if (peers->comm) comm_try(peers->comm, trial, &outcome);
    if (outcome.result == TRIAL_PASSED && assignment->options.layout.stages > 1 &&
        trial == path_last_trial(&assignment->path))
        peers->handoff = handoff_try(device, ties->pipeline, &assignment->path, &outcome);

    *report = (Report){.result = outcome.result};
    memcpy(report->microseconds, outcome.microseconds, sizeof report->microseconds);
    error_set(&report->error, "%s", outcome.detail);
    if (outcome.result == TRIAL_PASSED) describe_routes(peers, report);
    return outcome.result == TRIAL_PASSED;
}

void ties_close(Ties *ties) {
    comm_close(ties->peers.comm);
    free(ties->peers.handoff);
}
