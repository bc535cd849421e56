// dump_weights FOLDER RANK RANKS direct|staged|dummy
// Loads one shard. For each weight it prints "NAME ROWS COLUMNS", a newline, and the bf16 values.
#include <stdio.h>

#include "base/numbers.h"
#include "kernels/device.h"
#include "models/model.h"

// As on a GPU, a staged copy may happen as late as the event after it is reached.
static struct Copies {
    struct Copy {
        void *to;
        const void *from;
        size_t bytes;
    } items[2]; // values and scales
    int count;
} unmarked, marked[DEVICE_EVENTS];

static void copy_later(Device *device, void *to, const void *from, size_t bytes) {
    (void)device;
    INVARIANT(unmarked.count < 2);
    unmarked.items[unmarked.count++] = (struct Copy){to, from, bytes};
}

static bool reach(Device *device, int number) {
    (void)device;
    while (marked[number].count) {
        struct Copy copy = marked[number].items[--marked[number].count];
        memcpy(copy.to, copy.from, copy.bytes);
    }
    return true;
}

static void mark(Device *device, int number) {
    if (unmarked.count) {
        INVARIANT(!marked[number].count);
        marked[number] = unmarked;
        unmarked.count = 0;
    } else {
        for (int i = 0; i < DEVICE_EVENTS; i++) reach(device, i);
    }
}

static bool load(Model *model, Device *device, const char *folder, Error *error) {
    Checkpoint checkpoint;
    bool ok = checkpoint_open(&checkpoint, folder, error) &&
              weights_find(&model->weights, &checkpoint, error) &&
              weights_place(&model->weights, device, error) && weights_load(&model->weights, device, error);
    checkpoint_close(&checkpoint);
    return ok;
}

static void print_weight(const Weight *weight) {
    size_t rows = 0, columns = weight->slices[0].taken_columns.count;
    for (int i = 0; i < weight->slice_count; i++) rows += weight->slices[i].taken_rows.count;
    printf("%s %zu %zu\n", weight->slices[0].name, rows, columns);
    const Fp8Matrix *fp8 = weight->fp8;
    if (!fp8 || !fp8->span) {
        fwrite(*weight->address, sizeof(Bf16), rows * columns, stdout);
        return;
    }
    size_t span = fp8->span, spans = CEIL_DIV(columns, span);
    for (size_t i = 0; i < rows * columns; i++) {
        float scale = fp8->scales[scale_index(i / columns, i % columns / span, spans)];
        fwrite(&(Bf16){bf16_from_float(fp8_to_float(fp8->values[i]) * scale)}, sizeof(Bf16), 1, stdout);
    }
}

int main(int count, char **arguments) {
    INVARIANT(count == 5);
    const char *folder = arguments[1], *mode = arguments[4];
    int rank = (int)strtol(arguments[2], NULL, 10), rank_count = (int)strtol(arguments[3], NULL, 10);
    Device *device = cpu_device_open();
    Ops staged = *device->ops;
    staged.copy = copy_later;
    staged.record_event = mark;
    staged.event_done = reach;
    device->is_gpu = strcmp(mode, "staged") == 0;
    if (device->is_gpu) device->ops = &staged;

    Error error;
    Model *model = model_open(folder, NULL, (Place){rank, rank_count, .stage_count = 1}, &error);
    bool ok = model && (strcmp(mode, "dummy") == 0 ? weights_place(&model->weights, device, &error) &&
                                                         weights_randomize(&model->weights, device, 0, &error)
                                                   : load(model, device, folder, &error));
    for (size_t i = 0; ok && i < model->weights.count; i++) print_weight(&model->weights.items[i]);
    if (!ok) fprintf(stderr, "%s\n", error.message);
    model_close(model);
    device->ops->close(device);
    return !ok;
}
