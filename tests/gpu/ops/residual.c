// The ops on the residual: embedding and RMSNorm. Values have a variance near 1.
#include "tests/gpu/ops/weights.h"

static void check_embed(Pair *pair, int width, Encoding encoding) {
    enum { VOCABULARY = 90, FIRST_ID = 20, SHARD = 50 };
    NAME_CASE(pair, "embed, width %d, %s", width, format_traits(encoding.format).name);
    const SpanShape shapes[] = {{1, 9}, {1, 3}, {1, 0}, {37, 50}};
    TwinBatch batch = twin_batch(pair, shapes, COUNT_OF(shapes), 4, VOCABULARY);
    Twin drawn = twin_of(pair, (int32_t[]){NO_TOKEN, 5, 33}, 3, sizeof(int32_t));
    memcpy(batch.tokens.on[CPU], (int32_t[]){-3, -1}, 2 * sizeof(int32_t));
    twin_upload(pair, batch.tokens);
    int rows = batch.on[CPU].token_count;
    TwinResidual residual = twin_residual(pair, rows, width);
    TwinLinear table = twin_linear(pair, SHARD, width, false, encoding);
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
        for (WeightFormat format = 0; format < FORMAT_COUNT; format++)
            check_embed(pair, widths[i], usual_encoding(format));
        check_norms(pair, 1, widths[i]);
        check_norms(pair, pair->quick ? 5 : 301, widths[i]);
    }
}
