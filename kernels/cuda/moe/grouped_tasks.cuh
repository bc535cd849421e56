// The tasks of a grouped GEMM, for the tiled kernels: each has one group of an expert's tokens, and some of
// that expert's outputs.
#pragma once

#include "kernels/cuda/moe/moe.cuh"

// One of the experts' two GEMMs. Quantised inputs start where they would in bf16.
struct GroupedTasks {
    static constexpr bool ARE_DENSE = false;
    MoeJob job;
    bool is_down;
    Matrices matrices; // the routed experts' or the shared one's may be left out, and their groups with them
    const void *in;
    const float *input_scales; // for W8A8: one for each row, or for each choice if it is down
    int count;
    int tasks_a_group, task_outputs;

    __device__ TileTask task(int number) const {
        const TokenGroup group = group_of(number);
        const Linear linear = matrices.of(group.expert);
        const int first_output = number % tasks_a_group * task_outputs;
        return {is_down ? EPILOGUE_STORE : EPILOGUE_SWIGLU,
                is_down ? job.work.results : job.gated,
                is_down ? job.in.hidden_size * (uint32_t)sizeof(Bf16) : (uint32_t)sizeof(uint4),
                in,
                linear.outputs ? group.count : 0,
                linear,
                first_output,
                min(first_output + task_outputs, linear.outputs),
                0,
                linear_units(&linear),
                group.is_whole_list,
                group.expert};
    }

    __device__ TileRow row(int number, int token) const {
        const TokenGroup group = group_of(number);
        const int index = job.work.lists[(size_t)group.expert * job.in.rows + group.first + token],
                  row = index / job.choices_a_row();
        const size_t width = job.in.hidden_size, gated = job.gated_at(row, index % job.choices_a_row());
        const float scale = input_scales ? input_scales[is_down ? index : row] : 1;
        if (is_down) return {(uint32_t)index, scale, (uint32_t)(gated / CHUNK)};
        return {(uint32_t)(gated / CHUNK), scale * job.work.norm_scales[row],
                (uint32_t)(row * width / CHUNK)};
    }

  private:
    __device__ TokenGroup group_of(int number) const {
        return job.work
            .groups[number / tasks_a_group + (matrices.first.outputs ? 0 : *job.work.routed_groups)];
    }
};

// grouped_sm90.cu
void launch_grouped_sm90(CudaDevice *device, const GemmPlan &plan, const GroupedTasks &tasks);
