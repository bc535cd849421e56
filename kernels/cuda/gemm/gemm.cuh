// What the forms of the product share: the job, and the work fused in after the sums.
#pragma once

#include "kernels/cuda/primitives.cuh"

enum class Epilogue { STORE, STORE_FP32, SWIGLU, ADD_NORM };

struct FewRows {
    Epilogue epilogue;
    void *out;
    const Bf16 *in;
    int tokens;
    Linear linear;
    // Each token's sum of squares, in parts: ADD_NORM writes one a block, and the next product reads
    // `square_parts` of them, if any, to finish the norm.
    float *squares;
    int square_parts;
    float epsilon;
    float *residual;   // ADD_NORM
    const Bf16 *gain;  // ADD_NORM
    bool zero_centred; // ADD_NORM
};

// Bounds on CudaDevice.widest. A small model's products are over before they reach the memory's speed.
constexpr int SMALL_MODEL = 8192, MEDIUM_MODEL = 16384;

// A block has at least this many outputs, or else there are no more blocks than multiprocessors.
constexpr int SMALLEST_TILE = 16;

// Both return their number of blocks.
int multiply_portably(CudaDevice *device, const FewRows &job);
int multiply_on_hopper(CudaDevice *device, const FewRows &job);

// matmul_fp8.cu, for many rows. The first gives false where the second and cuBLASLt would be faster.
bool multiply_fp8(CudaDevice *device, const FewRows &job);
Linear widened(CudaDevice *device, const Linear &linear);

// How many of `most` takers to use. Fewer than all can saturate the memory, so equal shares matter more.
inline int equal_takers(int tiles, int most) {
    return CEIL_DIV(tiles, CEIL_DIV(tiles, most));
}

// A token's sum of squares, from its parts. Each run of LANES lanes takes one token.
template <int LANES>
__device__ float sum_of_squares(const float *squares, int token, int parts) {
    float sum = 0;
#pragma unroll 4
    for (int part = threadIdx.x % LANES * 4; part < parts; part += 4 * LANES) {
        float4 four = *(const float4 *)&squares[token * MAX_SQUARE_PARTS + part];
        sum += four.x + (part + 1 < parts ? four.y : 0) + (part + 2 < parts ? four.z : 0) +
               (part + 3 < parts ? four.w : 0);
    }
    return reduce_lanes<LANES>(sum, Sum());
}

// Four neighbouring results, from `output` on, whose place among all of them is `at`. Not for ADD_NORM.
template <Epilogue EPILOGUE, typename Index>
__device__ void store_four(void *const &out, Index at, const int &output, const int &outputs, float4 v) {
    if (EPILOGUE == Epilogue::STORE) {
        *(uint2 *)((Bf16 *)out + at) = {pack(v.x, v.y), pack(v.z, v.w)};
    } else if (EPILOGUE == Epilogue::SWIGLU) {
        *(uint32_t *)((Bf16 *)out + at / 2) = pack(swiglu(v.x, v.y), swiglu(v.z, v.w));
    } else if (outputs % 4 == 0) {
        *(float4 *)((float *)out + at) = v;
    } else { // a vocabulary may have any size
        const float values[] = {v.x, v.y, v.z, v.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (output + i < outputs) ((float *)out)[at + i] = values[i];
        }
    }
}

// Turns a block's sums into results, a tile at a time. A thread has four neighbouring outputs of some tokens.
template <int TOKENS, int MOST_OUTPUTS, int THREADS, bool ZERO_CENTRED>
struct Finisher {
    static constexpr int ITEMS = CEIL_DIV(TOKENS * MOST_OUTPUTS / 4, THREADS), WARPS = THREADS / WARP;
    const FewRows &job;
    const int outputs; // of each tile: a power of two from 4 up
    const int offset;  // of this thread's four
    const int first_token, token_stride;
    const float *scales;
    int output;
    uint2 bias = {}, gain;
    float4 residuals[ITEMS];
    float squares[ITEMS] = {};

    // Call it after pdl_wait. `scales` is [TOKENS] of shared memory.
    __device__ Finisher(const FewRows &job, int outputs, float *scales)
        : job(job), outputs(outputs), offset(4 * threadIdx.x & (outputs - 1)),
          first_token(4 * threadIdx.x >> log_2(outputs)), token_stride(4 * THREADS >> log_2(outputs)),
          scales(scales) {
        if (threadIdx.x >= THREADS) return;
        constexpr int LANES = THREADS / TOKENS < WARP ? THREADS / TOKENS : WARP; // for each token
        const int token = threadIdx.x / LANES, parts = token < job.tokens ? job.square_parts : 0;
        const float sum = sum_of_squares<LANES>(job.squares, token, parts);
        if (threadIdx.x % LANES == 0 && token < TOKENS)
            scales[token] = parts ? rsqrtf(sum / job.linear.inputs + job.epsilon) : 1;
    }

    __device__ int token_of(int item) const {
        return first_token + item * token_stride;
    }

    // Asks for the tile's other operands, so that they arrive while it is summed.
    __device__ void prepare(int first_output) {
        output = first_output + offset;
        if (output >= job.linear.outputs || first_token >= job.tokens) return;
        if (job.linear.bias) bias = *(const uint2 *)(job.linear.bias + output);
        if (job.epilogue != Epilogue::ADD_NORM) return;
        gain = *(const uint2 *)(job.gain + output);
#pragma unroll
        for (int item = 0; item < ITEMS; item++) {
            if (token_of(item) < job.tokens)
                residuals[item] =
                    *(const float4 *)(job.residual + token_of(item) * job.linear.outputs + output);
        }
    }

    // `sums` is [parts, TOKENS, outputs] of shared memory. The block has met since the constructor.
    __device__ void finish(const float *sums, int parts) {
        if (output >= job.linear.outputs || first_token >= job.tokens) return;
        float4 results[ITEMS] = {};
#pragma unroll(ITEMS > 1 ? 1 : 4)
        for (int part = 0; part < parts; part++) {
#pragma unroll
            for (int item = 0; item < ITEMS; item++) {
                const float4 four = *(const float4 *)&sums[(part * TOKENS + min(token_of(item), TOKENS - 1)) *
                                                               outputs +
                                                           offset],
                             sum = results[item];
                results[item] = {sum.x + four.x, sum.y + four.y, sum.z + four.z, sum.w + four.w};
            }
        }
        switch (job.epilogue) {
        case Epilogue::STORE:
            return store_all<Epilogue::STORE>(results);
        case Epilogue::STORE_FP32:
            return store_all<Epilogue::STORE_FP32>(results);
        case Epilogue::SWIGLU:
            return store_all<Epilogue::SWIGLU>(results);
        default:
            return store_all<Epilogue::ADD_NORM>(results);
        }
    }

    __device__ void close() {
        if (job.epilogue != Epilogue::ADD_NORM) return;
#pragma unroll
        for (int item = 0; item < ITEMS; item++) {
            if (item * token_stride >= job.tokens) return;
            for (int step = outputs / 8; step > 0; step /= 2)
                squares[item] += __shfl_xor_sync(ALL_LANES, squares[item], step);
            if (offset == 0 && token_of(item) < job.tokens)
                job.squares[token_of(item) * MAX_SQUARE_PARTS + blockIdx.x] = squares[item];
        }
    }

  private:
    static __device__ float2 gains(uint32_t pair) {
        return ZERO_CENTRED ? float2{1 + unpack(pair).x, 1 + unpack(pair).y} : unpack(pair);
    }

    template <Epilogue EPILOGUE>
    __device__ void store_all(const float4 (&sums)[ITEMS]) {
        const float2 low = unpack(bias.x), high = unpack(bias.y);
#pragma unroll
        for (int item = 0; item < ITEMS; item++) {
            const float scale = scales[min(token_of(item), TOKENS - 1)];
            const float4 sum = sums[item], value = {sum.x * scale + low.x, sum.y * scale + low.y,
                                                    sum.z * scale + high.x, sum.w * scale + high.y};
            if (token_of(item) < job.tokens)
                store<EPILOGUE>(item, token_of(item) * job.linear.outputs + output, value);
        }
    }

    template <Epilogue EPILOGUE>
    __device__ void store(int item, int at, float4 v) {
        const uint2 rounded = {pack(v.x, v.y), pack(v.z, v.w)};
        if (EPILOGUE == Epilogue::ADD_NORM) {
            const float2 low = unpack(rounded.x), high = unpack(rounded.y), low_gain = gains(gain.x),
                         high_gain = gains(gain.y);
            const float4 r = residuals[item], x = {r.x + low.x, r.y + low.y, r.z + high.x, r.w + high.y};
            *(float4 *)(job.residual + at) = x;
            *(uint2 *)((Bf16 *)job.out + at) = {pack(x.x * low_gain.x, x.y * low_gain.y),
                                                pack(x.z * high_gain.x, x.w * high_gain.y)};
            squares[item] += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
        } else {
            store_four<EPILOGUE>(job.out, at, output, job.linear.outputs, v);
        }
    }
};
