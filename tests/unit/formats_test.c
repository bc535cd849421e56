// Every format of weights, through `repack` and the CPU's ops, against formulas that share no code with it.
#include "base/numbers.h"
#include "kernels/cpu/cpu.h"
#include "kernels/device.h"
#include "tests/unit/check.h"

static Device *device;
static Random dice = {.seed = 1};

#define TAKE(type, count) ((type *)device->ops->allocate(device, (size_t)(count) * sizeof(type)))

// To 8 significant bits, ties to even.
static double rounded(double value) {
    int exponent;
    double fraction = frexp(value, &exponent);
    return ldexp(rint(fraction * 256), exponent - 8);
}

// Of a sign, an exponent with that bias and gradual underflow, and a mantissa.
static double small_float(int code, int exponent_bits, int mantissa_bits, int bias) {
    int mantissa = code % (1 << mantissa_bits), exponent = (code >> mantissa_bits) % (1 << exponent_bits);
    double size =
        ldexp(mantissa + (exponent ? 1 << mantissa_bits : 0), MAX(exponent, 1) - bias - mantissa_bits);
    return code >> (exponent_bits + mantissa_bits) ? -size : size;
}

// Its memory starts as NaN. The rows arrive in two parts, and the result tells whether any was lossy.
static bool repack(Linear *linear, WeightRows all) {
    size_t bytes = linear_place(linear, NULL);
    linear_place(linear, memset(TAKE(char, bytes), 0xff, bytes));
    int32_t is_lossy = 0;
    size_t first = linear->outputs / UNIT_OUTPUTS / 2 * (size_t)UNIT_OUTPUTS, groups = source_groups(linear);
    size_t bits = linear->format == FORMAT_BF12 ? 16 : format_traits(linear->format).bits;
    WeightRows rest = {(int)first,
                       linear->outputs - (int)first,
                       (const char *)all.codes + first * linear->inputs * bits / 8,
                       all.scales ? all.scales + first * groups : NULL,
                       all.zeros ? all.zeros + first * groups : NULL,
                       all.row_scales ? all.row_scales + first : NULL,
                       &is_lossy};
    all.count = (int)first;
    all.is_lossy = &is_lossy;
    device->ops->repack(device, linear, &rest);
    device->ops->repack(device, linear, &all);
    return is_lossy;
}

// [outputs, inputs], which `embed` and a GEMM must agree on.
static const float *read_back(const Linear *linear) {
    int inputs = linear->inputs, outputs = linear->outputs;
    float *weights = TAKE(float, outputs *inputs), *columns = TAKE(float, outputs *inputs);
    Bf16 *spare = TAKE(Bf16, 2 * inputs), *identity = TAKE(Bf16, inputs * inputs), *row = TAKE(Bf16, inputs);
    for (int i = 0; i < inputs * inputs; i++) identity[i] = bf16_from_float(i / inputs == i % inputs ? 1 : 0);
    device->ops->gemm_logits(device, columns, &(Residual){.normed = identity, .rows = inputs}, linear);
    Residual residual = {TAKE(float, inputs), .rows = 1, .hidden_size = inputs};
    for (int32_t output = 0; output < outputs; output++) {
        float *own = weights + (size_t)output * inputs;
        cpu_weight_row(own, spare, linear, output);
        Batch batch = {.token_count = 1, .tokens = &output, .slots = &(int32_t){-1}};
        device->ops->embed(device, row, &residual, linear, 0, &batch);
        for (int i = 0; i < inputs; i++)
            CHECK(own[i] == columns[i * outputs + output] && row[i] == bf16_from_float(own[i]), "%d, %d",
                  output, i);
    }
    return weights;
}

// Each is as its format's checkpoints have them: any float in FP8, a signed bf16 in INT4, and in FP4 an E4M3
// or a power of two.
static float random_scale(WeightFormat format, int group_size) {
    if (format == FORMAT_FP8) return (float)exp2(-20 * random_fraction(&dice));
    if (format == FORMAT_INT4) return (float)rounded(random_fraction(&dice) - 0.2);
    if (group_size == 16) return (float)small_float(random_between(&dice, 1, 126), 4, 3, 7);
    return ldexpf(1, random_between(&dice, -35, -5));
}

static double value_of(WeightFormat format, const uint8_t *codes, size_t index, int zero) {
    if (format == FORMAT_FP8) return small_float(codes[index], 4, 3, 7);
    int code = codes[index / 2] >> index % 2 * 4 & 15;
    return format == FORMAT_INT4 ? code - zero : small_float(code, 2, 1, 1);
}

static void test_quantized(WeightFormat format, int outputs, int inputs, int group_size) {
    Linear linear = {.outputs = outputs, .inputs = inputs, .format = format, .group_size = group_size};
    int groups = group_size ? CEIL_DIV(inputs, group_size) : 1;
    uint8_t *codes = TAKE(uint8_t, outputs * inputs), *zeros = TAKE(uint8_t, outputs * groups);
    float *scales = TAKE(float, outputs *groups), *row_scales = TAKE(float, outputs);
    for (int i = 0; i < outputs * inputs; i++) codes[i] = (uint8_t)random_next(&dice);
    for (int i = 0; i < outputs * groups; i++) {
        scales[i] = group_size ? random_scale(format, group_size) : 1;
        zeros[i] = (uint8_t)random_between(&dice, 0, 15);
    }
    for (int i = 0; i < outputs; i++) row_scales[i] = (float)random_fraction(&dice);
    CHECK(!repack(&linear, (WeightRows){.codes = codes,
                                        .scales = group_size ? scales : NULL,
                                        .zeros = format == FORMAT_INT4 ? zeros : NULL,
                                        .row_scales = row_scales}));
    const float *got = read_back(&linear);
    for (int i = 0; i < outputs * inputs; i++) {
        int group = i / inputs * groups + (group_size ? i % inputs / group_size : 0);
        double exact = value_of(format, codes, i, zeros[group]) * scales[group],
               row_scale = row_scales[i / inputs];
        // FP4 is exact, and so is FP8 without groups. A group's scale in FP8 keeps 16 bits.
        double doubt = format == FORMAT_FP8 && group_size ? 0x1p-15 : 0;
        float low = (float)(rounded(exact * (1 - doubt)) * row_scale),
              high = (float)(rounded(exact * (1 + doubt)) * row_scale);
        CHECK(got[i] == low || got[i] == high, "%s in groups of %d, weight %d: %g, not %g",
              format_traits(format).name, group_size, i, (double)got[i], (double)low);
        CHECK(format != FORMAT_FP4 || rounded(exact) == exact);
    }
}

enum { PACKED_OUTPUTS = 37, PACKED_INPUTS = 72, PACKED_COUNT = PACKED_OUTPUTS * PACKED_INPUTS };

// A row's step is 2^-21 of the power of two of its largest weight, which counts as at least 2^-112.
static void check_packed_row(const Bf16 *weights, const float *got) {
    double largest = 0;
    for (int i = 0; i < PACKED_INPUTS; i++) largest = fmax(largest, fabsf(bf16_to_float(weights[i])));
    double step = ldexp(1, ilogb(fmax(largest, 0x1p-112)) - 21);
    for (int i = 0; i < PACKED_INPUTS; i++) {
        double weight = bf16_to_float(weights[i]);
        CHECK(got[i] == rint(weight / step) * step, "%a became %a", weight, (double)got[i]);
        CHECK(fabs(got[i] - weight) <= largest * 0x1p-22);
        CHECK(fabs(weight) < largest * 0x1p-14 || got[i] == weight);
    }
}

// Returns whether it can be packed, and if so checks it.
static bool packs(const Bf16 *weights) {
    Linear linear = {.outputs = PACKED_OUTPUTS, .inputs = PACKED_INPUTS, .format = FORMAT_BF12};
    if (repack(&linear, (WeightRows){.codes = weights})) return false;
    const float *got = read_back(&linear);
    for (int i = 0; i < PACKED_COUNT; i += PACKED_INPUTS) check_packed_row(weights + i, got + i);
    return true;
}

// Half of the weights are in the top four binades, and the others anywhere in the next 30.
static void fill_under(Bf16 *weights, int top_exponent) {
    for (int i = 0; i < PACKED_COUNT; i++) {
        int exponent = top_exponent - random_between(&dice, 0, i % 2 ? 33 : 3);
        weights[i] = (Bf16)((random_next(&dice) & 0x807f) | MAX(exponent, 0) << 7);
    }
}

static void test_packed(void) {
    Bf16 weights[PACKED_COUNT] = {0};
    CHECK(packs(weights), "zeros");
    for (int exponent = 0; exponent < 255; exponent++) { // the first has only subnormal numbers
        fill_under(weights, exponent);
        CHECK(packs(weights), "exponent %d", exponent);
    }
    fill_under(weights, 120);
    for (int i = 0; i < PACKED_COUNT; i++) weights[i] = i % 24 < 2 ? weights[i] : i % 2 << 15;
    CHECK(packs(weights), "pruned");

    const struct {
        float value;
        bool is_packed;
    } odd_ones[] = {{1, true},         {-1e6F, false},     {3e38F, false},
                    {INFINITY, false}, {-INFINITY, false}, {NAN, false}};
    for (size_t i = 0; i < COUNT_OF(odd_ones); i++) {
        fill_under(weights, 120);
        weights[random_between(&dice, 0, PACKED_COUNT - 1)] = bf16_from_float(odd_ones[i].value);
        CHECK(packs(weights) == odd_ones[i].is_packed, "%g among weights of 0.01", (double)odd_ones[i].value);
    }
}

int main(void) {
    device = cpu_device_open();
    const int shapes[][2] = {{1, 8}, {16, 64}, {37, 136}, {72, 328}};
    for (WeightFormat format = FORMAT_FP8; format < FORMAT_COUNT; format++) {
        for (size_t i = 0; i < COUNT_OF(shapes); i++) {
            test_quantized(format, shapes[i][0], shapes[i][1], 0);
            for (int size = format_traits(format).least_group; size <= 256; size *= 2)
                test_quantized(format, shapes[i][0], shapes[i][1], size);
        }
    }
    test_packed();
    device->ops->close(device);
    return 0;
}
