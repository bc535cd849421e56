// Stands in for the files of kernels/cuda that are not emulated: cuBLASLt's, and Hopper's.
#include "kernels/cuda/attention/prefill.cuh"
#include "kernels/cuda/gemm/tile_tasks.cuh"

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
    INVARIANT(((uintptr_t)out | (uintptr_t)in | (uintptr_t)linear->weight) % sizeof(uint4) == 0);
    emulator::enqueue([=, linear = *linear] {
        const size_t inputs = linear.inputs, outputs = linear.outputs;
        for (size_t i = 0; i < rows * outputs; i++) {
            const size_t row = i % rows, output = i / rows, at = row * outputs + output;
            const float sum = dot(in + row * inputs, linear.weight + output * inputs, inputs) +
                              (linear.bias ? to_float(linear.bias[output]) : 0);
            out_is_fp32 ? ((float *)out)[at] = sum : ((Bf16 *)out)[at] = to_bf16(sum);
        }
    });
}

[[noreturn]] static void refuse() {
    die("emulator: Hopper's kernels are not emulated");
}

int multiply_on_hopper(CudaDevice *, const FewRows &) {
    refuse();
}

void multiply_on_hopper(CudaDevice *, const DenseTasks &) {
    refuse();
}

void multiply_on_hopper(CudaDevice *, const ListTasks &) {
    refuse();
}

void round_inputs(CudaDevice *, const Rounding &) {
    refuse();
}

bool swiglu_on_hopper(CudaDevice *, Bf16 *, const Bf16 *, int, const Linear *) {
    return false;
}

void attend_on_hopper(CudaDevice *, const PrefillJob &) {
    refuse();
}
