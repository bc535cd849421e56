// The forward pass, for prefill and decode, on any device.
#include "models/model.h"

static Residual residual_of(const Model *model, const Batch *batch) {
    return (Residual){
        .values = model->residual,
        .normed = model->normed,
        .squares = model->squares,
        .rows = batch->token_count,
        .hidden_size = model->config.hidden_size,
    };
}

// All-reduces the ranks' partial sums, adds the result to the residual, and normalises that.
static void all_reduce_add_rmsnorm(const Model *model, Residual *residual, const RmsNorm *norm) {
    if (model->comm) {
        comm_all_reduce_add_rmsnorm(model->comm, residual, model->partial, norm);
    } else {
        model->device->ops->add_rmsnorm(model->device, residual, model->partial, norm);
    }
}

// A row-parallel GEMM, whose result is this rank's partial sum, and then the same. A rank that is alone needs
// no all-reduce, and fuses the rest.
static void row_parallel_linear(const Model *model, Residual *residual, const Bf16 *in, const Linear *linear,
                                const RmsNorm *norm) {
    Device *device = model->device;
    if (model->comm) {
        device->ops->gemm(device, model->partial, in, residual->rows, linear);
        all_reduce_add_rmsnorm(model, residual, norm);
    } else {
        device->ops->gemm_add_rmsnorm(device, residual, in, linear, norm);
    }
}

// Later stages embed nothing, but still note the tokens, which the last needs for penalties.
static void begin_stage(const Model *model, Residual *residual, const Batch *batch) {
    Device *device = model->device;
    const RmsNorm *norm = &model->layers[0].attention_norm;
    const Linear *table = model->is_first ? &model->embedding : &(Linear){0};
    device->ops->embed(device, model->partial, residual, table, model->shard.vocabulary.first, batch);
    if (model->is_first) {
        all_reduce_add_rmsnorm(model, residual, norm);
    } else {
        model->handoff->receive(model->handoff, residual->values,
                                (size_t)residual->rows * residual->hidden_size);
        device->ops->add_rmsnorm(device, residual, model->partial, norm);
    }
}

void model_forward(const Model *model, const Batch *batch) {
    Device *device = model->device;
    const Ops *ops = device->ops;
    const Layer *first = model->layers, *last = first + model->shard.layers.count - 1;
    const RmsNorm *last_norm =
        model->is_last ? &model->final_norm : &last->mlp_norm; // any will do to hand over
    Residual residual = residual_of(model, batch);

    begin_stage(model, &residual, batch);
    for (const Layer *layer = first; layer <= last; layer++) {
        const RmsNorm *next_norm = layer < last ? &layer[1].attention_norm : last_norm;
        layer->mixer(model, layer, &residual, batch);
        row_parallel_linear(model, &residual, model->attended, &layer->out, &layer->mlp_norm);
        if (layer->experts) {
            ops->moe(device, model->partial, model->gated, &residual, layer->experts, batch,
                     model->comm ? NULL : next_norm);
            if (model->comm) all_reduce_add_rmsnorm(model, &residual, next_norm);
        } else {
            ops->gemm_swiglu(device, model->gated, &residual, &layer->gate_up);
            row_parallel_linear(model, &residual, model->gated, &layer->down, next_norm);
        }
    }
    if (!model->is_last)
        model->handoff->send(model->handoff, residual.values, (size_t)residual.rows * residual.hidden_size);
}

Residual model_hidden_states(const Model *model, const Batch *batch, const int32_t *rows, int count) {
    Residual residual = residual_of(model, batch);
    Residual picked = {.normed = model->picked, .rows = count, .hidden_size = residual.hidden_size};
    model->device->ops->pick_rmsnorm(model->device, &picked, &residual, rows, &model->final_norm);
    return picked;
}

void model_logits(const Model *model, const Batch *batch, const int32_t *rows, int count, float *logits) {
    Device *device = model->device;
    Residual picked = model_hidden_states(model, batch, rows, count);
    device->ops->gemm_logits(device, model->comm ? model->own_logits : logits, &picked, model->lm_head);
    if (!model->comm) return;
    comm_all_gather(model->comm, &(AllGather){logits, model->own_logits, count, model->config.vocabulary,
                                              model->lm_head->outputs});
}
