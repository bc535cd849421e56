// Stands in for the files of kernels/cuda that are not emulated: cuBLASLt's, and Hopper's.
#include "kernels/cuda/attention/prefill.cuh"
#include "kernels/cuda/moe/grouped_tasks.cuh"

bool cublas_open(CudaDevice *, Error *) {
    return true;
}

void cublas_close(CudaDevice *) {}

static float dot(const Bf16 *a, const Bf16 *b, size_t count) {
    float sums[CHUNK] = {}, sum = 0;
    for (size_t i = 0; i < count; i += CHUNK) {
        for (int j = 0; j < CHUNK; j++) sums[j] += to_float(a[i + j]) * to_float(b[i + j]);
    }
    for (float part : sums) sum += part;
    return sum;
}

void cublas_gemm(CudaDevice *, void *out, bool out_is_fp32, const Bf16 *in, int rows, const Linear *linear) {
    INVARIANT(((uintptr_t)out | (uintptr_t)in | (uintptr_t)linear->values) % sizeof(uint4) == 0);
    emulator::enqueue([=, linear = *linear] {
        const size_t inputs = linear.inputs, outputs = linear.outputs;
        for (size_t i = 0; i < rows * outputs; i++) {
            const size_t row = i % rows, output = i / rows, at = row * outputs + output;
            const float sum = dot(in + row * inputs, (const Bf16 *)linear.values + output * inputs, inputs) +
                              (linear.bias ? to_float(linear.bias[output]) : 0);
            out_is_fp32 ? ((float *)out)[at] = sum : ((Bf16 *)out)[at] = to_bf16(sum);
        }
    });
}

[[noreturn]] static void refuse() {
    die("emulator: Hopper's kernels are not emulated");
}

void launch_skinny_sm90(CudaDevice *, const SkinnyJob &) {
    refuse();
}

void launch_dense_sm90(CudaDevice *, const DenseTasks &) {
    refuse();
}

void launch_grouped_sm90(CudaDevice *, const GemmPlan &, const GroupedTasks &) {
    refuse();
}

void quantize_inputs(CudaDevice *, const Quantization &) {
    refuse();
}

void attend_on_hopper(CudaDevice *, const PrefillJob &) {
    refuse();
}
