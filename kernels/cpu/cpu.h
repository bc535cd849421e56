// What the files of the CPU back end share. Its ops run at once, and define the other back ends' results.
//
// Each result is summed by one thread in an order that depends only on the model's shape, so batching,
// chunking, the block size and the number of threads do not change a bit of it.
#pragma once

#include "base/memory.h"
#include "kernels/ops.h"

typedef struct {
    Device device;
    int threads;
    ARRAY(void *) allocations;
    ARRAY(float) inputs, sums; // of the matrix product that is running
} Cpu;

// How many threads to give to about `work` multiplications: waking them costs more than a little work.
static inline int cpu_threads(const Device *device, size_t work) {
    return work < 200000 ? 1 : ((const Cpu *)device)->threads;
}

static inline float cpu_gain(const Norm *norm, int index) {
    return bf16_to_float(norm->gain[index]) + (float)norm->zero_centred;
}

static inline float cpu_sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

// stream.c
float cpu_inverse_rms(const float *values, int count, float epsilon);
void cpu_normalize(Bf16 *out, const float *in, int width, const Norm *norm);
void cpu_embed(Device *device, Bf16 *out, Stream *stream, const Linear *table, int first_id,
               const Batch *batch);
void cpu_add_norm(Device *device, Stream *stream, const Bf16 *addend, const Norm *norm);
void cpu_pick_norm(Device *device, Stream *out, const Stream *in, const int32_t *rows, const Norm *norm);

// matmul.c
void cpu_matmul(Device *device, Bf16 *out, const Bf16 *in, int rows, const Linear *linear);
void cpu_matmul_add_norm(Device *device, Stream *stream, const Bf16 *in, const Linear *linear,
                         const Norm *norm);
void cpu_project(Device *device, Bf16 *out, const Stream *in, const Linear *linear);
void cpu_project_swiglu(Device *device, Bf16 *out, const Stream *in, const Linear *linear);
void cpu_project_logits(Device *device, float *out, const Stream *in, const Linear *linear);

// attention.c
const Span *cpu_span_of_row(const Batch *batch, int row);
void cpu_attend(Device *device, Bf16 *out, Bf16 *qkv, const Attention *attention, const Batch *batch);

// delta_net.c
void cpu_delta_net(Device *device, Bf16 *out, const Bf16 *qkvz, const Bf16 *ba, void *states,
                   const DeltaNet *net, const Batch *batch);

// experts.c
void cpu_project_experts(Device *device, Bf16 *out, Bf16 *gated, Stream *in, const Experts *experts,
                         const Batch *batch, const Norm *norm);

// latent.c
void cpu_attend_latent(Device *device, Bf16 *out, Bf16 *queries, Bf16 *in, const Attention *attention,
                       const Latent *latent, const Batch *batch);

// sample.c
void cpu_sample(Device *device, int32_t *tokens, const float *logits, int rows, int vocabulary,
                const Draw *draws, const Batch *batch);
void cpu_score(Device *device, Score *scores, const float *logits, int rows, int vocabulary,
               const int32_t *targets, const int32_t *top_counts);
