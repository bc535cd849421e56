#include "models/weights/preload.h"

#include "base/numbers.h"

static void preload_slice(const Preload *preload, const Slice *slice) {
    enum { ROWS_AT_ONCE = 64 }; // so that it stops soon when told to
    int end = slice->taken_rows.first + slice->taken_rows.count;
    for (int row = slice->taken_rows.first; row < end && preload->is_running; row += ROWS_AT_ONCE)
        tensor_preload(slice->tensor, (Range){row, MIN(ROWS_AT_ONCE, end - row)});
}

static void *preload_all(void *context) {
    const Preload *preload = context;
    for (size_t i = 0; i < preload->weights->count; i++) {
        const Weight *weight = &preload->weights->items[i];
        for (int slice = 0; slice < weight->slice_count; slice++)
            preload_slice(preload, &weight->slices[slice]);
    }
    return NULL;
}

void preload_start(Preload *preload, const Weights *weights) {
    preload->weights = weights;
    preload->is_running = true;
    if (pthread_create(&preload->thread, NULL, preload_all, preload) != 0) preload->is_running = false;
}

void preload_stop(Preload *preload) {
    if (atomic_exchange(&preload->is_running, false)) pthread_join(preload->thread, NULL);
}
