// Experts for a few rows, which seldom share one: each row streams its own. Bound by reading the weights.
//
// One kernel does it all, with a team of blocks for each row. They share out the router's logits, then tiles
// of 16 outputs of gate and up, and then those of down. Each block routes the row for itself. Its tiles are
// cut into runs of inputs, and in each round every warp multiplies one. Logits and gated values reach the
// team as polled messages. Down takes the experts in the same order as gate and up, so it seldom waits for
// them.
#include "kernels/cuda/moe/runs.cuh"
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/polling.cuh"

constexpr int MOST_ROWS = 4;
constexpr int WARPS = 16, THREADS = WARPS * WARP;
constexpr int KEPT_RUNS = 352;  // whose sums a block has room for
constexpr int ROUTER_DEPTH = 4; // a lane's chunks in a run of the router
static_assert(OUTPUTS == 2 * CHUNK, "a tile of gate and up gives one message");

struct Cut {
    int tiles, runs; // of a row; of a tile
    int takers;      // among the team
    int routed;      // a routed expert's tiles of gate and up, or its runs in a tile of down
};

struct Plan {
    Cut up, down; // the whole team takes part in the first
    Linear router;
    int router_runs; // of a logit
    RmsNorm norm;    // with no gain, the sums go to `out`
    float *squares;
    // For each row: a count of the blocks that are done, a message for each logit, and the gated values.
    uint4 *mail;
    int mail_chunks;
};

struct Block {
    Landing landings[WARPS];
    union {
        struct {
            Router router;
            float bias[MAX_EXPERTS], router_sums[THREADS], scale;
        } routing;
        float4 sums[KEPT_RUNS][OUTPUTS / 4]; // a ring
    };
    Choice choices[MAX_CHOSEN_EXPERTS + 1];
    float scale; // that finishes the norm of the row's inputs
    uint2 gains[WARPS][OUTPUTS / 4];
    float squares[WARPS];
};
static_assert(sizeof(Block) <= 99 << 10, "the most that some GPUs give a block");

// How many of `count` things that are dealt out go to one of the takers.
static __host__ __device__ int dealt(int count, int taker, int takers) {
    return taker < takers ? (unsigned)(count - taker + takers - 1) / takers : 0;
}

// One block of a team. In the end a warp finishes each of its tiles of down, and a lane four outputs.
struct Member {
    const ExpertsJob &job;
    const Plan &plan;
    Block &block;
    const int team = plan.up.takers, row = blockIdx.x / team, rank = blockIdx.x % team,
              warp = uniform(warp_id());
    const int down_rank = team - 1 - rank; // from the other end, to even out what is left over
    const int up_tiles = dealt(plan.up.tiles, rank, team),
              down_tiles = dealt(plan.down.tiles, down_rank, plan.down.takers);
    const int up_rounds = CEIL_DIV(up_tiles * plan.up.runs, WARPS);

    // It waits for the kernel's inputs on the way.
    __device__ void post_logits() const {
        const int logits = dealt(job.logits_a_row, rank, team);
        fetch_constants();
#pragma unroll 1
        for (int i = warp; i < logits * plan.router_runs; i += WARPS) multiply_router_run(i);
        pdl_wait();
        if (warp == WARPS - 1 && logits) {
            const float scale = job.scale_of_row(row);
            if (lane_id() == 0) block.routing.scale = scale;
        }
        cp_async_wait<0>();
        __syncthreads();
        if (threadIdx.x >= logits) return;
        float logit = 0;
#pragma unroll 1
        for (int i = 0; i < plan.router_runs; i++)
            logit += block.routing.router_sums[threadIdx.x * plan.router_runs + i];
        // The scale goes along: a block without logits could find the squares replaced by one that is done.
        const float scale = block.routing.scale;
        post(logit_mail() + rank + threadIdx.x * team,
             sendable({__float_as_uint(logit * scale), __float_as_uint(scale), 0, 0}));
    }

    __device__ void route(bool is_padding) const {
        auto logit = [&](int i) {
            const uint4 message = await(logit_mail() + i);
            if (i == 0) block.scale = __uint_as_float(message.y);
            return __uint_as_float(message.x);
        };
        auto take = [&](int place, Choice choice) { block.choices[place] = choice; };
        block.routing.router.decide<WARPS>(job, is_padding, job.bias ? block.routing.bias : nullptr, logit,
                                           take);
        __syncthreads();
    }

    // This warp's run in that round. Gate and up go tile by tile, and down run by run through all its tiles.
    __device__ Run describe(int round) const {
        const bool is_down = round >= up_rounds;
        const unsigned i = (round - is_down * up_rounds) * WARPS + warp,
                       inner = is_down ? max(down_tiles, 1) : plan.up.runs;
        const int number = is_down ? i % inner : i / inner;
        if (number >= (is_down ? down_tiles : up_tiles)) return {};
        int tile = is_down ? down_rank + number * plan.down.takers : rank + number * team,
            run = is_down ? i / inner : i % inner;
        const int each = is_down ? plan.down.routed : plan.up.routed,
                  place = min((unsigned)(is_down ? run : tile) / each, job.routing.chosen);
        is_down ? run -= place *each : tile -= place * each;
        const Matrices &matrices = is_down ? job.down : job.gate_up;
        return Run::of(place < job.routing.chosen ? matrices.first : matrices.shared, tile, run, place,
                       is_down * place * job.down.first.inputs);
    }

    // Each lane has the run of one of the `coming` rounds.
    __device__ void residual(Run coming) const {
        const int rounds = up_rounds + max(CEIL_DIV(down_tiles * plan.down.runs, WARPS), 1), lane = lane_id();
        Landing &landing = block.landings[warp];
        int posted = 0;
#pragma unroll 1
        for (int round = 0; round < rounds; round++) {
            if (round && round % WARP == 0) coming = describe(round + lane);
            Run run = coming.of_lane(round % WARP);
            const bool is_down = round >= up_rounds;
            const uint4 *from = (is_down ? gated_mail() : normed()) + run.first_input + lane;
            const uint4 input = lane < run.input_count ? peek(from) : uint4{};
            const Choice choice = block.choices[run.place];
            if (choice.expert < 0) run.weights = nullptr;
            landing.start_copies(run, is_down ? job.down : job.gate_up, choice.expert);
            if (round <= up_rounds) post_gated(round, posted);
            // Even inputs that are not needed are awaited, so that none arrives after the mail is emptied.
            const float2 sums = landing.multiply(run, is_down ? await(from, input) : input);
            const float factor = !run.weights ? 0 : is_down ? choice.weight : block.scale;
            float *kept = (float *)block.sums[(unsigned)(round * WARPS + warp) % KEPT_RUNS];
            if (lane % 4 == 0) kept[lane / 4] = sums.x * factor, kept[lane / 4 + 8] = sums.y * factor;
        }
    }

    // As Epilogue::ADD_NORM does, if there is a norm. The last block to get here empties the team's mail.
    __device__ void finish() const {
        const int at = row * job.in.hidden_size + own_output();
        const bool adds = plan.norm.gain && has_output();
        float4 x = adds ? *(const float4 *)(job.in.values + at) : float4{};
        __syncthreads();
        const bool is_last = threadIdx.x == THREADS - 1 && atomicAdd(&mail()->x, 1) == EMPTY + team - 1;
        const float4 sum =
            add_runs(up_rounds * WARPS + warp, down_tiles, warp < down_tiles ? plan.down.runs : 0);
        const uint2 term = {pack(sum.x, sum.y), pack(sum.z, sum.w)};
        if (adds) {
            const uint2 gain = block.gains[warp][lane_id()];
            const float2 low = unpack(term.x), high = unpack(term.y);
            *(float4 *)(job.in.values + at) = x = {x.x + low.x, x.y + low.y, x.z + high.x, x.w + high.y};
            *(uint2 *)(job.in.normed + at) = {gained(x.x, x.y, gain.x), gained(x.z, x.w, gain.y)};
        } else if (has_output()) {
            *(uint2 *)(job.out + at) = term;
        }
        float squares = reduce_lanes<4>(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w, Sum());
        if (lane_id() == 0) block.squares[warp] = squares;
        __syncthreads();
        squares = reduce_lanes<WARPS>(block.squares[lane_id() % WARPS], Sum());
        if (threadIdx.x == 0 && plan.norm.gain) plan.squares[row * MAX_SQUARE_PARTS + rank] = squares;
        if (!__any_sync(ALL_LANES, is_last)) return;
#pragma unroll 4
        for (int i = lane_id(); i < plan.mail_chunks; i += WARP) empty(mail() + i);
    }

  private:
    __device__ const uint4 *normed() const {
        return (const uint4 *)(job.in.normed + row * job.in.hidden_size);
    }
    __device__ uint4 *mail() const {
        return plan.mail + row * plan.mail_chunks;
    }
    __device__ uint4 *logit_mail() const {
        return mail() + 1;
    }
    __device__ uint4 *gated_mail() const {
        return logit_mail() + job.logits_a_row;
    }
    __device__ int own_output() const {
        return (down_rank + warp * plan.down.takers) * OUTPUTS + 4 * lane_id();
    }
    __device__ bool has_output() const {
        return 4 * lane_id() < OUTPUTS && warp < down_tiles && own_output() < job.in.hidden_size;
    }

    __device__ uint32_t gained(float first, float second, uint32_t gains) const {
        return pack(first * (plan.norm.zero_centred + unpack(gains).x),
                    second * (plan.norm.zero_centred + unpack(gains).y));
    }

    __device__ void fetch_constants() const {
#pragma unroll 1
        for (int i = threadIdx.x; job.bias && i < job.routing.count; i += THREADS)
            cp_async_4(&block.routing.bias[i], job.bias + i, true);
        for (int i = 0; i < 4 && plan.norm.gain && has_output(); i += 2)
            cp_async_4((Bf16 *)&block.gains[warp][lane_id()] + i, plan.norm.gain + own_output() + i, true);
        cp_async_commit();
    }

    __device__ void multiply_router_run(unsigned number) const {
        const int logit = rank + number / plan.router_runs * team, chunks = job.in.hidden_size / CHUNK,
                  first = number % plan.router_runs * ROUTER_DEPTH * WARP + lane_id();
        const uint4 *own = (const uint4 *)plan.router.weight + (size_t)logit * chunks;
        uint4 weights[ROUTER_DEPTH], inputs[ROUTER_DEPTH];
#pragma unroll
        for (int i = 0, chunk = first; i < ROUTER_DEPTH; i++, chunk += WARP)
            weights[i] = chunk < chunks ? load_streaming(own + chunk) : uint4{};
        pdl_wait();
#pragma unroll
        for (int i = 0, chunk = first; i < ROUTER_DEPTH; i++, chunk += WARP)
            inputs[i] = chunk < chunks ? normed()[chunk] : uint4{};
        float sum = 0;
#pragma unroll
        for (int i = 0; i < ROUTER_DEPTH * CHUNK; i++)
            sum += Eight::of(weights[i / CHUNK]).values[i % CHUNK] *
                   Eight::of(inputs[i / CHUNK]).values[i % CHUNK];
        sum = reduce_lanes(sum, Sum());
        if (lane_id() == 0) block.routing.router_sums[number] = sum;
    }

    // The whole warp calls it, and each lane gets the four outputs from 4 * (lane % 4).
    __device__ float4 add_runs(int first, int stride, int count) const {
        float4 sum = {};
#pragma unroll 1
        for (int i = lane_id() / 4; i < count; i += WARP / 4) {
            const float4 four = block.sums[(unsigned)(first + i * stride) % KEPT_RUNS][lane_id() % 4];
            sum = {sum.x + four.x, sum.y + four.y, sum.z + four.z, sum.w + four.w};
        }
#pragma unroll
        for (int step = 4; step < WARP; step *= 2) {
            auto add = [&](float x) { return x + __shfl_xor_sync(ALL_LANES, x, step); };
            sum = {add(sum.x), add(sum.y), add(sum.z), add(sum.w)};
        }
        return sum;
    }

    // A warp takes each tile that the latest of so many rounds has completed.
    __device__ void post_gated(unsigned rounds, int &posted) const {
        const int number = posted + warp;
        posted = min(rounds * WARPS / plan.up.runs, up_tiles);
        __syncthreads();
        if (number >= posted) return;
        const float4 sum = add_runs(number * plan.up.runs, 1, plan.up.runs);
        const uint32_t pair = sendable(pack(swiglu(sum.x, sum.y), swiglu(sum.z, sum.w)));
        auto of = [&](int lane) { return __shfl_sync(ALL_LANES, pair, lane); };
        const uint4 chunk = {of(0), of(1), of(2), of(3)};
        if (lane_id() == 0) post(gated_mail() + rank + number * team, chunk);
    }
};

// The bound sets the registers. With half of a multiprocessor's, it leaves room for a portable product.
// Beside Hopper's products it takes a few more, since only that keeps two of its blocks from sharing a
// multiprocessor.
constexpr int HALF_OF_THE_REGISTERS = 1024, OVER_HALF = 896;

template <int BOUND>
static __global__ __launch_bounds__(BOUND, 1) void stream_rows(const __grid_constant__ ExpertsJob job,
                                                               const __grid_constant__ Plan plan) {
    const Member member = {job, plan, shared_as<Block>()};
    const bool is_padding = job.slots[member.row] < 0;
    member.post_logits();
    pdl_launch_dependents(); // only now, or the router's weights would queue behind its own
    const Run coming = member.describe(lane_id()); // while the logits travel
    member.route(is_padding);
    member.residual(coming);
    member.finish();
}

static Cut cut_gate_up(const ExpertsJob &job, int team) {
    const Matrices &matrices = job.gate_up;
    return {2 * job.gated_width / OUTPUTS, MAX(runs_of(matrices.first), runs_of(matrices.shared)), team,
            matrices.first.outputs / OUTPUTS};
}

// The blocks that have one more tile of gate and up are spared, if that costs the others no round.
static Cut cut_down(const ExpertsJob &job, const Cut &up) {
    const int tiles = CEIL_DIV(job.in.hidden_size, OUTPUTS), routed = runs_of(job.down.first),
              runs = job.routing.chosen * routed + runs_of(job.down.shared);
    auto rounds = [&](int takers) { return CEIL_DIV(dealt(tiles, 0, takers) * runs, WARPS); };
    const int others = up.takers - up.tiles % up.takers;
    const bool spares = rounds(others) == rounds(up.takers) && dealt(tiles, 0, others) <= WARPS;
    return {tiles, runs, spares ? others : up.takers, routed};
}

static bool fits(const ExpertsJob &job, const Plan &plan) {
    for (const Linear &linear : {job.gate_up.first, job.gate_up.shared, job.down.first, job.down.shared}) {
        if (linear.outputs && format_of(linear) == Format::RAGGED_FP8) return false;
    }
    const int team = plan.up.takers, down_tiles = dealt(plan.down.tiles, 0, plan.down.takers);
    return plan.router.weight && dealt(job.logits_a_row, 0, team) * plan.router_runs <= THREADS &&
           down_tiles <= WARPS && down_tiles * plan.down.runs + plan.up.runs + 2 * WARPS <= KEPT_RUNS &&
           plan.mail_chunks * sizeof(uint4) <= (size_t)team * MAIL_BYTES;
}

bool stream_experts(CudaDevice *device, const ExpertsJob &job, const Linear &router, Residual *residual,
                    const RmsNorm *norm) {
    const int rows = job.in.rows, team = device->multiprocessors / rows; // all must run at once
    if (rows > MOST_ROWS || team == 0) return false;
    const Cut up = cut_gate_up(job, team);
    const Plan plan = {.up = up,
                       .down = cut_down(job, up),
                       .router = router,
                       .router_runs = CEIL_DIV(job.in.hidden_size, ROUTER_DEPTH * WARP * CHUNK),
                       .norm = norm ? *norm : RmsNorm{},
                       .squares = device->scratch.squares,
                       .mail = (uint4 *)device->scratch.mail,
                       .mail_chunks = 1 + job.logits_a_row + up.tiles};
    if (!fits(job, plan)) return false;
    const Grid grid = {rows * team, THREADS, sizeof(Block)};
    device->shared_percent == ALL_SHARED
        ? launch<stream_rows<OVER_HALF>>(device, grid, job, plan)
        : launch<stream_rows<HALF_OF_THE_REGISTERS>>(device, grid, job, plan);
    if (norm) residual->deferred = {team, norm->epsilon};
    return true;
}
