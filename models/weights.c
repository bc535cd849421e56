// Loading is bound by reading: all cores fill one staging buffer while the GPU copies those before it.
#include "models/weights.h"

#include "base/machine.h"
#include "base/numbers.h"
#include "kernels/startup.h"

enum { ALIGNMENT = 256, STAGING_BYTES = 32 << 20, PIECE_BYTES = 512 << 10, MAX_READERS = 32 };

static int row_count(const Weight *weight) {
    int rows = 0;
    for (int i = 0; i < weight->slice_count; i++) rows += weight->slices[i].taken_rows.count;
    return rows;
}

static size_t column_count(const Weight *weight) {
    return weight->slices[0].taken_columns.count;
}

// 0 for bf16.
static int span_of(const Weight *weight) {
    return weight->fp8 ? weight->fp8->span : 0;
}

// Where ranks' shares cut blocks, the span shrinks until none of its steps crosses a block's edge.
void weight_set_span(const Weight *weight, int block_columns) {
    const Slice *slice = &weight->slices[0];
    Range taken = slice->taken_columns;
    int edges = FP8_BLOCK | (taken.count < slice->columns ? taken.first | taken.count : 0);
    weight->fp8->span = block_columns == 0                ? 0
                        : block_columns >= slice->columns ? taken.count
                                                          : edges & -edges;
}

bool weights_have_fp8(const Weights *weights) {
    for (size_t i = 0; i < weights->count; i++) {
        if (span_of(&weights->items[i])) return true;
    }
    return false;
}

// Some rows of a weight, on the device or on their way there.
typedef struct {
    char *values;
    float *scales;
} Rows;

static size_t row_bytes(const Weight *weight) {
    return column_count(weight) * (span_of(weight)  ? sizeof(Fp8)
                                   : weight->floats ? sizeof(float)
                                                    : sizeof(Bf16));
}

static size_t scales_a_row(const Weight *weight) {
    size_t span = span_of(weight);
    return span ? CEIL_DIV(column_count(weight), span) : 0;
}

static size_t scale_bytes(const Weight *weight, int rows) {
    return ROUND_UP(rows, SCALED_TOGETHER) * scales_a_row(weight) * sizeof(float);
}

// The scales follow the values.
static Rows rows_at(const Weight *weight, char *memory, int count) {
    return (Rows){memory, (float *)(memory + ROUND_UP(count * row_bytes(weight), ALIGNMENT))};
}

static Rows skip_rows(const Weight *weight, Rows rows, int count) {
    return (Rows){rows.values + count * row_bytes(weight), rows.scales + count * scales_a_row(weight)};
}

static size_t aligned_bytes(const Weight *weight) {
    return ROUND_UP(row_count(weight) * row_bytes(weight), ALIGNMENT) +
           ROUND_UP(scale_bytes(weight, row_count(weight)), ALIGNMENT);
}

size_t weights_bytes(const Weights *weights) {
    size_t bytes = 0;
    for (size_t i = 0; i < weights->count; i++) bytes += aligned_bytes(&weights->items[i]);
    return bytes;
}

// A weight that joins FP8 tensors with wider ones is widened, unless the user wants it rounded.
static bool find_weight(Weight *weight, Checkpoint *checkpoint, Error *error) {
    int block_columns = WHOLE_ROWS;
    for (Slice *slice = weight->slices; slice < weight->slices + weight->slice_count; slice++) {
        slice->tensor = checkpoint_find(checkpoint, slice->name, slice->rows, slice->columns, error);
        if (!slice->tensor) return false;
        int own = tensor_scale_span(slice->tensor);
        if (own || !weight->rounds_to_fp8) block_columns = MIN(block_columns, own);
    }
    if (weight->fp8) weight_set_span(weight, block_columns);
    return true;
}

bool weights_find(Weights *weights, Checkpoint *checkpoint, Error *error) {
    for (size_t i = 0; i < weights->count; i++) {
        if (!find_weight(&weights->items[i], checkpoint, error)) return false;
    }
    return true;
}

// The same on every rank that takes the same slice.
static uint64_t slice_seed(const Slice *slice, uint64_t seed) {
    for (const char *letter = slice->name; *letter; letter++) seed = random_at(seed, (uint8_t)*letter);
    return random_at(seed, (uint64_t)slice->taken_rows.first + slice->taken_columns.first);
}

static void randomize_fp8(const Weight *weight, int begin, int end, Rows out, uint64_t seed) {
    size_t columns = column_count(weight), rows = end - begin;
    seed = slice_seed(&weight->slices[0], seed);
    Fp8 codes[UINT8_MAX + 1]; // evenly spread, so that each random byte gives a weight
    for (int i = 0; i <= UINT8_MAX; i++) codes[i] = fp8_from_float(FP8_MAX * ((float)i / 127.5F - 1));
    for (size_t i = 0; i < rows * columns; i += sizeof(uint64_t)) {
        uint64_t bytes = random_at(seed, begin * columns + i);
        for (size_t j = 0; j < sizeof bytes; j++)
            ((Fp8 *)out.values)[i + j] = codes[(uint8_t)(bytes >> 8 * j)];
    }
    for (size_t i = 0; i < rows * scales_a_row(weight); i++) out.scales[i] = weight->dummy_spread / FP8_MAX;
}

// A row's scale comes from all its columns, so that the values do not depend on the number of ranks.
static bool round_to_fp8(const Slice *slice, Range rows, const Fp8Rows *out, Error *error) {
    Range taken = slice->taken_columns, all = {0, MAX(slice->columns, taken.first + taken.count)};
    size_t spans = CEIL_DIV(taken.count, out->span);
    Bf16 *wide = NEW(Bf16, (size_t)rows.count * all.count);
    bool ok = tensor_read(slice->tensor, rows, all, wide, all.count, error);
    for (size_t row = 0; ok && row < (size_t)rows.count; row++) {
        const Bf16 *in = wide + row * all.count;
        float largest = FP8_LEAST_PEAK;
        for (int i = 0; i < all.count; i++) largest = MAX(largest, fabsf(bf16_to_float(in[i])));
        float scale = largest / FP8_MAX;
        Fp8 *values = out->values + row * out->step * taken.count;
        for (int i = 0; i < taken.count; i++)
            values[i] = fp8_from_float(bf16_to_float(in[taken.first + i]) / scale);
        for (size_t i = 0; i < spans; i++) out->scales[row * out->step * spans + i] = scale;
    }
    free(wide);
    return ok;
}

static bool read_slice(const Weight *weight, const Slice *slice, Range rows, Rows out, size_t step,
                       Error *error) {
    if (weight->floats) return tensor_read_floats(slice->tensor, rows, (float *)out.values, error);
    Range columns = slice->taken_columns;
    Fp8Rows narrow = {(Fp8 *)out.values, out.scales, span_of(weight), step};
    if (!narrow.span)
        return tensor_read(slice->tensor, rows, columns, (Bf16 *)out.values, step * columns.count, error);
    return tensor_scale_span(slice->tensor) ? tensor_read_fp8(slice->tensor, rows, columns, &narrow, error)
                                            : round_to_fp8(slice, rows, &narrow, error);
}

// Reads the weight's rows from `begin` up to `end`.
static bool read_rows(const Weight *weight, int begin, int end, Rows out, Error *error) {
    int step = weight->interleaved ? weight->slice_count : 1;
    int start = 0; // row r of a slice is row start + r * step of the weight
    for (int i = 0; i < weight->slice_count; i++) {
        const Slice *slice = &weight->slices[i];
        int first = CEIL_DIV(MAX(begin - start, 0), step);
        int count = MIN(CEIL_DIV(MAX(end - start, 0), step), slice->taken_rows.count) - first;
        if (count > 0 && !read_slice(weight, slice, (Range){slice->taken_rows.first + first, count},
                                     skip_rows(weight, out, start + first * step - begin), step, error)) {
            return false;
        }
        start += weight->interleaved ? 1 : slice->taken_rows.count;
    }
    return true;
}

// From one row's after another to the order of an Fp8Matrix.
static void interleave_scales(const Weight *weight, float *scales, int rows) {
    size_t spans = scales_a_row(weight);
    if (spans <= 1) return;
    float *by_rows = memcpy(NEW(float, rows *spans), scales, rows * spans * sizeof(float));
    for (size_t row = 0; row < (size_t)rows; row++) {
        for (size_t span = 0; span < spans; span++)
            scales[scale_index(row, span, spans)] = by_rows[row * spans + span];
    }
    free(by_rows);
}

typedef struct {
    Device *device;
    bool dummy;
    uint64_t seed;
    int readers;
    char *staging[DEVICE_EVENTS]; // each is free once the mark of its number is reached
    size_t copies;
} Loader;

static bool fill_in_parallel(const Loader *loader, const Weight *weight, int begin, int end, Rows out,
                             Error *error) {
    int piece = (int)ROUND_UP(CEIL_DIV(PIECE_BYTES, row_bytes(weight)), SCALED_TOGETHER);
    bool ok = true;
#pragma omp parallel for schedule(dynamic) num_threads(loader->readers) if (end - begin > piece)
    for (int row = begin; row < end; row += piece) {
        Error own;
        Rows part = skip_rows(weight, out, row - begin);
        if (loader->dummy && weight->floats) {
            memset(part.values, 0, MIN(piece, end - row) * row_bytes(weight));
        } else if (loader->dummy) {
            randomize_fp8(weight, row, MIN(row + piece, end), part, loader->seed);
        } else if (!read_rows(weight, row, MIN(row + piece, end), part, &own)) {
#pragma omp critical
            ok = error_set(error, "%s", own.message);
        }
        interleave_scales(weight, part.scales, MIN(piece, end - row));
    }
    return ok;
}

static bool fill_through_staging(Loader *loader, const Weight *weight, Rows target, Error *error) {
    Device *device = loader->device;
    int rows = row_count(weight);
    size_t group_bytes = SCALED_TOGETHER * row_bytes(weight) + scale_bytes(weight, SCALED_TOGETHER);
    int rows_a_copy = (int)((STAGING_BYTES - ALIGNMENT) / group_bytes) * SCALED_TOGETHER;
    for (int begin = 0; begin < rows; begin += rows_a_copy, loader->copies++) {
        int count = MIN(rows_a_copy, rows - begin), turn = (int)(loader->copies % DEVICE_EVENTS);
        INVARIANT(loader->staging[turn]);
        if (loader->copies >= DEVICE_EVENTS) wait_for_event(device, turn);
        Rows from = rows_at(weight, loader->staging[turn], count), to = skip_rows(weight, target, begin);
        if (!fill_in_parallel(loader, weight, begin, begin + count, from, error)) return false;
        device->ops->copy(device, to.values, from.values, count * row_bytes(weight));
        if (span_of(weight)) device->ops->copy(device, to.scales, from.scales, scale_bytes(weight, count));
        device->ops->record_event(device, turn);
    }
    return true;
}

// Devices make dummy weights only in bf16.
static bool is_made_on_host(const Weight *weight) {
    return span_of(weight) || weight->floats;
}

static bool any_made_on_host(const Weights *weights) {
    for (size_t i = 0; i < weights->count; i++) {
        if (is_made_on_host(&weights->items[i])) return true;
    }
    return false;
}

static void set_address(const Weight *weight, Rows rows) {
    if (span_of(weight)) {
        weight->fp8->values = (Fp8 *)rows.values;
        weight->fp8->scales = rows.scales;
    } else if (weight->floats) {
        *weight->floats = (float *)rows.values;
    } else {
        *weight->address = (Bf16 *)rows.values;
    }
}

static char *address_of(const Weight *weight) {
    if (span_of(weight)) return (char *)weight->fp8->values;
    return weight->floats ? (char *)*weight->floats : (char *)*weight->address;
}

// One allocation holds them all.
bool weights_place(const Weights *weights, Device *device, Error *error) {
    size_t bytes = weights_bytes(weights);
    char *memory = device->ops->allocate(device, bytes);
    if (!memory)
        return error_set(error, "%s has no room for %.2f GiB of weights", device->name, (double)bytes / GIB);
    if (device->is_gpu) device->ops->fill_random(device, (Bf16 *)memory, bytes / sizeof(Bf16), 0, 0, 0);
    for (const Weight *weight = weights->items; weight < weights->items + weights->count; weight++) {
        set_address(weight, rows_at(weight, memory, row_count(weight)));
        memory += aligned_bytes(weight);
    }
    return true;
}

static bool fill(Loader *loader, const Weight *weight, Error *error) {
    Device *device = loader->device;
    Rows target = rows_at(weight, address_of(weight), row_count(weight));
    if (loader->dummy && !is_made_on_host(weight)) {
        device->ops->fill_random(device, (Bf16 *)target.values, row_count(weight) * column_count(weight),
                                 slice_seed(&weight->slices[0], loader->seed), weight->dummy_center,
                                 weight->dummy_spread);
        return true;
    }
    return device->is_gpu ? fill_through_staging(loader, weight, target, error)
                          : fill_in_parallel(loader, weight, 0, row_count(weight), target, error);
}

static bool fill_all(Loader *loader, const Weights *weights, Error *error) {
    Device *device = loader->device;
    int cores = machine_cores();
    loader->readers = MIN(cores, MAX_READERS);
    Claim claim = {.device = device};
    bool stages = device->is_gpu && (!loader->dummy || any_made_on_host(weights));
    for (int i = 0; stages && i < DEVICE_EVENTS; i++)
        loader->staging[i] = claim_staging(&claim, 1, STAGING_BYTES);
    if (claim.failed) return error_set(error, "cannot pin host memory through which to load the weights");
    bool ok = true;
    for (size_t i = 0; ok && i < weights->count; i++) ok = fill(loader, &weights->items[i], error);
    wait_for_device(device);
    return ok;
}

bool weights_load(const Weights *weights, Device *device, Error *error) {
    return fill_all(&(Loader){.device = device}, weights, error);
}

bool weights_randomize(const Weights *weights, Device *device, uint64_t seed, Error *error) {
    return fill_all(&(Loader){.device = device, .dummy = true, .seed = seed}, weights, error);
}
