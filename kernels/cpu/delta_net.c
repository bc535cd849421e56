// The gated delta rule, token after token. One task is one key head of one span, with its value heads.
#include "kernels/delta_net.h"
#include "base/numbers.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector.h"

static float silu(float x) {
    return x * cpu_sigmoid(x);
}

static float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

// `count` channels, from `channel` on. Moves their inputs into their columns of `past`.
static void convolve(float *out, const Bf16 *in, Bf16 *past, const DeltaNet *net, int channel, int count) {
    int last = net->conv_width - 1, width = 2 * net->key_size + net->value_size;
    for (int i = 0; i < count; i++, past++) {
        const Bf16 *weights = net->convolution + (size_t)(channel + i) * net->conv_width;
        float sum = bf16_to_float(weights[last]) * bf16_to_float(in[i]);
        for (int tap = 0; tap < last; tap++) {
            sum += bf16_to_float(weights[tap]) * bf16_to_float(past[tap * width]);
            past[tap * width] = tap + 1 < last ? past[(tap + 1) * width] : in[i];
        }
        out[i] = silu(sum);
    }
}

static void scale_to_length(float *vector, int size, float length) {
    float scale = length * cpu_inverse_rms(vector, size, DELTA_L2_EPSILON / (float)size) / sqrtf((float)size);
    for (int i = 0; i < size; i++) vector[i] *= scale;
}

// One token, as one value head sees it.
typedef struct {
    float query[MAX_HEAD_SIZE], key[MAX_HEAD_SIZE], value[MAX_HEAD_SIZE];
    float decay, beta;
} Update;

VECTORIZED static void update_and_read(float *out, float *memory, const Update *update, const DeltaNet *net) {
    size_t size = net->value_size;
    for (size_t at = 0; at < size; at += LANES) {
        Floats recalled = {0}, read = {0};
        for (int i = 0; i < net->key_size; i++)
            recalled += *(Floats *)(memory + i * size + at) * update->key[i];
        Floats change = (*(const Floats *)(update->value + at) - recalled * update->decay) * update->beta;
        for (int i = 0; i < net->key_size; i++) {
            Floats *row = (Floats *)(memory + i * size + at);
            *row = *row * update->decay + change * update->key[i];
            read += *row * update->query[i];
        }
        *(Floats *)(out + at) = read;
    }
}

static void gated_norm(Bf16 *out, const float *in, const Bf16 *z, int size, const RmsNorm *norm) {
    float scale = cpu_inverse_rms(in, size, norm->epsilon);
    for (int i = 0; i < size; i++)
        out[i] = bf16_from_float(in[i] * scale * cpu_gain(norm, i) * silu(bf16_to_float(z[i])));
}

// The three arrays are the token's rows, and `state` is the key head's.
static void take_token(Bf16 *out, const Bf16 *qkvz, const Bf16 *ba, float *state, const DeltaNet *net,
                       int head) {
    DeltaColumns in = delta_columns(net, head, net->grouped), channels = delta_columns(net, head, false);
    int keys = net->key_size, size = net->value_size;
    for (int i = 0; i < net->group; i++) {
        int value_head = head * net->group + i, at = i * size;
        Bf16 *past = delta_past(net, state, i);
        Update update;
        convolve(update.query, qkvz + in.query, past, net, channels.query, keys);
        convolve(update.key, qkvz + in.key, past + keys, net, channels.key, keys);
        convolve(update.value, qkvz + in.value + at, past + 2 * keys, net, channels.value + at, size);
        scale_to_length(update.query, keys, 1 / sqrtf((float)keys));
        scale_to_length(update.key, keys, 1);
        float step = softplus(bf16_to_float(ba[in.a + i]) + net->dt_bias[value_head]);
        update.decay = expf(-expf(net->a_log[value_head]) * step);
        update.beta = cpu_sigmoid(bf16_to_float(ba[in.b + i]));
        float read[MAX_HEAD_SIZE];
        update_and_read(read, state + at * keys, &update, net);
        gated_norm(out + value_head * size, read, qkvz + in.z + at, size, &net->norm);
    }
}

static float *state_of(void *states, const DeltaNet *net, int32_t slot, int head) {
    return (float *)((char *)states + ((size_t)(slot - 1) * net->key_heads + head) * delta_head_bytes(net));
}

void cpu_delta_net(Device *device, Bf16 *out, const Bf16 *qkvz, const Bf16 *ba, void *states,
                   const DeltaNet *net, const Batch *batch) {
    size_t values = (size_t)net->group * net->value_size, bytes = delta_head_bytes(net);
    DeltaWidths widths = delta_widths(net);
#pragma omp parallel for collapse(2) schedule(dynamic)                                                       \
    num_threads(cpu_threads(device, bytes * batch->token_count))
    for (int i = 0; i < batch->span_count; i++) {
        for (int head = 0; head < net->key_heads; head++) {
            StateSlots slots = batch->states[i];
            size_t first = batch->spans[i].first_token, end = first + batch->spans[i].token_count;
            if (!slots.to) {
                memset(out + first * widths.out + head * values, 0, values * sizeof(Bf16));
                continue;
            }
            float *state = state_of(states, net, slots.to, head);
            if (!slots.from) memset(state, 0, bytes);
            if (slots.from && slots.from != slots.to)
                memcpy(state, state_of(states, net, slots.from, head), bytes);
            for (size_t row = first; row < end; row++) {
                take_token(out + row * widths.out, qkvz + row * widths.qkvz, ba + row * widths.ba, state, net,
                           head);
                if (slots.snapshot && row + 1 + slots.tail == end)
                    memcpy(state_of(states, net, slots.snapshot, head), state, bytes);
            }
        }
    }
}
