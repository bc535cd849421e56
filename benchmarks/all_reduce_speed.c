// Times the fused all-reduce with the ranks as concurrent CUDA streams of one GPU: all of its cost but the
// link's.
#include <stdio.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "comm/transport.h"
#include "kernels/device.h"
#include "kernels/startup.h"

enum { MOST_RANKS = 8, REPEATS = 200, MOST_VALUES = 8 * 8192 };

static Graph *capture(const TransportSetup *setup, const PeerBuffers *buffers, int rows, bool two_shot) {
    Device *device = setup->device;
    Claim claim = {.device = device};
    Bf16 *values = claim_memory(&claim, (size_t)4 * MOST_VALUES, sizeof(Bf16));
    INVARIANT(values);
    device->ops->fill_random(device, values, (size_t)4 * MOST_VALUES, buffers->rank, 0, 1);
    Residual residual = {(float *)(values + 2 * MOST_VALUES), values + MOST_VALUES, .rows = rows,
                         .hidden_size = setup->width};
    peer_buffer_clear(setup, buffers);
    Transport *transport = custom_transport(setup, buffers, two_shot);
    device->ops->begin_capture(device);
    for (int i = 0; i < REPEATS; i++)
        transport->all_reduce_add_rmsnorm(transport, &residual, values, &(RmsNorm){values, .epsilon = 1});
    transport->close(transport);
    return device->ops->end_capture(device);
}

static double microseconds(TransportSetup *setups, int count, int rows, bool in_host_memory, bool two_shot) {
    PeerBuffers buffers = {.rank_count = count, .channels = 8, .in_host_memory = in_host_memory};
    for (int r = 0; r < count; r++) {
        Claim claim = {.device = setups[r].device};
        buffers.of[r] = (in_host_memory ? claim_staging : claim_memory)(
            &claim, 1, peer_buffer_bytes(&buffers, setups->width));
        INVARIANT(!claim.failed);
    }
    Graph *graphs[MOST_RANKS] = {0};
    for (buffers.rank = 0; buffers.rank < count; buffers.rank++)
        graphs[buffers.rank] = capture(&setups[buffers.rank], &buffers, rows, two_shot);

    const int launches = in_host_memory ? 1 : 10;
    double best = INFINITY;
    for (int attempt = 0; attempt < 3; attempt++) {
        double start = clock_seconds();
        for (int i = 0; i < launches * count; i++)
            setups[i % count].device->ops->launch_graph(setups[i % count].device, graphs[i % count]);
        for (int r = 0; r < count; r++) wait_for_device(setups[r].device);
        best = fmin(best, clock_seconds() - start);
        if (setups->watchdog->stalled) die("the ranks' kernels did not run at the same time");
    }
    return 1e6 * best / launches / REPEATS;
}

int main(void) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    TransportSetup setups[MOST_RANKS];
    for (int r = 0; r < MOST_RANKS; r++) {
        Error error;
        Device *device = device_open(&(DeviceOptions){.kind = DEVICE_CUDA}, &error);
        if (!device) die("%s", error.message);
        setups[r] = (TransportSetup){
            device, .watchdog = r ? setups->watchdog
                                  : device->ops->allocate_staging(device, sizeof(struct Watchdog))};
    }
    *setups->watchdog = (struct Watchdog){.timeout = 2};
    printf("%s, microseconds\nranks  rows x width  one-shot  two-shot  one-shot through host memory\n",
           setups->device->name);
    const int sizes[][2] = {{1, 4096}, {1, 8192}, {8, 4096}};
    for (int count = 2; count <= MOST_RANKS; count *= 2) {
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            int rows = sizes[i][0];
            for (int r = 0; r < count; r++) setups[r].width = sizes[i][1];
            printf("%5d  %4d x %5d  %8.2f  %8.2f  %8.2f\n", count, rows, setups->width,
                   microseconds(setups, count, rows, false, false),
                   microseconds(setups, count, rows, false, true),
                   microseconds(setups, count, rows, true, false));
        }
    }
    return 0;
}
