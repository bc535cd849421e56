// The two collectives that a model needs, over one way of moving bytes between ranks. Like ops, they only
// enqueue and can be recorded. All ranks make the same calls in the same order, and get the same bits.
#pragma once

#include "comm/meeting.h"
#include "kernels/ops.h"

enum { MAX_GATHER_WIDTH = 1 << 20 };

// Logits whose columns are spread over the ranks. Those past `width` are padding.
typedef struct {
    float *out;        // [rows, width]
    const float *part; // [rows, part_width]: the columns from rank * part_width on
    int rows, width, part_width;
} Gather;

typedef struct Transport Transport;
struct Transport {
    // Ops.add_rmsnorm of the sum of all ranks' terms, rounded to bf16. `term` is spoilt.
    void (*add_rmsnorm)(Transport *transport, Residual *residual, Bf16 *term, const RmsNorm *norm);
    void (*gather)(Transport *transport, const Gather *gather);
    void (*close)(Transport *transport);
    Device *device;
};

// Every transport takes a stream this wide, even if it was opened for a narrower one.
enum { ALWAYS_ALLOWED_WIDTH = 4096 };

// What a transport is opened for.
typedef struct {
    Device *device;
    Meeting *meeting;
    int width;           // of the stream
    size_t gather_bytes; // the most that one rank's part of a Gather holds
    // In staging memory. A kernel that has waited `patience` seconds for a peer sets `stalled`, and goes on
    // with NaN.
    struct Watch {
        volatile float patience;
        volatile int stalled;
    } * watch;
} Link;

// As `die`, but with one of these statuses, which tell the engine to try another path.
enum { EXIT_STALLED = 71, EXIT_NCCL_FAILED = 72 };
void transport_die(int status, const char *message) __attribute__((noreturn));

// Each returns NULL on error.

// Copies through shared host memory, summed by the CPU. It asks nothing special of a device.
Transport *relay_open(const Link *link, Error *error);

// Only in builds with CUDA.

Transport *nccl_open(const Link *link, Error *error);

// Pins shared memory and maps it for this process's GPU.
bool host_memory_register(void *memory, size_t bytes, Error *error);

// Memory that each rank's kernels poll and its peers' kernels write.
typedef struct {
    void *of[MAX_RANKS]; // mailbox_bytes each, as this rank's GPU addresses them
    int rank, rank_count;
    int channels; // blocks that talk at once
    bool in_host_memory;
} Mailboxes;

size_t mailbox_bytes(const Mailboxes *mailboxes, int width);
// Empties this rank's mailbox. Nobody may write to it before that is done.
void mailbox_clear(const Link *link, const Mailboxes *mailboxes);
// Give each rank a cleared mailbox: in its GPU's memory, or in registered host memory.
bool mailboxes_over_ipc(const Link *link, Mailboxes *mailboxes, Error *error);
bool mailboxes_in_host_memory(const Link *link, Mailboxes *mailboxes, Error *error);
// One shot sends every term to every rank. Two shots take twice the latency, but 2 / rank_count of the
// bytes. Both give the same bits, and transports on the same mailboxes may be mixed freely.
Transport *mailbox_transport(const Link *link, const Mailboxes *mailboxes, bool two_shots);
