// Routing and experts, in every form that the number of rows leads to.
#include "tests/gpu/ops/twin.h"

typedef struct {
    const char *name;
    int width, inner;
    Routing routing;
    int first_held, held_count;
    int shared_inner;
    bool has_shared_gate;
    int span, shared_span; // of FP8, or 0
    int period;            // after so many experts the router's rows repeat, which makes ties; or 0
    bool rounds_inputs;
} ExpertsShape;

// Multiples of `step`. Their products add up exactly in any order, so both sides see the same ties.
static void coarsen(Pair *pair, Twin twin, float step) {
    for (Bf16 *value = twin.on[CPU]; value < (Bf16 *)twin.on[CPU] + twin.bytes / sizeof *value; value++)
        *value = bf16_from_float(rintf(bf16_to_float(*value) / step) * step);
    twin_upload(pair, twin);
}

// Each gate is 32 times the first input, and each up is some other input, scaled by a power of two. If the
// first is 1, FP8 then holds the gated values as exactly as it does the inputs.
static void keep_gated_exact(Pair *pair, TwinLinear *gate_up) {
    const Linear *linear = &gate_up->on[CPU];
    size_t outputs = linear->outputs, inputs = linear->inputs;
    if (outputs == 0) return;
    size_t spans = CEIL_DIV(inputs, linear->fp8.span);
    Twin values = twin_new(pair, outputs * inputs, sizeof(Fp8)),
         scales = twin_new(pair, outputs * spans, sizeof(float));
    memset(values.on[CPU], 0, values.bytes);
    for (size_t i = 0; i < outputs; i++) {
        ((Fp8 *)
             values.on[CPU])[i * inputs + (i % 2 ? random_between(&pair->random, 1, (int)inputs - 1) : 0)] =
            fp8_from_float(1);
        for (size_t span = 0; span < spans; span++)
            ((float *)scales.on[CPU])[scale_index(i, span, spans)] =
                ldexpf(1, i % 2 ? -random_between(&pair->random, 6, 8) : 5);
    }
    twin_upload(pair, values);
    twin_upload(pair, scales);
    for (Side side = CPU; side <= GPU; side++)
        gate_up->on[side].fp8.values = values.on[side], gate_up->on[side].fp8.scales = scales.on[side];
}

static Linear part_of(Linear all, int index, int count) {
    size_t first = (size_t)index * (all.outputs /= count);
    if (all.weight) {
        all.weight += first * all.inputs;
    } else {
        all.fp8.values += first * all.inputs;
        all.fp8.scales += first * CEIL_DIV(all.inputs, all.fp8.span);
    }
    return all;
}

typedef struct {
    Experts on[2];
    Expert held[2][MAX_EXPERTS];
} TwinExperts;

static TwinExperts *twin_experts(Pair *pair, const ExpertsShape *shape) {
    int width = shape->width, count = shape->held_count,
        logits = shape->routing.count + shape->has_shared_gate;
    Twin router = twin_random_bf16(pair, (size_t)logits * width, 0, sqrtf(3.0F / (float)width));
    Bf16 *rows = router.on[CPU];
    for (int i = shape->period * width; shape->period && i < logits * width; i++)
        rows[i] = rows[i - shape->period * width];
    coarsen(pair, router, 0x1p-6F);
    Twin bias = shape->routing.sigmoid ? twin_random_floats(pair, shape->routing.count, 0.2F) : (Twin){0};
    TwinLinear gate_up = twin_linear(pair, count * 2 * shape->inner, width, false, shape->span),
               down = twin_linear(pair, count * width, shape->inner, false, shape->span), shared[2] = {0};
    if (shape->shared_inner) {
        shared[0] = twin_linear(pair, 2 * shape->shared_inner, width, false, shape->shared_span);
        shared[1] = twin_linear(pair, width, shape->shared_inner, false, shape->shared_span);
    }
    if (shape->rounds_inputs) keep_gated_exact(pair, &gate_up), keep_gated_exact(pair, &shared[0]);
    TwinExperts *experts = NEW(TwinExperts, 1);
    for (Side side = CPU; side <= GPU; side++) {
        Linear *all[] = {&gate_up.on[side], &down.on[side], &shared[0].on[side], &shared[1].on[side]};
        for (size_t i = 0; i < COUNT_OF(all); i++) all[i]->fp8.rounds_inputs = shape->rounds_inputs;
        for (int i = 0; i < count; i++)
            experts->held[side][i] =
                (Expert){part_of(gate_up.on[side], i, count), part_of(down.on[side], i, count)};
        experts->on[side] = (Experts){shape->routing,
                                      {router.on[side], .outputs = logits, .inputs = width},
                                      bias.on[side],
                                      experts->held[side],
                                      shape->first_held,
                                      count,
                                      {shared[0].on[side], shared[1].on[side]}};
    }
    return experts;
}

// With `before`, the stream comes from gemm_add_rmsnorm, which may defer its norm.
static void check_experts(Pair *pair, const ExpertsShape *shape, const TwinExperts *experts, int rows,
                          const TwinLinear *before) {
    NAME_CASE(pair, "experts, %s, %d rows", shape->name, rows);
    const SpanShape spans[] = {{1, 5}, {1, 0}, {rows - 2, rows}};
    TwinBatch batch = twin_batch(pair, spans, MIN(rows, 3), 16, 1);
    TwinResidual in = twin_residual(pair, rows, shape->width);
    for (size_t row = 0; shape->rounds_inputs && row < (size_t)rows; row++)
        ((Bf16 *)in.normed.on[CPU])[row * shape->width] = bf16_from_float(1);
    coarsen(pair, in.normed, 0x1p-3F);
    Twin term = twin_random_bf16(pair, (size_t)rows * shape->width, 0, 1.7F), out[2];
    Twin gated = twin_new(pair, (size_t)rows * experts_gated_width(&experts->on[CPU]), sizeof(Bf16));
    for (int i = 0; i < 2; i++) out[i] = twin_new(pair, (size_t)rows * shape->width, sizeof(Bf16));
    for (Side side = CPU; side <= GPU; side++) {
        Device *device = pair->devices[side];
        if (side == GPU) twins_arrive_late(pair, &in.normed, 1);
        if (before)
            device->ops->gemm_add_rmsnorm(device, &in.on[side], term.on[side], &before->on[side],
                                          &in.norms[side]);
        for (int i = 0; i <= (side == GPU); i++)
            device->ops->moe(device, out[i].on[side], gated.on[side], &in.on[side], &experts->on[side],
                             &batch.on[side], NULL);
    }
    // An expert's results are below 4, and may round the other way or not at all. After gemm_add_rmsnorm each
    // side has also rounded its own inputs, which both gate and up pass on.
    check_bf16(pair, "out", out[0], BF16_STEP, (before ? 4 : 2) * BF16_STEP);
    memcpy(out[1].on[CPU], twin_download(pair, out[0]), out[0].bytes);
    check_equal(pair, "two runs", out[1]);

    // Whether the norm was finished or deferred shows only in the product that follows it.
    enum { OUTPUTS = 24 };
    TwinLinear next = twin_linear(pair, OUTPUTS, shape->width, false, 0);
    Twin projected = twin_new(pair, (size_t)rows * OUTPUTS, sizeof(float));
    for (Side side = CPU; side <= GPU; side++) {
        Device *device = pair->devices[side];
        device->ops->moe(device, out[1].on[side], gated.on[side], &in.on[side], &experts->on[side],
                         &batch.on[side], &in.norms[side]);
        device->ops->gemm_logits(device, projected.on[side], &in.on[side], &next.on[side]);
    }
    // The same errors, and those of the rounding of the sum and of the term before it.
    check_floats(pair, "residual", in.values, 0, (before ? 12 : 6) * BF16_STEP);
    check_floats(pair, "next product", projected, 0, (before ? 4 : 3) * BF16_STEP);
    twin_download(pair, gated);
    twin_download(pair, out[1]);
}

void test_experts(Pair *pair) {
    const Routing grouped = {24, 4, true, 4, 2, true, 1.5F}, r1 = {256, 8, true, 8, 4, true, 1.5F};
    const ExpertsShape shapes[] = {
        {"plain", 72, 40, {9, 3, .renormalize = true, .scale = 1}, .held_count = 9},
        {"all chosen", 264, 24, {3, 3, .scale = 1}, 0, 3, 24, .has_shared_gate = true},
        {"some held", 136, 72, grouped, 7, 12, .shared_inner = 264},
        {"ties", 24, 8, {100, 5, .scale = 4}, 0, 100, .period = 16},
        {"one held", 8, 8, {2, 1, .scale = 1}, 1, .held_count = 1},
        {"FP8", 400, 144, grouped, 0, 24, 16, false, 128, .shared_span = 128},
        {"ragged FP8, wider shared", 136, 192, {5, 2, .scale = 1}, 0, 5, 40, true, .span = 64},
        {"whole tiles", 288, 48, {6, 3, .scale = 1}, 1, 5, 144, .has_shared_gate = true},
        {"rounded inputs", 288, 144, grouped, 2, 20, 48, false, 128, 128, .rounds_inputs = true},
        {"the most",
         64,
         8,
         {MAX_EXPERTS, MAX_CHOSEN_EXPERTS, true, 512, 40, true, 1},
         0,
         MAX_EXPERTS,
         .shared_inner = 8},
        // Real widths, of which a rank holds a few experts.
        {"Qwen3-30B-A3B", 2048, 768, {128, 8, .renormalize = true, .scale = 1}, 32, .held_count = 16},
        {"Qwen3-Next",
         2048,
         256,
         {512, 10, .renormalize = true, .scale = 1},
         448,
         56,
         256,
         .has_shared_gate = true},
        {"DeepSeek-R1", 7168, 256, r1, 0, 32, 256, false, 128, .shared_span = 128},
        {"DeepSeek-R1, rounded inputs", 7168, 256, r1, 0, 32, 256, false, 128, 128, .rounds_inputs = true},
        {"FP8 beside bf16", 272, 144, {24, 4, false, 4, 2, true, 1}, 0, 24, 48, .span = 128},
        {"bf16 beside a scale a row", 272, 272, {5, 2, .scale = 1}, 0, 5, 272, .shared_span = 272},
    };
    const int row_counts[] = {1, 4, 5, 31, 150, 2, 33, 64, 700};
    for (const ExpertsShape *shape = shapes; shape < shapes + (pair->quick ? 10 : COUNT_OF(shapes));
         shape++) {
        TwinExperts *experts = twin_experts(pair, shape);
        // Sides that round their own inputs could choose differently, unless there is no choice.
        bool has_no_choice = shape->routing.chosen == shape->routing.count;
        TwinLinear before =
            has_no_choice ? twin_linear(pair, shape->width, shape->width, false, 0) : (TwinLinear){0};
        for (size_t r = 0; r < (pair->quick ? 5 : COUNT_OF(row_counts)); r++) {
            if (pair->without_library && row_counts[r] > 32) continue;
            check_experts(pair, shape, experts, row_counts[r], has_no_choice ? &before : NULL);
        }
        free(experts);
    }
}
