// The CUDA back end's state, how it launches a kernel, and its ops.
#pragma once

#include <cuda_runtime.h>
#include <type_traits>

extern "C" {
#include "base/numbers.h"
#include "kernels/device.h"
#include "kernels/scratch/scratch.h"
}

#define CUDA_CHECK(call)                                                                                     \
    do {                                                                                                     \
        cudaError_t status_ = (call);                                                                        \
        if (status_ != cudaSuccess)                                                                          \
            die("CUDA error %d (%s) at %s:%d", status_, cudaGetErrorString(status_), __FILE__, __LINE__);    \
    } while (0)

constexpr int ALL_SHARED = 100, SOME_L1 = 57;
constexpr int PLACE_BYTES = 113 << 10; // the shared memory of a block, where Hopper is to hold just two

struct CudaDevice : Device {
    cudaStream_t stream;
    cudaEvent_t events[DEVICE_EVENTS];
    struct Owned *owned; // what `close` frees
    int multiprocessors;
    // What the sm_80 forms of the kernels go without.
    bool has_pdl, has_clusters;
    // sm_90a: wgmma, the tensor copy engine, and room for two blocks of PLACE_BYTES. Other GPUs
    // may have room for only one of 99.
    bool is_hopper;
    void *encode_tensor_map; // the driver's function
    int widest;              // WorkLimits.width
    int fused_rows;          // FEW_ROWS or MOST_FUSED_ROWS
    // How a multiprocessor's memory is divided. Kernels can share one only if they agree on that, so each
    // follows the latest product.
    int shared_percent;

    // Set by `reserve`.
    struct Cublas *cublas;
    Scratch scratch;
};

static inline CudaDevice *cuda_of(Device *device) {
    return static_cast<CudaDevice *>(device);
}

// Passes a constant to a generic lambda.
template <auto VALUE>
constexpr std::integral_constant<decltype(VALUE), VALUE> constant;

// Calls use(constant<flag>).
template <typename Use>
auto with_flag(bool flag, Use use) {
    return flag ? use(constant<true>) : use(constant<false>);
}

struct Grid {
    int blocks, threads;
    size_t shared_bytes = 0;
    int cluster = 1;
};

// Where it can, a kernel starts while the ones before it still run; see pdl_wait.
template <auto KERNEL, typename... Arguments>
void launch(CudaDevice *device, Grid grid, Arguments... arguments) {
    static size_t allowed_bytes = 0;
    static int shared_percent = 0;
    if (grid.shared_bytes > allowed_bytes) {
        allowed_bytes = grid.shared_bytes;
        CUDA_CHECK(cudaFuncSetAttribute(KERNEL, cudaFuncAttributeMaxDynamicSharedMemorySize, allowed_bytes));
    }
    if (shared_percent != device->shared_percent) {
        shared_percent = device->shared_percent;
        CUDA_CHECK(
            cudaFuncSetAttribute(KERNEL, cudaFuncAttributePreferredSharedMemoryCarveout, shared_percent));
    }
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (device->has_pdl) {
        attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cluster > 1) {
        attributes[count].id = cudaLaunchAttributeClusterDimension;
        attributes[count++].val.clusterDim = {(unsigned)grid.cluster, 1, 1};
    }
    cudaLaunchConfig_t config = {dim3(grid.blocks), dim3(grid.threads), grid.shared_bytes,
                                 device->stream,    attributes,         count};
    CUDA_CHECK(cudaLaunchKernelEx(&config, KERNEL, arguments...));
}

// Sets *scratch to zeroed memory that the device owns.
bool reserve_bytes(CudaDevice *device, void **scratch, size_t bytes, Error *error);

// cublas.cu
bool cublas_open(CudaDevice *device, Error *error);
void cublas_close(CudaDevice *device);
void cublas_gemm(CudaDevice *device, void *out, bool out_is_fp32, const Bf16 *in, int rows,
                 const Linear *linear);

// rowwise.cu
void cuda_fill_random(Device *device, Bf16 *out, size_t count, uint64_t seed, float center, float spread);
void cuda_embed(Device *device, Bf16 *out, Residual *residual, const Linear *table, int first_id,
                const Batch *batch);
void cuda_add_rmsnorm(Device *device, Residual *residual, const Bf16 *addend, const RmsNorm *norm);
void cuda_pick_rmsnorm(Device *device, Residual *out, const Residual *in, const int32_t *rows,
                       const RmsNorm *norm);
void cuda_swiglu(CudaDevice *device, Bf16 *out, const Bf16 *gate_up, size_t count);

// matmul.cu
void cuda_gemm(Device *device, Bf16 *out, const Bf16 *in, int rows, const Linear *linear);
void cuda_gemm_add_rmsnorm(Device *device, Residual *residual, const Bf16 *in, const Linear *linear,
                           const RmsNorm *norm);
void cuda_gemm_normed(Device *device, Bf16 *out, const Residual *in, const Linear *linear);
void cuda_gemm_swiglu(Device *device, Bf16 *out, const Residual *in, const Linear *linear);
void cuda_gemm_logits(Device *device, float *out, const Residual *in, const Linear *linear);

// swiglu_hopper.cu. False where it would not pay.
bool swiglu_on_hopper(CudaDevice *device, Bf16 *out, const Bf16 *in, int rows, const Linear *linear);

// attention.cu
void cuda_attend(Device *device, Bf16 *out, Bf16 *qkv, const Attention *attention, const Batch *batch);
// attention_decode.cu serves the batch's first decode_count spans, and attention_prefill.cu the rest.
void empty_mail(CudaDevice *device);
void attend_decode(CudaDevice *device, Bf16 *out, const Bf16 *qkv, const Attention *attention,
                   const Batch *batch);
void attend_prefill(CudaDevice *device, Bf16 *out, Bf16 *qkv, const Attention *attention, const Batch *batch);

// latent.cu
void cuda_mla(Device *device, Bf16 *out, Bf16 *queries, Bf16 *in, const Attention *attention, const Mla *mla,
              const Batch *batch);

// delta_net.cu
void cuda_delta_net(Device *device, Bf16 *out, const Bf16 *qkvz, const Bf16 *ba, void *states,
                    const DeltaNet *net, const Batch *batch);

// experts.cu
void cuda_moe(Device *device, Bf16 *out, Bf16 *gated, Residual *in, const Experts *experts,
              const Batch *batch, const RmsNorm *norm);

// sample.cu, score.cu
void cuda_sample(Device *device, int32_t *tokens, const float *logits, int rows, int vocabulary,
                 const Draw *draws, const Batch *batch);
void cuda_score(Device *device, Score *scores, const float *logits, int rows, int vocabulary,
                const int32_t *targets, const int32_t *top_counts);
