// The grouped instances of the tiled GEMM for sm_90a.
#include "kernels/cuda/gemm/tiled_sm90.cuh"
#include "kernels/cuda/moe/grouped_tasks.cuh"

void launch_grouped_sm90(CudaDevice *device, const GemmPlan &plan, const GroupedTasks &tasks) {
    launch_tiled_sm90(device, plan, tasks, tasks.matrices);
}
