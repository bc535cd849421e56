// A delta net's step for spans of one token. Bound by reading and writing the memories.
//
// A block takes one value head of one span. A warp holds some rows of its memory in registers, and a lane
// four columns of them. They are on their way before the kernel waits for its inputs.
#include "kernels/cuda/delta_net/delta_net.cuh"

constexpr int WARP_ROWS = 16, WARPS = DELTA_SIZE / WARP_ROWS;
// The first warps convolve a part each.
constexpr int RATING_WARP = PARTS, READING_WARP = PARTS + 1;

struct MemoryRows {
    Four rows[WARP_ROWS] = {};

    // Calls visit(row, its place in the memory) for those that exist.
    template <typename Visit>
    __device__ void for_each(const DeltaJob &job, float *memory, Visit visit) {
        const int first = WARP_ROWS * warp_id();
        if (!memory || !job.has_values()) return;
        memory += first * job.net.value_size + 4 * lane_id();
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) {
            if (first + i / CHUNK * CHUNK < job.net.key_size)
                visit(rows[i], *(Four *)(memory + i * job.net.value_size));
        }
    }

    // This warp's share of vector . memory.
    __device__ Four weighed_by(const float *vector) const {
        Four sum = {};
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) sum.add(rows[i], vector[WARP_ROWS * warp_id() + i]);
        return sum;
    }
};

struct TokenBlock {
    Four parts[PARTS][WARP];
    float decay, beta;
    Four shares[2][WARPS][WARP]; // of query . memory and key . memory

    __device__ const float *vector(int part) const {
        return (const float *)parts[part];
    }

    __device__ Four sum_of_shares(int part) const {
        Four sum = {};
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) sum.add(shares[part][warp][lane_id()]);
        return sum;
    }
};

// Each warp prepares its part of the token, if any, and waits for the kernel's inputs.
static __device__ void prepare_token(TokenBlock &block, const DeltaJob &job, int token, Head head,
                                     StateSlots slots) {
    if (warp_id() < PARTS) {
        Convolution convolution(job, head, warp_id(), slots.from);
        pdl_wait();
        const Four x = convolution.take(convolution.input(token));
        block.parts[warp_id()][lane_id()] = warp_id() == VALUE ? x : convolution.at_its_length(x);
        convolution.save(slots.to);
        convolution.save(slots.snapshot);
    } else if (warp_id() == RATING_WARP) {
        const Rates rates(job, token, head);
        pdl_wait();
        const float2 found = rates.read();
        if (lane_id() == 0) block.decay = __expf(found.x), block.beta = found.y;
    } else {
        pdl_wait();
    }
}

// The query reads the old memory beside the key, and what the change adds is worked out apart.
static __global__ __launch_bounds__(WARPS *WARP, 2) void step_memories(const __grid_constant__ DeltaJob job) {
    __shared__ TokenBlock block;
    const int token = blockIdx.x / job.heads(), lane = lane_id();
    const Head head = job.head(blockIdx.x % job.heads());
    const bool reads = warp_id() == READING_WARP;
    pdl_launch_dependents();
    if (token >= job.batch.decode_count) return pdl_wait();
    const StateSlots slots = job.batch.states[token];
    if (!slots.to) {
        pdl_wait();
        if (reads && job.has_values()) job.result(token, head) = {};
        return;
    }
    MemoryRows memory;
    memory.for_each(job, job.memory(slots.from, head), [](Four &row, Four &stored) { row = stored; });
    const Four gain = job.gain();
    prepare_token(block, job, token, head, slots);
    const uint2 z = reads ? job.z(token, head) : uint2{};
    __syncthreads();
    block.shares[QUERY][warp_id()][lane] = memory.weighed_by(block.vector(QUERY));
    block.shares[KEY][warp_id()][lane] = memory.weighed_by(block.vector(KEY));
    __syncthreads();

    Four change = block.parts[VALUE][lane];
    change.add(block.sum_of_shares(KEY), -block.decay);
    change = change.times(block.beta);
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i++) {
        memory.rows[i] = memory.rows[i].times(block.decay);
        memory.rows[i].add(change, block.vector(KEY)[WARP_ROWS * warp_id() + i]);
    }
    auto store = [](Four &row, Four &stored) { stored = row; };
    memory.for_each(job, job.memory(slots.to, head), store);
    memory.for_each(job, job.memory(slots.snapshot, head), store);
    if (!reads) return;
    Four read = block.sum_of_shares(QUERY).times(block.decay);
    read.add(change, block.parts[QUERY][lane].dot(block.parts[KEY][lane]));
    const uint2 result = job.gated_norm(read, gain, z);
    if (job.has_values()) job.result(token, head) = result;
}

// Hopper's products each take one of two places on every multiprocessor. If this kernel took places on only
// some, the blocks of the next ones would pair up on the others. So its spare blocks hold those.
static Grid grid_for(const CudaDevice *device, int blocks) {
    if (!device->is_hopper || device->shared_percent != ALL_SHARED || blocks > device->multiprocessors)
        return {blocks, WARPS * WARP};
    return {device->multiprocessors, WARPS * WARP, PLACE_BYTES - sizeof(TokenBlock)};
}

void cuda_delta_net(Device *base, Bf16 *out, const Bf16 *qkvz, const Bf16 *ba, void *states,
                    const DeltaNet *net, const Batch *batch) {
    CudaDevice *device = cuda_of(base);
    INVARIANT(gpu_takes_delta_net(net));
    const DeltaJob job = {
        out, qkvz, ba, (char *)states, *net, *batch, delta_widths(net), delta_head_bytes(net)};
    if (batch->decode_count > FEW_ROWS) device->shared_percent = SOME_L1; // its loads wait there
    if (batch->decode_count > 0)
        launch<step_memories>(device, grid_for(device, batch->decode_count * job.heads()), job);
    if (batch->span_count > batch->decode_count) delta_net_prefill(device, job);
}
