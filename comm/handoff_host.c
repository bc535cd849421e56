// The hand-off through shared host memory. Each pair of stages has a few slots, which a message's chunks take
// in turn, so that one is copied in while another is copied out. Only the host waits: no kernel spins.
#include "base/numbers.h"
#include "comm/handoff.h"

enum { SLOTS = 2, SLOT_BYTES = 4 << 20, GRAIN = 64 << 10 };

typedef struct {
    char bytes[SLOT_BYTES];
    union {
        unsigned is_full;
        char padding[GRAIN]; // to whole pages, which are registered
    };
} Slot;

// What a host call is to do. Graphs point to it, so there is one for every size that a chunk rounds to.
typedef struct {
    Slot *slot;
    char *near; // what the device copies to or from: the slot itself, or else staging memory
    size_t size;
} HostCall;

typedef HostCall HostCalls[SLOTS][SLOT_BYTES / GRAIN];

typedef struct {
    Handoff handoff;
    HostCalls incoming, outgoing;
} HostHandoff;

static void await_room(void *context) {
    futex_await_change(&((HostCall *)context)->slot->is_full, true);
}

static void post(void *context) {
    const HostCall *call = context;
    if (call->near != call->slot->bytes) memcpy(call->slot->bytes, call->near, call->size);
    futex_store(&call->slot->is_full, true);
}

static void fetch(void *context) {
    const HostCall *call = context;
    futex_await_change(&call->slot->is_full, false);
    if (call->near != call->slot->bytes) memcpy(call->near, call->slot->bytes, call->size);
}

static void make_room(void *context) {
    futex_store(&((HostCall *)context)->slot->is_full, false);
}

static void move_chunks(HostHandoff *host, char *values, size_t bytes, bool sends) {
    Device *device = host->handoff.device;
    for (size_t done = 0; done < bytes; done += SLOT_BYTES) {
        size_t size = MIN(bytes - done, SLOT_BYTES);
        HostCall *call =
            &(sends ? host->outgoing : host->incoming)[done / SLOT_BYTES % SLOTS][(size - 1) / GRAIN];
        device->ops->call_host(device, sends ? await_room : fetch, call);
        device->ops->copy(device, sends ? call->near : values + done, sends ? values + done : call->near,
                          size);
        device->ops->call_host(device, sends ? post : make_room, call);
    }
}

static void host_send(Handoff *handoff, const float *values, size_t count) {
    move_chunks((HostHandoff *)handoff, (char *)values, count * sizeof *values, true);
}

static void host_receive(Handoff *handoff, float *values, size_t count) {
    move_chunks((HostHandoff *)handoff, (char *)values, count * sizeof *values, false);
}

static bool prepare(Device *device, HostCalls calls, Slot *slots, bool register_host, Error *error) {
#ifdef LOCKSTEP_CUDA
    if (device->is_gpu && register_host && !host_memory_register(slots, SLOTS * sizeof *slots, error))
        return false;
#endif
    for (int i = 0; i < SLOTS; i++) {
        bool is_reached = !device->is_gpu || register_host;
        char *near = is_reached ? slots[i].bytes : device->ops->allocate_staging(device, SLOT_BYTES);
        if (!near) return error_set(error, "cannot pin host memory for the stages' messages");
        for (size_t size = GRAIN; size <= SLOT_BYTES; size += GRAIN)
            calls[i][size / GRAIN - 1] = (HostCall){&slots[i], near, size};
    }
    return true;
}

Handoff *host_handoff_open(Device *device, RankGroup *stages, bool register_host, Error *error) {
    int stage = stages->rank, last = stages->rank_count - 1;
    Slot(*after)[SLOTS] = rank_group_share_memory(stages, last * sizeof *after, error);
    if (!after) return NULL;
    HostHandoff *host = NEW(HostHandoff, 1);
    host->handoff = (Handoff){host_send, host_receive, "host memory", device};
    if ((stage == 0 || prepare(device, host->incoming, after[stage - 1], register_host, error)) &&
        (stage == last || prepare(device, host->outgoing, after[stage], register_host, error)))
        return &host->handoff;
    free(host);
    return NULL;
}
