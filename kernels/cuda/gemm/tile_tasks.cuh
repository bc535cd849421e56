// The two ways of cutting a product into tiles' tasks: a dense matrix, and the experts' lists.
//
// Both have `count`, task(number) and row(number, token). A task without tokens is followed by no
// others, and one without outputs is skipped. With `input_scales`, the inputs have been rounded to FP8.
#pragma once

#include "kernels/cuda/gemm/moe.cuh"
#include "kernels/cuda/gemm/tiled_sm80.cuh"

constexpr int HOPPER_OUTPUTS = 256; // of a tile there

struct DenseTasks {
    static constexpr bool ARE_COMPUTED = false; // by an earlier kernel
    FewRows job;
    int count;
    int tile_tokens, tile_outputs;
    int parts, part_inputs; // where tiles are too few to fill the GPU, the inputs are cut too
    float *sums;            // [parts, tokens, outputs], if there are several
    const float *input_scales;

    __device__ TileTask task(int number) const {
        const int part = number % parts, first_output = corner(number).y;
        TileTask task = {job.epilogue,
                         job.out,
                         job.in,
                         min(job.tokens - corner(number).x, tile_tokens),
                         job.linear,
                         first_output,
                         min(first_output + tile_outputs, job.linear.outputs),
                         part * part_inputs,
                         min((part + 1) * part_inputs, job.linear.inputs),
                         job.tokens <= tile_tokens};
        if (parts > 1) task.epilogue = Epilogue::STORE_FP32, task.out = sums;
        if (part > 0) task.linear.bias = nullptr;
        return task;
    }

    __device__ TileRow row(int number, int token) const {
        const size_t row = corner(number).x + token;
        return {(number % parts * job.tokens + row) * job.linear.outputs,
                (uint32_t)(row * job.linear.inputs / (input_scales ? FP8_CHUNK : CHUNK)),
                input_scales ? input_scales[row] : 1};
    }

  private:
    // The first token and output.
    __device__ int2 corner(int number) const {
        constexpr int BAND = 16;
        const int2 place = tile_in_bands(number / parts, CEIL_DIV(job.tokens, tile_tokens),
                                         CEIL_DIV(job.linear.outputs, tile_outputs), BAND);
        return {place.x * tile_tokens, place.y * tile_outputs};
    }
};

// One of the experts' two products. Rounded inputs start where they would in bf16.
struct ListTasks {
    static constexpr bool ARE_COMPUTED = true;
    ExpertsJob job;
    bool is_down;
    const Bf16 *in;
    const float *input_scales; // one for each row, or for each choice if it is down
    int count;
    int shares, share_outputs; // of a list's part

    __host__ __device__ const Matrices &matrices() const {
        return is_down ? job.down : job.gate_up;
    }

    __device__ TileTask task(int number) const {
        const ListPart part = job.work.parts[number / shares];
        const Linear linear = matrices().of(part.expert);
        const int first_output = number % shares * share_outputs;
        return {is_down ? Epilogue::STORE : Epilogue::SWIGLU,
                is_down ? job.work.results : job.gated,
                in,
                part.count,
                linear,
                first_output,
                min(first_output + share_outputs, linear.outputs),
                0,
                linear.inputs,
                part.is_whole,
                part.expert};
    }

    __device__ TileRow row(int number, int token) const {
        const ListPart part = job.work.parts[number / shares];
        const int index = job.work.lists[(size_t)part.expert * job.in.rows + part.first + token],
                  row = index / job.choices_a_row();
        const size_t width = job.in.hidden_size, gated = job.gated_at(row, index % job.choices_a_row());
        const float scale = input_scales ? input_scales[is_down ? index : row] : 1;
        if (is_down) return {index * width, (uint32_t)(gated / CHUNK), scale};
        return {2 * gated, (uint32_t)(row * width / CHUNK), scale * job.work.scales[row]};
    }
};

// The sm_80 form: a block a task.
template <int TOKENS, typename Tasks>
__global__ __launch_bounds__(TILE_THREADS, 2) void multiply_tasks(const __grid_constant__ Tasks tasks) {
    pdl_launch_dependents();
    if (Tasks::ARE_COMPUTED) pdl_wait();
    const TileTask task = tasks.task(blockIdx.x);
    if (task.tokens == 0 || task.first_output >= task.end_output) return;
    multiply_tiles<TOKENS>(task, [&](int token) { return tasks.row(blockIdx.x, token); });
}

// tiles_hopper.cu, which multiplies FP8 weights only with FP8 inputs.
inline bool hopper_takes_tiles(const CudaDevice *device, const Linear &linear) {
    return device->is_hopper && linear.outputs % 32 == 0 &&
           (linear.weight || (linear.fp8.rounds_inputs && format_of(linear) == Format::FP8));
}
void multiply_on_hopper(CudaDevice *device, const DenseTasks &tasks);
void multiply_on_hopper(CudaDevice *device, const ListTasks &tasks);

// Rows of `width` inputs. Each is cut into `runs`, all but the last `run` long, which get a scale each.
struct Rounding {
    void *out; // may be `in`
    float *scales;
    const Bf16 *in;
    int rows, width;
    bool is_packed; // or else each run starts where it would in bf16
    int runs = 1, run = 0;
};
void round_inputs(CudaDevice *device, const Rounding &rounding);
