// Reads parts of tensors, and converts their values.
#include <errno.h>
#include <unistd.h>

#include "base/numbers.h"
#include "models/safetensors/tensor.h"

bool read_exactly(const File *file, void *out, size_t bytes, size_t offset, Error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pread(file->descriptor, (char *)out + done, bytes - done, (off_t)(offset + done));
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) return error_set(error, "cannot read %s: %s", file->path, strerror(errno));
        if (count == 0) return error_set(error, "%s is cut short: download it again", file->path);
        done += count;
    }
    return true;
}

static inline float f16_to_float(uint16_t half) {
    union {
        uint32_t bits;
        float value;
    } number = {.bits = (half & 0x7fffU) << 13};
    number.value *= 0x1p112F; // the difference of the exponents' biases; right for subnormals too
    number.bits |= (half & 0x7c00) == 0x7c00 ? 0x7f800000 : 0; // infinity and NaN
    number.bits |= (half & 0x8000U) << 16;
    return number.value;
}

// To bf16, to fp32, or to its own type.
static void convert(void *out, Type to, const void *in, Type from, size_t count) {
    Bf16 *halves = out;
    float *floats = out;
    const uint16_t *in_halves = in;
    if (from == to) {
        memcpy(out, in, count * type_size(to));
    } else if (to == TYPE_F32) {
        for (size_t i = 0; i < count; i++)
            floats[i] = from == TYPE_F16 ? f16_to_float(in_halves[i]) : bf16_to_float(in_halves[i]);
    } else if (from == TYPE_F16) {
#pragma omp simd
        for (size_t i = 0; i < count; i++) halves[i] = bf16_from_float(f16_to_float(in_halves[i]));
    } else {
#pragma omp simd
        for (size_t i = 0; i < count; i++) halves[i] = bf16_from_float(((const float *)in)[i]);
    }
}

// As tensor_read, but into any type that `convert` gives.
static bool read_as(Type type, const Tensor *tensor, Range rows, Range columns, void *out, size_t stride,
                    Error *error) {
    enum { BYTES_A_READ = 256 << 10 }; // still in the cache when they are converted
    int width = MAX(0, MIN(columns.count, tensor->columns - columns.first));
    int height = width ? MAX(0, MIN(rows.count, tensor->rows - rows.first)) : 0;
    size_t out_size = type_size(type);
    for (int row = 0; row < rows.count; row++) {
        int kept = row < height ? width : 0;
        memset((char *)out + (row * stride + kept) * out_size, 0, (columns.count - kept) * out_size);
    }
    if (height == 0) return true;

    size_t size = type_size(tensor->type), row_bytes = width * size;
    int rows_a_read = width == tensor->columns ? (int)CEIL_DIV(BYTES_A_READ, row_bytes) : 1;
    char *bytes = reallocate(NULL, rows_a_read, row_bytes);
    bool ok = true;
    for (int row = 0; ok && row < height; row += rows_a_read) {
        int count = MIN(rows_a_read, height - row);
        size_t first = (size_t)(rows.first + row) * tensor->columns + columns.first;
        ok = read_exactly(&tensor->file, bytes, count * row_bytes, tensor->offset + first * size, error);
        for (int i = 0; ok && i < count; i++) {
            convert((char *)out + (row + i) * stride * out_size, type, bytes + i * row_bytes, tensor->type,
                    width);
        }
    }
    free(bytes);
    return ok;
}

void tensor_preload(const Tensor *tensor, Range rows) {
    char dropped[64 << 10];
    size_t row_bytes = tensor->columns * type_size(tensor->type),
           end = MIN(rows.first + rows.count, tensor->rows) * row_bytes;
    for (size_t at = rows.first * row_bytes; at < end; at += sizeof dropped) {
        if (!read_exactly(&tensor->file, dropped, MIN(sizeof dropped, end - at), tensor->offset + at,
                          &(Error){0}))
            return;
    }
}

bool tensor_read_floats(const Tensor *tensor, Range rows, float *out, Error *error) {
    return read_as(TYPE_F32, tensor, rows, (Range){0, 1}, out, 1, error);
}

bool tensor_read_fp8(const Tensor *tensor, Range rows, Range columns, const Fp8Rows *out, Error *error) {
    Range blocks = {rows.first / tensor->block_rows, CEIL_DIV(rows.count, tensor->block_rows) + 1};
    size_t across = tensor->scales->columns, spans = CEIL_DIV(columns.count, out->span);
    float *scales = NEW(float, blocks.count *across);
    bool ok = read_as(TYPE_F32, tensor->scales, blocks, (Range){0, (int)across}, scales, across, error) &&
              read_as(TYPE_FP8, tensor, rows, columns, out->values, out->step * columns.count, error);
    for (int row = 0; ok && row < rows.count; row++) {
        const float *stored = scales + ((rows.first + row) / tensor->block_rows - blocks.first) * across;
        for (size_t i = 0; i < spans; i++) {
            size_t block = (columns.first + i * out->span) / tensor->block_columns;
            out->scales[row * out->step * spans + i] = stored[MIN(block, across - 1)];
        }
    }
    free(scales);
    return ok;
}

static bool dequantize(const Tensor *tensor, Range rows, Range columns, Bf16 *out, size_t stride,
                       Error *error) {
    size_t count = (size_t)rows.count * columns.count;
    Fp8Rows read = {NEW(Fp8, count), NEW(float, count), .span = 1, .step = 1};
    bool ok = tensor_read_fp8(tensor, rows, columns, &read, error);
    for (size_t i = 0; ok && i < count; i++) {
        out[i / columns.count * stride + i % columns.count] =
            bf16_from_float(fp8_to_float(read.values[i]) * read.scales[i]);
    }
    free(read.values);
    free(read.scales);
    return ok;
}

bool tensor_read(const Tensor *tensor, Range rows, Range columns, Bf16 *out, size_t stride, Error *error) {
    if (tensor->type == TYPE_FP8) return dequantize(tensor, rows, columns, out, stride, error);
    return read_as(TYPE_BF16, tensor, rows, columns, out, stride, error);
}
