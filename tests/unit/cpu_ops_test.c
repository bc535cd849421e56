// The CPU's tiled GEMMs and attention against plain sums of doubles, on shapes that fit no tile.
#include "base/numbers.h"
#include "kernels/cpu/cpu.h"
#include "kernels/device.h"
#include "tests/unit/check.h"

static Bf16 *random_array(Device *device, size_t count, uint64_t seed) {
    Bf16 *array = device->ops->allocate(device, count * sizeof(Bf16));
    device->ops->fill_random(device, array, count, seed, 0, 1);
    return array;
}

static double dot(const Bf16 *a, const Bf16 *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)bf16_to_float(a[i]) * bf16_to_float(b[i]);
    return sum;
}

// Half a step of bf16, and a little for sums in fp32.
static bool rounds_to(double exact, Bf16 got) {
    return fabs(bf16_to_float(got) - exact) <= fabs(exact) * 0x1p-8 + 1e-5;
}

static void test_gemm(Device *device, int rows, int outputs, int inputs) {
    Linear linear = {random_array(device, outputs * inputs, 1), random_array(device, outputs, 2),
                     .outputs = outputs, .inputs = inputs};
    Bf16 *in = random_array(device, rows * inputs, 3), *out = random_array(device, rows * outputs, 4);
    Bf16 *alone = random_array(device, outputs, 5);
    ((Cpu *)device)->threads = 3;
    device->ops->gemm(device, out, in, rows, &linear);
    ((Cpu *)device)->threads = 1;
    for (int row = 0; row < rows; row++) {
        device->ops->gemm(device, alone, in + row * inputs, 1, &linear);
        for (int i = 0; i < outputs; i++) {
            double exact = dot(in + row * inputs, (const Bf16 *)linear.values + i * inputs, inputs) +
                           bf16_to_float(linear.bias[i]);
            CHECK(rounds_to(exact, alone[i]) && out[row * outputs + i] == alone[i], "%d x %d x %d at %d, %d",
                  rows, outputs, inputs, row, i);
        }
    }
}

enum { LENGTH = 150, KV_HEADS = 2, SLOTS = 256 };

static int row_width(const Attention *attention) {
    return (attention->heads + 2 * KV_HEADS) * attention->head_size;
}

// Attends `chunk` tokens at a time, over blocks in reverse order and a cache that starts as NaN.
static Bf16 *attend_in_chunks(Device *device, Attention attention, int chunk, int block_size) {
    size_t cache_bytes = sizeof(Bf16) * SLOTS * KV_HEADS * 2 * attention.head_size;
    attention.cache = memset(device->ops->allocate(device, cache_bytes), 0xff, cache_bytes);
    int32_t blocks[SLOTS], positions[LENGTH], slots[LENGTH];
    for (int i = 0; i < SLOTS; i++) blocks[i] = SLOTS / block_size - 1 - i;
    for (int i = 0; i < LENGTH; i++) {
        positions[i] = i;
        slots[i] = blocks[i / block_size] * block_size + i % block_size;
    }
    int width = row_width(&attention), out_width = attention.heads * attention.head_size;
    Bf16 *qkv = random_array(device, LENGTH * width, 6), *out = random_array(device, LENGTH * out_width, 7);
    for (int first = 0; first < LENGTH; first += chunk) {
        int count = MIN(chunk, LENGTH - first);
        Span span = {.token_count = count, .length = first + count};
        Batch batch = {
            count, 1, 0, block_size, &span, blocks, .positions = positions + first, .slots = slots + first};
        device->ops->attend(device, out + first * out_width, qkv + first * width, &attention, &batch);
    }
    return out;
}

static void check_head(const Bf16 *out, const Bf16 *qkv, const Attention *attention, int row, int head) {
    int size = attention->head_size, width = row_width(attention);
    double total = 0, sums[MAX_HEAD_SIZE] = {0};
    for (int seen = attention->window ? MAX(0, row + 1 - attention->window) : 0; seen <= row; seen++) {
        const Bf16 *key = qkv + seen * width + (attention->heads + head * KV_HEADS / attention->heads) * size;
        double weight = exp(attention->scale * dot(qkv + row * width + head * size, key, size));
        total += weight;
        for (int i = 0; i < size; i++) sums[i] += weight * bf16_to_float(key[KV_HEADS * size + i]);
    }
    for (int i = 0; i < size; i++) CHECK(rounds_to(sums[i] / total, out[i]), "row %d, head %d", row, head);
}

// Frequencies of zero turn RoPE off; the tests against transformers cover it.
static void test_attention(Device *device, int group, int size, int window) {
    static const float FREQUENCIES[MAX_HEAD_SIZE / 2];
    Attention attention = {group * KV_HEADS, KV_HEADS, size, window, 0.5F, FREQUENCIES, .rope_gain = 1};
    ((Cpu *)device)->threads = 3;
    const Bf16 *out = attend_in_chunks(device, attention, LENGTH, 16);
    const Bf16 *qkv = random_array(device, LENGTH * row_width(&attention), 6);
    for (int i = 0; i < LENGTH * attention.heads; i++) {
        check_head(out + i * size, qkv, &attention, i / attention.heads, i % attention.heads);
    }
    ((Cpu *)device)->threads = 1;
    size_t bytes = sizeof(Bf16) * LENGTH * attention.heads * size;
    CHECK(memcmp(out, attend_in_chunks(device, attention, 1, 1), bytes) == 0);
    CHECK(memcmp(out, attend_in_chunks(device, attention, 37, 128), bytes) == 0);
}

int main(void) {
    Device *device = cpu_device_open();
    test_gemm(device, 1, 1, 8);
    test_gemm(device, 5, 67, 24);
    test_gemm(device, 100, 259, 136);
    test_attention(device, 1, 16, 0);
    test_attention(device, 2, 256, 1);
    test_attention(device, 7, 48, 70);
    device->ops->close(device);
    return 0;
}
