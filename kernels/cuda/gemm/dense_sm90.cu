// The dense instances of the tiled GEMM for sm_90a.
#include "kernels/cuda/gemm/tiled_sm90.cuh"

void launch_dense_sm90(CudaDevice *device, const DenseTasks &tasks) {
    launch_tiled_sm90(device, tasks.plan, tasks, {tasks.gemm.linear, {}, 0, 1});
}
