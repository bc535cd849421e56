// Multi-head latent attention with absorbed weights. These kernels store each token's latent, and carry its
// queries into the latent space. With few tokens they are bound by latency, so each does what it can before
// it waits for its inputs. Long spans go on in latent_expanded.cu.
#include "kernels/cuda/latent.cuh"

// RoPE over a chunk's four pairs of neighbours.
struct ChunkTurn {
    float2 turns[4];

    __device__ void prepare(const Attention &attention, int position, int chunk) {
#pragma unroll
        for (int i = 0; i < 4; i++) turns[i] = turn_of(attention, position, 4 * chunk + i);
    }

    __device__ uint4 apply(uint4 chunk) const {
        auto turned = [](uint32_t pair, float2 turn) {
            const float2 x = unpack(pair);
            return pack(x.x * turn.x - x.y * turn.y, x.y * turn.x + x.x * turn.y);
        };
        return {turned(chunk.x, turns[0]), turned(chunk.y, turns[1]), turned(chunk.z, turns[2]),
                turned(chunk.w, turns[3])};
    }
};

constexpr int ROW_WARPS = CEIL_DIV(LATENT_ROW / CHUNK, WARP), ROW_THREADS = ROW_WARPS * WARP;
constexpr int MOST_STORING_WARPS = ROW_WARPS + MAX_LATENT_RANK / CHUNK / WARP;

// A block a token, a thread a chunk: first those of its row of the cache, then those of its compressed
// queries.
static __global__ __launch_bounds__(MOST_STORING_WARPS *WARP) void store_latents(
    const __grid_constant__ LatentJob job, const Latent latent, const Bf16 *in, size_t width) {
    __shared__ float squares[MOST_STORING_WARPS];
    __shared__ uint32_t peaks[ROW_WARPS];
    const Attention &attention = job.attention;
    const bool is_query = threadIdx.x >= ROW_THREADS;
    const int token = blockIdx.x, chunk = threadIdx.x - is_query * ROW_THREADS, lane = lane_id(),
              size = is_query ? latent.query_up.inputs : job.rank;
    const bool is_normed = chunk * CHUNK < size, is_cached = !is_query && chunk * CHUNK < attention.head_size;
    const Norm norm = is_query ? latent.query_norm : latent.norm;
    let_next_kernel_start();
    const int slot = job.batch.slots[token];
    Eight gain = Eight::all(norm.zero_centred);
    ChunkTurn turn = {};
    if (is_normed) gain.add(((const uint4 *)norm.gain)[chunk]);
    if (is_cached && !is_normed) turn.prepare(attention, job.batch.positions[token], chunk - size / CHUNK);
    in += token * width + (is_query ? 0 : width - attention.head_size);
    wait_for_inputs();

    uint4 own = is_normed || is_cached ? ((const uint4 *)in)[chunk] : uint4{};
    Eight x = Eight::of(own);
    const float of_warp = reduce_lanes(is_normed ? x.squares() : 0, Sum());
    if (lane == 0) squares[warp_id()] = of_warp;
    __syncthreads();
    const bool shares_norm = lane < blockDim.x / WARP && (lane >= ROW_WARPS) == is_query;
    x.scale(gain, rsqrtf(reduce_lanes(shares_norm ? squares[lane] : 0, Sum()) / size + norm.epsilon));
    own = is_normed ? x.packed() : turn.apply(own);
    if (is_query && is_normed) ((uint4 *)(job.work.compressed + (size_t)token * size))[chunk] = own;
    if (slot < 0) return;
    if (!attention.fp8_cache) {
        if (is_cached) ((uint4 *)cache_row(attention, slot))[chunk] = own;
        return;
    }
    const uint32_t peak = __reduce_max_sync(ALL_LANES, Fp8Eight::peak_of(own));
    if (lane == 0 && !is_query) peaks[warp_id()] = peak;
    __syncthreads();
    const Fp8Eight eight = Fp8Eight::of(own, __reduce_max_sync(ALL_LANES, peaks[lane % ROW_WARPS]));
    if (is_cached) fp8_cache_of(attention, job.batch).store(slot, chunk, eight);
}

constexpr int ABSORBING_WARPS = 4, ABSORBING_THREADS = ABSORBING_WARPS * WARP, SLAB = 64;
using Slab = SharedRows<SLAB, MAX_HEAD_SIZE>; // some columns of a head's weights for its plain keys

// The block turns one token's queries. Expanded spans read them in place, and absorbed ones in work.heads.
static __device__ void turn_queries(const LatentJob &job, HeadArray queries, int plain_size, int token) {
    const int chunks = (job.attention.head_size - job.rank) / CHUNK, chunk = threadIdx.x % chunks,
              step = ABSORBING_THREADS / chunks;
    ChunkTurn turn;
    turn.prepare(job.attention, job.batch.positions[token], chunk);
    wait_for_inputs();
    if (threadIdx.x >= step * chunks) return;
    for (int head = threadIdx.x / chunks; head < job.attention.heads; head += step) {
        uint4 &own = ((uint4 *)(queries.at(token, head) + plain_size))[chunk];
        ((uint4 *)(job.heads().at(token, head) + job.rank))[chunk] = own = turn.apply(own);
    }
}

// One warp takes up to 16 tokens, whose queries go straight to registers.
static __device__ void absorb_tokens(const LatentJob &job, Slab &slab, HeadArray queries, int plain_size,
                                     int head, TokenRun run, int first_column) {
    const int upper = lane_id() / 4, offset = lane_id() % 4 * 2;
    auto pair = [&](int row, int i) {
        const Bf16 *query = queries.at(run.first + row, head);
        return row < run.count && i < plain_size ? *(const uint32_t *)(query + i + offset) : 0;
    };
    float sums[SLAB / 8][4] = {};
#pragma unroll 1
    for (int first = 0; first < plain_size; first += 128) {
        uint4 operands[8];
#pragma unroll
        for (int k = 0, i = first; k < 8; k++, i += 16)
            operands[k] = {pair(upper, i), pair(upper + 8, i), pair(upper, i + 8), pair(upper + 8, i + 8)};
#pragma unroll
        for (int k = 0, i = first; k < 8; k++, i += 16) add_weighted_rows(sums, operands[k], slab, i, 0);
    }
#pragma unroll
    for (int i = 0; i < SLAB / 4; i++) {
        const int row = upper + i % 2 * 8, column = first_column + i / 2 * 8 + offset;
        if (row < run.count && column < job.rank)
            *(uint32_t *)(job.heads().at(run.first + row, head) + column) =
                pack(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
    }
}

// Each of `teams` has a block for every slab of every head. After those comes a block for each token's RoPE.
static __global__
__launch_bounds__(ABSORBING_THREADS) void absorb_queries(const __grid_constant__ LatentJob job,
                                                         const Latent latent, HeadArray queries, int teams) {
    constexpr int AT_ONCE = 8, ROWS = ABSORBING_THREADS / Slab::CHUNKS;
    __shared__ Slab slab;
    const int slabs = CEIL_DIV(job.rank, SLAB), team_size = slabs * job.attention.heads,
              plain_size = latent.plain_size;
    let_next_kernel_start();
    if (blockIdx.x >= teams * team_size)
        return turn_queries(job, queries, plain_size, blockIdx.x - teams * team_size);
    const int first_column = blockIdx.x % slabs * SLAB, head = blockIdx.x % team_size / slabs,
              chunk = threadIdx.x % Slab::CHUNKS;
    const Linear keys = outputs_of(latent.expand, head * (plain_size + latent.value_size), plain_size);
    // What lies past the edges is a copy of them, and meets zeros or is not stored.
#pragma unroll 1
    for (int first = 0; first < plain_size; first += AT_ONCE * ROWS) {
        const int row = first + threadIdx.x / Slab::CHUNKS;
        uint4 chunks[AT_ONCE];
        load_weights<AT_ONCE>(keys, chunks, [&](int i) {
            return int2{min(row + i * ROWS, plain_size - 1),
                        min(first_column + chunk * CHUNK, job.rank - CHUNK)};
        });
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) *slab.at(row + i * ROWS, chunk) = chunks[i];
    }
    __syncthreads();
    const StagedSpans staged(job.staging, job.batch);
    for (int number = blockIdx.x / team_size * ABSORBING_WARPS + warp_id();;
         number += teams * ABSORBING_WARPS) {
        const TokenRun run = find_absorbed(job.batch, staged, number, 16);
        wait_for_inputs();
        if (run.count == 0) return;
        absorb_tokens(job, slab, queries, plain_size, head, run, first_column);
    }
}

void cuda_attend_latent(Device *base, Bf16 *out, Bf16 *queries, Bf16 *in, const Attention *attention,
                        const Latent *latent, const Batch *batch) {
    CudaDevice *device = cuda_of(base);
    const int tokens = batch->token_count, heads = attention->heads, rank = latent->expand.inputs,
              query_rank = latent->query_up.inputs, query_size = latent->plain_size + attention->head_size;
    INVARIANT(gpu_takes_latent(rank, attention->head_size) && !latent->expand.bias);
    const WorkLimits sizes = {.tokens = tokens,
                              .spans = batch->decode_count,
                              .heads = heads,
                              .head_size = attention->head_size,
                              .latent_rank = rank,
                              .query_rank = query_rank};
    LatentJob job = {*attention, *batch, rank, latent_work_lay_out(device->scratch.work, &sizes)};
    INVARIANT(job.work.bytes <= device->scratch.work_bytes);
    job.attention.head_size += rank;
    job.staging = expansion_for(device, job, latent);

    const size_t width = (query_rank ? query_rank : heads * query_size) + job.attention.head_size;
    launch<store_latents>(device, {tokens, ROW_THREADS + ROUND_UP(query_rank / CHUNK, WARP)}, job, *latent,
                          in, width);
    if (query_rank) cuda_matmul(device, queries, job.work.compressed, tokens, &latent->query_up);
    const HeadArray query_heads = {query_rank ? queries : in, query_rank ? heads * query_size : width,
                                   query_size},
                    out_heads = {out, (size_t)heads * latent->value_size, latent->value_size};
    const int team_size = heads * CEIL_DIV(rank, SLAB),
              teams = MIN(CEIL_DIV(tokens, 16 * ABSORBING_WARPS),
                          CEIL_DIV(4 * device->multiprocessors, team_size));
    launch<absorb_queries>(device, {teams * team_size + tokens, ABSORBING_THREADS}, job, *latent, query_heads,
                           teams);
    plan_splits(device, &job);
    attend_to_latents(device, job);
    expand_results(device, job, latent, out_heads);
    if (job.staging.room) attend_to_expanded(device, job, latent, query_heads, out_heads);
}
