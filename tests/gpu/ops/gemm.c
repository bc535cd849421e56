// The ops on the residual stream: embedding, norms and matrix products. Values have a variance near 1.
#include "tests/gpu/ops/cramped.h"

// What fp32 sums in another order may differ by.
#define SUM_NOISE 1e-4F

static void check_embed(Pair *pair, int width) {
    enum { VOCABULARY = 90, FIRST_ID = 20, SHARD = 50 };
    NAME_CASE(pair, "embed, width %d", width);
    const SpanShape shapes[] = {{1, 9}, {1, 3}, {1, 0}, {37, 50}};
    TwinBatch batch = twin_batch(pair, shapes, COUNT_OF(shapes), 4, VOCABULARY);
    Twin drawn = twin_of(pair, (int32_t[]){NO_TOKEN, 5, 33}, 3, sizeof(int32_t));
    memcpy(batch.tokens.on[CPU], (int32_t[]){-3, -1}, 2 * sizeof(int32_t));
    twin_upload(pair, batch.tokens);
    int rows = batch.on[CPU].token_count;
    TwinResidual residual = twin_residual(pair, rows, width);
    TwinLinear table = twin_linear(pair, SHARD, width, false, 0);
    Twin out = twin_new(pair, (size_t)rows * width, sizeof(Bf16));
    for (Side side = CPU; side <= GPU; side++) {
        Device *device = pair->devices[side];
        batch.on[side].drawn = drawn.on[side];
        device->ops->embed(device, out.on[side], &residual.on[side], &table.on[side], FIRST_ID,
                           &batch.on[side]);
    }
    check_equal(pair, "embeddings", out);
    check_equal(pair, "residuals", residual.values);
    check_equal(pair, "histories", batch.history);
}

static void check_norms(Pair *pair, int rows, int width) {
    NAME_CASE(pair, "norms, %d x %d", rows, width);
    TwinResidual residual = twin_residual(pair, rows, width), picked = twin_residual(pair, 3, width);
    Twin addend = twin_random_bf16(pair, (size_t)rows * width, 0, 2);
    Twin picks = twin_of(pair, (int32_t[]){rows - 1, 0, rows / 2}, 3, sizeof(int32_t));
    for (Side side = CPU; side <= GPU; side++) {
        Device *device = pair->devices[side];
        device->ops->add_rmsnorm(device, &residual.on[side], addend.on[side], &residual.norms[side]);
        device->ops->pick_rmsnorm(device, &picked.on[side], &residual.on[side], picks.on[side],
                                  &picked.norms[side]);
    }
    check_equal(pair, "residuals", residual.values);
    check_bf16(pair, "normed", residual.normed, BF16_STEP, 0);
    check_bf16(pair, "picked", picked.normed, BF16_STEP, 0);
}

void test_residual_ops(Pair *pair) {
    const int widths[] = {8, 72, 576, 4096, 5128};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        check_embed(pair, widths[i]);
        check_norms(pair, 1, widths[i]);
        check_norms(pair, pair->quick ? 5 : 301, widths[i]);
    }
}

static void check_projections(Pair *pair, int rows, int outputs, int inputs, bool has_bias, int span) {
    NAME_CASE(pair, "products, %d rows, %d -> %d, bias %d, span %d", rows, inputs, outputs, has_bias, span);
    TwinResidual in = twin_residual(pair, rows, inputs);
    TwinLinear linear = twin_linear(pair, outputs, inputs, has_bias, span);
    size_t count = (size_t)rows * outputs;
    Twin plain = twin_new(pair, count, sizeof(Bf16)), projected = twin_new(pair, count, sizeof(Bf16));
    Twin joined = twin_new(pair, count / 2, sizeof(Bf16)), logits = twin_new(pair, count, sizeof(float));
    for (Side side = CPU; side <= GPU; side++) {
        Device *device = pair->devices[side];
        if (side == GPU) twins_arrive_late(pair, &in.normed, 1);
        if (!has_bias) device->ops->gemm_logits(device, logits.on[side], &in.on[side], &linear.on[side]);
        if (outputs % 8) continue;
        device->ops->gemm(device, plain.on[side], in.normed.on[side], rows, &linear.on[side]);
        device->ops->gemm_normed(device, projected.on[side], &in.on[side], &linear.on[side]);
        if (outputs % 16 == 0)
            device->ops->gemm_swiglu(device, joined.on[side], &in.on[side], &linear.on[side]);
    }
    check_bf16(pair, "matmul", plain, BF16_STEP, SUM_NOISE);
    check_bf16(pair, "project", projected, BF16_STEP, SUM_NOISE);
    // With many rows, gate and up are rounded before they are joined, and silu is steep around -4.
    check_bf16(pair, "swiglu", joined, 4 * BF16_STEP, 5 * SUM_NOISE);
    check_floats(pair, "logits", logits, 0, SUM_NOISE);
}

// Whether the norm was finished or deferred shows only in the product that follows it.
static void check_add_norm_then_project(Pair *pair, int rows, int width, int inputs, bool has_bias,
                                        int span) {
    enum { OUTPUTS = 200 };
    NAME_CASE(pair, "matmul_add_norm, %d rows, %d -> %d, bias %d, span %d", rows, inputs, width, has_bias,
              span);
    TwinResidual residual = twin_residual(pair, rows, width);
    Twin in = twin_random_bf16(pair, (size_t)rows * inputs, 0, 1.7F),
         out = twin_new(pair, (size_t)rows * OUTPUTS, sizeof(float));
    TwinLinear linear = twin_linear(pair, width, inputs, has_bias, span),
               next = twin_linear(pair, OUTPUTS, width, false, 0);
    for (Side side = CPU; side <= GPU; side++) {
        Device *device = pair->devices[side];
        device->ops->gemm_add_rmsnorm(device, &residual.on[side], in.on[side], &linear.on[side],
                                      &residual.norms[side]);
        device->ops->gemm_logits(device, out.on[side], &residual.on[side], &next.on[side]);
    }
    // The addend, which is below 8, may round the other way.
    check_floats(pair, "residual", residual.values, 0, 4 * BF16_STEP);
    // Each side rounds its own inputs, which leaves a standard deviation of 0.3 steps.
    check_floats(pair, "next product", out, 0, 2 * BF16_STEP);
    twin_download(pair, residual.normed);
}

// `shape` is outputs and inputs. The case's number decides on biases.
static void check_shape(Pair *pair, int rows, const int *shape, size_t number) {
    int outputs = shape[0], inputs = shape[1];
    check_projections(pair, rows, outputs, inputs, outputs % 8 == 0 && number % 2, 0);
    if (outputs % 8 == 0) check_add_norm_then_project(pair, rows, outputs, inputs, number % 3 == 0, 0);
}

static void check_large_swiglu(Pair *pair, int rows, int outputs, int inputs) {
    NAME_CASE(pair, "swiglu, %d rows, %d -> %d", rows, inputs, outputs);
    TwinResidual in = twin_residual(pair, rows, inputs);
    TwinLinear linear = twin_linear(pair, outputs, inputs, false, 0);
    Twin joined = twin_new(pair, (size_t)rows * outputs / 2, sizeof(Bf16));
    for (Side side = CPU; side <= GPU; side++) {
        Device *device = pair->devices[side];
        device->ops->gemm_swiglu(device, joined.on[side], &in.on[side], &linear.on[side]);
    }
    check_bf16(pair, "swiglu", joined, 4 * BF16_STEP, 5 * SUM_NOISE);
}

// A narrow model without FP8, experts or delta nets fuses more rows. The last two shapes stack tiles, split
// or not.
static void check_plain_model(Pair *pair) {
    Pair plain = cramped_pair(pair, &(WorkLimits){.tokens = 64, .width = 28672, .hidden_size = 4096});
    const int row_counts[] = {33, 64, 40, 57};
    const int shapes[][2] = {{1, 8},       {48, 72},     {2504, 576},  {257, 4104},
                             {16400, 136}, {4096, 3584}, {17040, 3400}};
    for (size_t r = 0; r < (pair->quick ? 2 : COUNT_OF(row_counts)); r++) {
        for (size_t s = 0; s < (pair->quick ? 5 : COUNT_OF(shapes)); s++)
            check_shape(&plain, row_counts[r], shapes[s], r + s);
    }
    plain.devices[GPU]->ops->close(plain.devices[GPU]);
}

void test_products(Pair *pair) {
    if (!pair->portable) check_plain_model(pair);
    // These fill a Hopper of 132 multiprocessors twice, with ragged edges. The second has a short last band.
    if (!pair->without_library || !pair->portable) check_large_swiglu(pair, 1530, 5616, 328);
    if (!pair->quick) check_large_swiglu(pair, 1530, 5616, 8200);

    const int row_counts[] = {1, 3, 9, 17, 33, 2, 4, 5, 8, 16, 32, 64, 150};
    const int shapes[][2] = {{1, 8},      {48, 72},    {2504, 576},  {257, 4160},
                             {2504, 520}, {257, 4104}, {9008, 1088}, {4096, 3584}};
    for (size_t r = 0; r < (pair->quick ? 5 : COUNT_OF(row_counts)); r++) {
        if (pair->without_library && row_counts[r] > 32) continue;
        for (size_t s = 0; s < (pair->quick ? 4 : COUNT_OF(shapes)); s++) {
            check_shape(pair, row_counts[r], shapes[s], r + s);
        }
    }
}

// Each token picks one weight of every row, so the results are the weights as the GPU rounds them.
static void check_fp8_rounding(Pair *pair, int rows, int inputs, int span) {
    enum { OUTPUTS = 256 };
    NAME_CASE(pair, "FP8 rounding, %d rows, %d inputs, span %d", rows, inputs, span);
    TwinResidual in = twin_residual(pair, rows, inputs);
    Twin codes = twin_new(pair, (size_t)OUTPUTS * inputs, sizeof(Fp8)),
         out = twin_new(pair, (size_t)rows * OUTPUTS, sizeof(float));
    Twin scales = twin_random_floats(pair, (size_t)OUTPUTS * CEIL_DIV(inputs, span), 255);
    for (size_t i = 0; i < codes.bytes; i++) {
        Fp8 code = (Fp8)(i / inputs + i % inputs);
        ((Fp8 *)codes.on[CPU])[i] = (code & FP8_NAN) == FP8_NAN ? 0 : code;
    }
    for (int i = 0; i < rows * inputs; i++)
        ((Bf16 *)in.normed.on[CPU])[i] = bf16_from_float(i % inputs == i / inputs * 37 % inputs);
    twin_upload(pair, codes);
    twin_upload(pair, in.normed);
    for (Side side = CPU; side <= GPU; side++) {
        Linear linear = {
            .outputs = OUTPUTS, .inputs = inputs, .fp8 = {codes.on[side], scales.on[side], .span = span}};
        pair->devices[side]->ops->gemm_logits(pair->devices[side], out.on[side], &in.on[side], &linear);
    }
    check_floats(pair, "weights", out, BF16_STEP / 2, 0);
}

// The inputs are ones that rounding keeps, with a scale of its own for each row.
static void check_rounded_inputs(Pair *pair, int rows, int outputs, int inputs, bool has_bias, int span) {
    NAME_CASE(pair, "rounded inputs, %d rows, %d -> %d, bias %d, span %d", rows, inputs, outputs, has_bias,
              span);
    TwinResidual in = twin_residual(pair, rows, inputs);
    Bf16 *values = in.normed.on[CPU];
    for (int i = 0; i < rows * inputs; i++)
        values[i] = bf16_from_float(
            ldexpf(fp8_to_float(fp8_from_float(128 * bf16_to_float(values[i]))), -7 - i / inputs % 3));
    twin_upload(pair, in.normed);
    TwinLinear linear = twin_linear(pair, outputs, inputs, has_bias, span);
    size_t count = (size_t)rows * outputs;
    Twin projected = twin_new(pair, count, sizeof(Bf16)), joined = twin_new(pair, count / 2, sizeof(Bf16));
    for (Side side = CPU; side <= GPU; side++) {
        Device *device = pair->devices[side];
        linear.on[side].fp8.rounds_inputs = true;
        if (side == GPU) twins_arrive_late(pair, &in.normed, 1);
        device->ops->gemm_normed(device, projected.on[side], &in.on[side], &linear.on[side]);
        device->ops->gemm_swiglu(device, joined.on[side], &in.on[side], &linear.on[side]);
    }
    // Within 128 inputs, Hopper's sums of FP8 products keep only about 13 bits.
    const float noise = 0x1p-9F;
    check_bf16(pair, "project", projected, BF16_STEP, noise);
    check_bf16(pair, "swiglu", joined, 4 * BF16_STEP, 5 * noise);
}

void test_fp8_products(Pair *pair) {
    check_rounded_inputs(pair, 17, 32, 16, false, 16);
    check_rounded_inputs(pair, 90, 288, 1168, true, 128);
    check_rounded_inputs(pair, 300, 544, 400, true, 400);
    if (!pair->quick) {
        check_rounded_inputs(pair, 64, 2112, 7168, false, 128);
        check_rounded_inputs(pair, 70, 96, 18432, false, 18432);
        check_rounded_inputs(pair, 650, 4096, 1024, false, 1024);
        check_rounded_inputs(pair, 2200, 4128, 272, false, 128);
    }

    // Streamed, in tiles, and widened for cuBLASLt.
    const int row_counts[] = {1, 9, 17, 33, 130, 390, 8, 16, 32, 64, 384};
    // Outputs, inputs and span. The second to the fourth are ragged.
    const int shapes[][3] = {{48, 80, 80},     {1, 8, 8},          {144, 1096, 128},   {136, 192, 64},
                             {257, 1168, 128}, {272, 1536, 128},   {2504, 4160, 4160}, {4096, 3584, 128},
                             {272, 1552, 128}, {20000, 4096, 4096}};
    for (size_t r = 0; r < (pair->quick ? 6 : COUNT_OF(row_counts)); r++) {
        int rows = row_counts[r];
        if (pair->without_library && rows > 384) continue;
        check_fp8_rounding(pair, rows, 272, 128);
        check_fp8_rounding(pair, rows, 72, 8);
        for (size_t s = 0; s < (pair->quick ? 6 : COUNT_OF(shapes)); s++) {
            int outputs = shapes[s][0], inputs = shapes[s][1], span = shapes[s][2];
            check_projections(pair, rows, outputs, inputs, outputs % 8 == 0 && (r + s) % 2, span);
            if (outputs % 8 == 0 && (rows <= 32 || !pair->without_library))
                check_add_norm_then_project(pair, rows, outputs, inputs, (r + s) % 3 == 0, span);
        }
    }
}
