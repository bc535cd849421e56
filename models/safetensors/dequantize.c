// Reads a quantised matrix as bf16, for where it cannot be held in its own format.
#include "base/numbers.h"
#include "models/safetensors/tensor.h"

static float value_of(WeightFormat format, const uint8_t *codes, size_t index) {
    static const float E2M1[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    if (format == FORMAT_FP8) return fp8_to_float(codes[index]);
    int code = codes[index / 2] >> index % 2 * 4 & 15;
    return format == FORMAT_INT4 ? (float)code : code & 8 ? -E2M1[code & 7] : E2M1[code];
}

bool read_dequantized(const Tensor *tensor, Range rows, Range columns, Bf16 *out, size_t stride,
                      Error *error) {
    Encoding encoding = tensor_encoding(tensor);
    int edges = encoding.group_size | columns.first;
    CodedRows read = {.columns = columns, .group_size = encoding.group_size ? edges & -edges : 0, .step = 1};
    size_t groups = coded_groups(&read), width = columns.count;
    read.codes = NEW(uint8_t, rows.count * width);
    read.scales = read.group_size ? NEW(float, rows.count *groups) : NULL;
    read.zeros = encoding.format == FORMAT_INT4 ? NEW(uint8_t, rows.count * groups) : NULL;
    read.row_scales = NEW(float, rows.count);
    bool ok = tensor_read_coded(tensor, rows, columns, &read, error);
    int shift = __builtin_ctz(read.group_size | 1 << 30);
    for (size_t row = 0; ok && row < (size_t)rows.count; row++) {
        for (size_t i = 0; i < width; i++) {
            size_t group = row * groups + (i >> shift);
            float value = value_of(encoding.format, read.codes, row * width + i);
            if (read.zeros) value -= (float)read.zeros[group];
            if (read.scales) value *= read.scales[group];
            out[row * stride + i] = bf16_from_float(value * read.row_scales[row]);
        }
    }
    free(read.codes);
    free(read.scales);
    free(read.zeros);
    free(read.row_scales);
    return ok;
}
