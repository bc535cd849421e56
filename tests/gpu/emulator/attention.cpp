// Stands in for attention_prefill_hopper.cu.
#include "kernels/cuda/attention_piece.cuh"

void attend_on_hopper(CudaDevice *, const Prefill &) {
    die("emulator: Hopper's kernels are not emulated");
}
