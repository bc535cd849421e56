// Times the fused all-reduce with the ranks as concurrent streams of one GPU: all of its cost but the link's.
#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "comm/transport.h"
#include "kernels/device.h"
#include "kernels/startup.h"

enum { MOST_RANKS = 8, REPEATS = 200, MOST_VALUES = 8 * 8192 };

static Graph *record(const Link *link, const Mailboxes *mailboxes, int rows, bool two_shots) {
    Device *device = link->device;
    Claim claim = {.device = device};
    Bf16 *values = claim_memory(&claim, (size_t)4 * MOST_VALUES, sizeof(Bf16));
    INVARIANT(values);
    device->ops->fill_random(device, values, (size_t)4 * MOST_VALUES, mailboxes->rank, 0, 1);
    Residual residual = {(float *)(values + 2 * MOST_VALUES), values + MOST_VALUES, .rows = rows,
                         .hidden_size = link->width};
    mailbox_clear(link, mailboxes);
    Transport *transport = mailbox_transport(link, mailboxes, two_shots);
    device->ops->begin_capture(device);
    for (int i = 0; i < REPEATS; i++)
        transport->add_rmsnorm(transport, &residual, values, &(RmsNorm){values, .epsilon = 1});
    transport->close(transport);
    return device->ops->end_capture(device);
}

static double microseconds(Link *links, int count, int rows, bool in_host_memory, bool two_shots) {
    Mailboxes mailboxes = {.rank_count = count, .channels = 8, .in_host_memory = in_host_memory};
    for (int r = 0; r < count; r++) {
        Claim claim = {.device = links[r].device};
        mailboxes.of[r] = (in_host_memory ? claim_staging
                                          : claim_memory)(&claim, 1, mailbox_bytes(&mailboxes, links->width));
        INVARIANT(!claim.failed);
    }
    Graph *recordings[MOST_RANKS] = {0};
    for (mailboxes.rank = 0; mailboxes.rank < count; mailboxes.rank++)
        recordings[mailboxes.rank] = record(&links[mailboxes.rank], &mailboxes, rows, two_shots);

    const int replays = in_host_memory ? 1 : 10;
    double best = INFINITY;
    for (int attempt = 0; attempt < 3; attempt++) {
        double start = clock_seconds();
        for (int i = 0; i < replays * count; i++)
            links[i % count].device->ops->launch_graph(links[i % count].device, recordings[i % count]);
        for (int r = 0; r < count; r++) wait_for_device(links[r].device);
        best = fmin(best, clock_seconds() - start);
        if (links->watch->stalled) die("the ranks' kernels did not run at the same time");
    }
    return 1e6 * best / replays / REPEATS;
}

int main(void) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    Link links[MOST_RANKS];
    for (int r = 0; r < MOST_RANKS; r++) {
        Error error;
        Device *device = device_open(&(DeviceOptions){.kind = DEVICE_CUDA}, &error);
        if (!device) die("%s", error.message);
        links[r] = (Link){device, .watch = r ? links->watch
                                             : device->ops->allocate_staging(device, sizeof(struct Watch))};
    }
    *links->watch = (struct Watch){.patience = 2};
    printf("%s, microseconds\nranks  rows x width  one-shot  two-shot  one-shot through host memory\n",
           links->device->name);
    const int sizes[][2] = {{1, 4096}, {1, 8192}, {8, 4096}};
    for (int count = 2; count <= MOST_RANKS; count *= 2) {
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            int rows = sizes[i][0];
            for (int r = 0; r < count; r++) links[r].width = sizes[i][1];
            printf("%5d  %4d x %5d  %8.2f  %8.2f  %8.2f\n", count, rows, links->width,
                   microseconds(links, count, rows, false, false),
                   microseconds(links, count, rows, false, true),
                   microseconds(links, count, rows, true, false));
        }
    }
    return 0;
}
