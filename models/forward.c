// The forward pass, for prefill and decode, on any device.
#include "models/model.h"

static Stream stream_of(const Model *model, const Batch *batch) {
    return (Stream){
        .residual = model->residual,
        .normed = model->normed,
        .rows = batch->token_count,
        .width = model->config.width,
    };
}

// Adds every rank's term to the stream, and normalises that. This is where ranks meet.
static void join_terms(const Model *model, Stream *stream, const Norm *norm) {
    if (model->comm) {
        comm_add_norm(model->comm, stream, model->term, norm);
    } else {
        model->device->ops->add_norm(model->device, stream, model->term, norm);
    }
}

// The same, where this rank's term is `in` through `linear`. A rank that is alone can fuse the two.
static void join(const Model *model, Stream *stream, const Bf16 *in, const Linear *linear, const Norm *norm) {
    Device *device = model->device;
    if (model->comm) {
        device->ops->matmul(device, model->term, in, stream->rows, linear);
        join_terms(model, stream, norm);
    } else {
        device->ops->matmul_add_norm(device, stream, in, linear, norm);
    }
}

// Later stages embed nothing, but still note the tokens, which the last needs for penalties.
static void begin_stage(const Model *model, Stream *stream, const Batch *batch) {
    Device *device = model->device;
    const Norm *norm = &model->layers[0].attention_norm;
    const Linear *table = model->is_first ? &model->embedding : &(Linear){0};
    device->ops->embed(device, model->term, stream, table, model->shard.vocabulary.first, batch);
    if (model->is_first) {
        join_terms(model, stream, norm);
    } else {
        model->handoff->receive(model->handoff, stream->residual, (size_t)stream->rows * stream->width);
        device->ops->add_norm(device, stream, model->term, norm);
    }
}

void model_forward(const Model *model, const Batch *batch) {
    Device *device = model->device;
    const Ops *ops = device->ops;
    const Layer *first = model->layers, *last = first + model->shard.layers.count - 1;
    const Norm *last_norm = model->is_last ? &model->final_norm : &last->mlp_norm; // any will do to hand over
    Stream stream = stream_of(model, batch);

    begin_stage(model, &stream, batch);
    for (const Layer *layer = first; layer <= last; layer++) {
        const Norm *next_norm = layer < last ? &layer[1].attention_norm : last_norm;
        layer->mix(model, layer, &stream, batch);
        join(model, &stream, model->attended, &layer->out, &layer->mlp_norm);
        if (layer->experts) {
            ops->project_experts(device, model->term, model->gated, &stream, layer->experts, batch,
                                 model->comm ? NULL : next_norm);
            if (model->comm) join_terms(model, &stream, next_norm);
        } else {
            ops->project_swiglu(device, model->gated, &stream, &layer->gate_up);
            join(model, &stream, model->gated, &layer->down, next_norm);
        }
    }
    if (!model->is_last)
        model->handoff->send(model->handoff, stream.residual, (size_t)stream.rows * stream.width);
}

void model_logits(const Model *model, const Batch *batch, const int32_t *rows, int count, float *logits) {
    Device *device = model->device;
    Stream stream = stream_of(model, batch);
    Stream picked = {.normed = model->picked, .rows = count, .width = stream.width};
    device->ops->pick_norm(device, &picked, &stream, rows, &model->final_norm);
    device->ops->project_logits(device, model->comm ? model->own_logits : logits, &picked, model->head);
    if (!model->comm) return;
    comm_gather(model->comm,
                &(Gather){logits, model->own_logits, count, model->config.vocabulary, model->head->outputs});
}
