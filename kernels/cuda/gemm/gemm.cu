// The matrix products: one fused kernel for few rows, and for many, cuBLASLt followed by a small kernel.
#include "kernels/cuda/gemm/tile_tasks.cuh"

// Beyond 16 rows, widening FP8 weights takes longer than reading them.
static bool are_few(const CudaDevice *device, int rows, const Linear &linear) {
    return rows <= (!linear.weight && hopper_takes_tiles(device, linear) ? 16 : device->fused_rows);
}

static int launch_few_rows(CudaDevice *device, FewRows job) {
    // The portable form hands over to the next kernel sooner, and Hopper's streams faster.
    const bool portable = !device->is_hopper || format_of(job.linear) == Format::RAGGED_FP8 ||
                          (device->widest <= SMALL_MODEL && job.tokens <= 8);
    device->shared_percent = portable ? SOME_L1 : ALL_SHARED; // its loads wait in L1
    job.squares = device->scratch.squares;
    return portable ? multiply_portably(device, job) : multiply_on_hopper(device, job);
}

static void multiply(CudaDevice *device, FewRows job) {
    if (job.square_parts || are_few(device, job.tokens, job.linear)) {
        launch_few_rows(device, job);
        return;
    }
    device->shared_percent = ALL_SHARED;
    if (!job.linear.weight) {
        if (multiply_fp8(device, job)) return;
        job.linear = widened(device, job.linear);
    }
    if (job.epilogue == Epilogue::SWIGLU) {
        if (swiglu_on_hopper(device, (Bf16 *)job.out, job.in, job.tokens, &job.linear)) return;
        Bf16 *product = (Bf16 *)device->scratch.work;
        cublas_gemm(device, product, false, job.in, job.tokens, &job.linear);
        cuda_swiglu(device, (Bf16 *)job.out, product, (size_t)job.tokens * job.linear.outputs / 2);
    } else {
        cublas_gemm(device, job.out, job.epilogue == Epilogue::STORE_FP32, job.in, job.tokens, &job.linear);
    }
}

static void gemm_normed(Device *device, Epilogue epilogue, void *out, const Residual *in,
                        const Linear *linear) {
    multiply(cuda_of(device), {.epilogue = epilogue,
                               .out = out,
                               .in = in->normed,
                               .tokens = in->rows,
                               .linear = *linear,
                               .square_parts = in->deferred.parts,
                               .epsilon = in->deferred.epsilon});
}

void cuda_gemm(Device *device, Bf16 *out, const Bf16 *in, int rows, const Linear *linear) {
    multiply(cuda_of(device), {Epilogue::STORE, out, in, rows, *linear});
}

void cuda_gemm_add_rmsnorm(Device *base, Residual *residual, const Bf16 *in, const Linear *linear,
                           const RmsNorm *norm) {
    CudaDevice *device = cuda_of(base);
    if (!are_few(device, residual->rows, *linear) ||
        CEIL_DIV(linear->outputs, SMALLEST_TILE) > MAX_SQUARE_PARTS) {
        Bf16 *product = (Bf16 *)device->scratch.work;
        cuda_gemm(device, product, in, residual->rows, linear);
        cuda_add_rmsnorm(device, residual, product, norm);
        return;
    }
    FewRows job = {.epilogue = Epilogue::ADD_NORM,
                   .out = residual->normed,
                   .in = in,
                   .tokens = residual->rows,
                   .linear = *linear,
                   .residual = residual->values,
                   .gain = norm->gain,
                   .zero_centred = norm->zero_centred};
    residual->deferred = {launch_few_rows(device, job), norm->epsilon};
}

void cuda_gemm_normed(Device *device, Bf16 *out, const Residual *in, const Linear *linear) {
    gemm_normed(device, Epilogue::STORE, out, in, linear);
}

void cuda_gemm_swiglu(Device *device, Bf16 *out, const Residual *in, const Linear *linear) {
    gemm_normed(device, Epilogue::SWIGLU, out, in, linear);
}

void cuda_gemm_logits(Device *device, float *out, const Residual *in, const Linear *linear) {
    gemm_normed(device, Epilogue::STORE_FP32, out, in, linear);
}
