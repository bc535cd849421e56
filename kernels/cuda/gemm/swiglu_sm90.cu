// The sm_90a form of gemm_swiglu for many rows. Bound by the tensor cores. cuBLASLt would write gate and
// up to memory, for another kernel to read.
//
// A pair of blocks takes a square of tokens and weight rows. Each block has half of the tokens, and copies
// half of the weights to both. One warp feeds a block, and two warpgroups take 64 tokens each.
#include "kernels/cuda/sm90.cuh"

constexpr int PAIR = 2, GROUPS = 2, SIDE = 256, BLOCK_TOKENS = SIDE / PAIR;
constexpr int STAGES = 4, BAND_BYTES = 16 << 20;

struct SwigluBlock {
    struct Stage {
        Box<BLOCK_TOKENS> tokens;
        Box<SIDE> weights;
    } stages[STAGES];
    Mbarrier filled[STAGES], emptied[STAGES];
};

struct Swiglu {
    CUtensorMap in, weights;
    Bf16 *out;
    int tokens, outputs, inputs;
    int band; // how many squares of tokens share each read of the weights, and stay in L2 meanwhile

    __host__ __device__ int squares() const {
        return CEIL_DIV(tokens, SIDE) * CEIL_DIV(outputs, SIDE);
    }

    // This block's first token, and the first weight row.
    __device__ int2 corner(int square) const {
        const int2 place = tile_in_bands(square, CEIL_DIV(tokens, SIDE), CEIL_DIV(outputs, SIDE), band);
        return {place.x * SIDE + (int)blockIdx.x % PAIR * BLOCK_TOKENS, place.y * SIDE};
    }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

static __device__ void feed(SwigluBlock &block, const Swiglu &job) {
    const int own_row = blockIdx.x % PAIR * SIDE / PAIR;
    unsigned turn = 0;
    for (int square = blockIdx.x / PAIR; square < job.squares(); square += gridDim.x / PAIR) {
        const int2 corner = job.corner(square);
#pragma unroll 1
        for (int input = 0; input < job.inputs; input += BOX_WIDTH, turn++) {
            auto &stage = block.stages[turn % STAGES];
            Mbarrier &filled = block.filled[turn % STAGES];
            block.emptied[turn % STAGES].wait(turn / STAGES - 1);
            filled.arrive_expecting(sizeof stage);
            tma_load(&stage.tokens, job.in, input, corner.x, filled);
            tma_load_multicast(stage.weights.values[own_row], job.weights, input, corner.y + own_row, filled);
        }
    }
}

// Afterwards lane q of each four has what each of them had at index q.
static __device__ void transpose_in_fours(uint32_t (&values)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int bit = 1 << i / 2, low = i % 2 * (3 - bit), high = low + bit;
        const bool is_high = lane_id() & bit;
        const uint32_t other = __shfl_xor_sync(ALL_LANES, is_high ? values[low] : values[high], bit);
        values[low] = is_high ? other : values[low];
        values[high] = is_high ? values[high] : other;
    }
}

// A lane has every fourth result of two tokens, and trades them for whole chunks.
static __device__ void store(const Swiglu &job, int2 corner, const float (&sums)[SIDE / 8][4]) {
#pragma unroll
    for (int i = 0; i < SIDE / 32; i++) {
        const int half = i % 2, first = i / 2 * 8;
        auto joined = [&](int n) { return swiglu(sums[n][2 * half], sums[n][2 * half + 1]); };
        uint32_t v[4];
#pragma unroll
        for (int q = 0; q < 4; q++) v[q] = pack(joined(first + 2 * q), joined(first + 2 * q + 1));
        transpose_in_fours(v);
        const int token = corner.x + 16 * warp_id() + 8 * half + lane_id() / 4;
        const int column = corner.y / 2 + 4 * first + lane_id() % 4 * CHUNK;
        if (token >= job.tokens || column >= job.outputs / 2) continue;
        constexpr int LOWS = 0x5410, HIGHS = 0x7632;
        *(uint4 *)(job.out + (size_t)token * (job.outputs / 2) +
                   column) = {__byte_perm(v[0], v[1], LOWS), __byte_perm(v[2], v[3], LOWS),
                              __byte_perm(v[0], v[1], HIGHS), __byte_perm(v[2], v[3], HIGHS)};
    }
}

static __device__ void multiply(SwigluBlock &block, const Swiglu &job, int group) {
    const MatrixDescriptor tokens(block.stages[0].tokens.values[64 * group]),
        weights(&block.stages[0].weights);
    auto release = [&](unsigned turn) {
        if (lane_id() < PAIR) arrive_at_peer(block.emptied[turn % STAGES], lane_id());
    };
    unsigned turn = 0;
    for (int square = blockIdx.x / PAIR; square < job.squares(); square += gridDim.x / PAIR) {
        float sums[SIDE / 8][4] = {};
        fence_accumulators(sums);
#pragma unroll 1
        for (int input = 0; input < job.inputs; input += BOX_WIDTH, turn++) {
            const int offset = turn % STAGES * (sizeof block.stages[0] / sizeof(Bf16));
            block.filled[turn % STAGES].wait(turn / STAGES);
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < BOX_WIDTH; k += 16)
                wgmma<SIDE>(sums, tokens.after(offset + k), weights.after(offset + k));
            wgmma_commit();
            wgmma_wait<1>();
            if (input > 0) release(turn - 1);
        }
        wgmma_wait<0>();
        fence_accumulators(sums);
        release(turn - 1);
        store(job, job.corner(square), sums);
    }
}

#endif

static __global__ __launch_bounds__(GROUPS *WARPGROUP + WARP,
                                    1) void project_and_join(const __grid_constant__ Swiglu job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    auto &block = shared_as<SwigluBlock>();
    pdl_launch_dependents();
    if (threadIdx.x < STAGES) {
        block.filled[threadIdx.x].set_up(1);
        block.emptied[threadIdx.x].set_up(PAIR * GROUPS * WARPGROUP / WARP);
    }
    cluster_sync();
    pdl_wait();
    const int group = uniform(threadIdx.x / WARPGROUP);
    if (group < GROUPS) {
        multiply(block, job, group);
    } else if (elect_one()) {
        feed(block, job);
    }
    __syncwarp();
    cluster_sync(); // the peer may still release a stage here
#endif
}

bool swiglu_on_hopper(CudaDevice *device, Bf16 *out, const Bf16 *in, int rows, const Linear *linear) {
    const size_t inputs = linear->inputs;
    Swiglu job = {.out = out,
                  .tokens = rows,
                  .outputs = linear->outputs,
                  .inputs = linear->inputs,
                  .band = (int)CEIL_DIV(BAND_BYTES, SIDE * inputs * sizeof(Bf16))};
    // With so large a square, the edges and the last round can cost more than the fusion saves.
    const int pairs = device->multiprocessors / PAIR;
    const double use = (double)rows * linear->outputs / (SIDE * SIDE) / ROUND_UP(job.squares(), pairs);
    if (!device->is_hopper || linear->bias || use < 0.92) return false;
    job.in = tensor_map(device, in, inputs, {(size_t)rows, inputs, BLOCK_TOKENS});
    job.weights = tensor_map(device, linear->weight, inputs, {(size_t)linear->outputs, inputs, SIDE / PAIR});
    launch<project_and_join>(device, {PAIR * pairs, GROUPS * WARPGROUP + WARP, sizeof(SwigluBlock), PAIR},
                             job);
    return true;
}
