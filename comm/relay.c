// The transport of last resort, and the CPU back end's: copy out, meet on the host, copy back.
#include "base/memory.h"
#include "base/numbers.h"
#include "comm/transport.h"

enum { PIECE_BYTES = MAX_GATHER_WIDTH * sizeof(float) };

// What a host call is to do. Recordings point to it, so it lives as long as the relay.
typedef struct Errand {
    struct Errand *next;
    struct Relay *relay;
    int rows, width, part_width;
} Errand;

typedef struct Relay {
    Transport transport;
    const Meeting *meeting;
    char *shared; // a piece for each rank, and one for the sum
    void *staging;
    Errand *errands;
} Relay;

static Errand *errand_for(Relay *relay, int rows, int width, int part_width) {
    for (Errand *errand = relay->errands; errand; errand = errand->next) {
        if (errand->rows == rows && errand->width == width && errand->part_width == part_width) return errand;
    }
    Errand *errand = NEW(Errand, 1);
    *errand = (Errand){relay->errands, relay, rows, width, part_width};
    return relay->errands = errand;
}

static void *piece_of(const Relay *relay, int rank) {
    return relay->shared + (size_t)rank * PIECE_BYTES;
}

// Each rank sums its share of the values, in rank order.
static void sum_on_host(void *context) {
    enum { RUN = 8 }; // divides every width
    const Errand *errand = context;
    const Relay *relay = errand->relay;
    const int rank = relay->meeting->rank, ranks = relay->meeting->rank_count;
    const int count = errand->rows * errand->width, share = ROUND_UP(CEIL_DIV(count, ranks), RUN);
    Bf16 *total = piece_of(relay, ranks);

    memcpy(piece_of(relay, rank), relay->staging, count * sizeof(Bf16));
    meeting_barrier(relay->meeting);
    for (int first = rank * share; first < MIN((rank + 1) * share, count); first += RUN) {
        float sums[RUN] = {0};
        for (int from = 0; from < ranks; from++) {
            const Bf16 *term = (const Bf16 *)piece_of(relay, from) + first;
            for (int i = 0; i < RUN; i++) sums[i] += bf16_to_float(term[i]);
        }
        for (int i = 0; i < RUN; i++) total[first + i] = bf16_from_float(sums[i]);
    }
    meeting_barrier(relay->meeting);
    memcpy(relay->staging, total, count * sizeof(Bf16));
}

static void gather_on_host(void *context) {
    const Errand *errand = context;
    const Relay *relay = errand->relay;
    const int width = errand->width, part_width = errand->part_width;

    memcpy(piece_of(relay, relay->meeting->rank), relay->staging, errand->rows * sizeof(float) * part_width);
    meeting_barrier(relay->meeting);
    for (int row = 0; row < errand->rows; row++) {
        for (int column = 0; column < width; column += part_width) {
            memcpy((float *)relay->staging + row * width + column,
                   (const float *)piece_of(relay, column / part_width) + row * part_width,
                   MIN(part_width, width - column) * sizeof(float));
        }
    }
    meeting_barrier(relay->meeting);
}

// Takes [rows, part_width] through the host and brings back [rows, width], a piece at a time.
static void pass_through_host(Relay *relay, void (*work)(void *), char *out, const char *in, int rows,
                              int width, int part_width, size_t value_bytes) {
    Device *device = relay->transport.device;
    const size_t out_row = width * value_bytes, in_row = part_width * value_bytes;
    const int piece_rows = (int)(PIECE_BYTES / out_row);
    INVARIANT(piece_rows > 0 && in_row <= out_row);
    for (int first = 0; first < rows; first += piece_rows) {
        int count = MIN(piece_rows, rows - first);
        device->ops->copy(device, relay->staging, in + first * in_row, count * in_row);
        device->ops->call_host(device, work, errand_for(relay, count, width, part_width));
        device->ops->copy(device, out + first * out_row, relay->staging, count * out_row);
    }
}

static void relay_add_norm(Transport *transport, Residual *residual, Bf16 *term, const RmsNorm *norm) {
    pass_through_host((Relay *)transport, sum_on_host, (char *)term, (char *)term, residual->rows,
                      residual->hidden_size, residual->hidden_size, sizeof *term);
    transport->device->ops->add_rmsnorm(transport->device, residual, term, norm);
}

static void relay_gather(Transport *transport, const Gather *gather) {
    pass_through_host((Relay *)transport, gather_on_host, (char *)gather->out, (const char *)gather->part,
                      gather->rows, gather->width, gather->part_width, sizeof(float));
}

static void relay_close(Transport *transport) {
    Relay *relay = (Relay *)transport;
    for (Errand *errand = relay->errands, *next; errand; errand = next) {
        next = errand->next;
        free(errand);
    }
    free(relay);
}

Transport *relay_open(const Link *link, Error *error) {
    char *shared = meeting_share(link->meeting, (size_t)(link->meeting->rank_count + 1) * PIECE_BYTES, error);
    if (!shared) return NULL;
    void *staging = link->device->ops->allocate_staging(link->device, PIECE_BYTES);
    if (!staging) {
        error_set(error, "cannot pin host memory for the ranks' messages");
        return NULL;
    }
    Relay *relay = NEW(Relay, 1);
    *relay = (Relay){
        {relay_add_norm, relay_gather, relay_close, link->device}, link->meeting, shared, .staging = staging};
    return &relay->transport;
}
