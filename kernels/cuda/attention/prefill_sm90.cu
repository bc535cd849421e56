// The sm_90a form of prefill attention. Bound by the tensor cores.
//
// One block a multiprocessor takes pieces from a counter until none is left. Three warps feed it queries,
// keys and values through the tensor copy engine. The other warpgroups take 64 rows each. A warpgroup scores
// the next tile of keys while it adds the last one's values, and they take turns at the tensor cores, so
// that each softmax hides behind the others' products.
#include "kernels/cuda/attention/piece.cuh"
#include "kernels/cuda/sm90.cuh"

// Guards slots that a feeder fills and the warpgroups empty, in turn. Turns count from the kernel's start.
template <int STAGES>
struct RingBarriers {
    Mbarrier filled[STAGES], emptied[STAGES];

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __device__ void set_up(int reading_warps) {
        for (int i = 0; i < STAGES; i++) filled[i].set_up(1), emptied[i].set_up(reading_warps);
    }
    __device__ void wait_for_room(unsigned turn) {
        emptied[turn % STAGES].wait(turn / STAGES - 1);
    }
    // A feeder's whole warp calls it, then starts copies of that many bytes.
    __device__ Mbarrier &begin_filling(unsigned turn, unsigned bytes) {
        wait_for_room(turn);
        if (lane_id() == 0) filled[turn % STAGES].arrive_expecting(bytes);
        __syncwarp();
        return filled[turn % STAGES];
    }
    __device__ void wait(unsigned turn) {
        filled[turn % STAGES].wait(turn / STAGES);
    }
    __device__ void release(unsigned turn) {
        if (lane_id() == 0) emptied[turn % STAGES].arrive();
    }
#endif
};

// Tiles and stages are as much as registers and shared memory hold.
template <int D_, int KEY_SIZE_ = D_>
struct HopperPrefillBlock {
    static constexpr int D = D_, KEY_SIZE = KEY_SIZE_, KEYS = D <= 128 ? 128 : 80;
    // With the smallest heads, a softmax takes as long as the products of two other warpgroups.
    static constexpr int GROUPS = D == 64 ? 3 : 2, ROWS = GROUPS * 64, THREADS = (1 + GROUPS) * WARPGROUP;
    static constexpr int REGISTERS = GROUPS == 3 ? 160 : 224, FEEDER_REGISTERS = GROUPS == 3 ? 32 : 56;
    static_assert(ROWS >= HOPPER_ROWS, "callers see that a token's rows fit");
    static constexpr int STAGES = 2, QUERY_STAGES = KEY_SIZE <= 128 ? 2 : 1;
    Box<ROWS> queries[QUERY_STAGES][KEY_SIZE / BOX_WIDTH];
    Box<KEYS> keys[STAGES][KEY_SIZE / BOX_WIDTH], values[STAGES][D / BOX_WIDTH];
    Piece pieces[STAGES];
    RingBarriers<STAGES> piece_ring, key_ring, value_ring;
    RingBarriers<QUERY_STAGES> query_ring;
};

struct HopperPrefill : Prefill {
    CUtensorMap query_map, cache_map; // or that of the staging
    int piece_rows;                   // whole tokens
    int box_rows;
    unsigned *pieces_taken;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Tiles start at a multiple of the box. A padding span has one, in which nothing is seen.
static __device__ int first_key(const Piece &piece) {
    return piece.begin / 16 * 16;
}

template <typename Block>
static __device__ void feed_queries(Block &block, const HopperPrefill &job, const Pieces &pieces) {
    const int count = pieces.count();
    pdl_wait();
    for (unsigned turn = 0, number = blockIdx.x;; turn++) {
        const Piece piece = pieces.find(number);
        if (lane_id() == 0) block.pieces[turn % Block::STAGES] = piece;
        block.piece_ring.begin_filling(turn, 0);
        if (piece.rows == 0) return;
        Mbarrier &filled =
            block.query_ring.begin_filling(turn, job.piece_rows * Block::KEY_SIZE * sizeof(Bf16));
        if (lane_id() < Block::KEY_SIZE / BOX_WIDTH) {
            tma_load(&block.queries[turn % Block::QUERY_STAGES][lane_id()], job.query_map,
                     lane_id() * BOX_WIDTH, piece.kv_head * pieces.group,
                     piece.first_token + piece.first_row / pieces.group, filled);
        }
        // The next piece is taken only once there is room for it. There is one increment for each piece, so
        // the last one wraps back to zero.
        block.piece_ring.wait_for_room(turn + 1);
        if (lane_id() == 0) number = gridDim.x + atomicInc(job.pieces_taken, count - 1);
        number = uniform(number);
    }
}

// Keys or values. A lane copies one or two boxes of some positions.
template <typename Block>
static __device__ void feed_cache(Block &block, const HopperPrefill &job, bool values) {
    constexpr int KEYS = Block::KEYS, BOX_LANES = 2;
    const Batch &batch = job.batch;
    const int boxes = (values ? Block::D : Block::KEY_SIZE) / BOX_WIDTH,
              row = lane_id() / BOX_LANES * job.box_rows;
    auto &ring = values ? block.value_ring : block.key_ring;
    pdl_wait();
    for (unsigned turn = 0, tile = 0;; turn++) {
        block.piece_ring.wait(turn);
        const Piece piece = block.pieces[turn % Block::STAGES];
        __syncwarp();
        block.piece_ring.release(turn);
        if (piece.rows == 0) return;
        const int first_column =
            job.staging.room ? (2 * piece.kv_head + values) * job.attention.head_size : 0;
        for (int key = first_key(piece); key < max(piece.end, 1); key += KEYS, tile++) {
            int source = -KEYS; // outside the array, so zeros
            if (row < KEYS && key + row < piece.end) {
                source = job.staging.room
                             ? piece.first_block + key + row
                             : key_row(job.attention, batch, slot_of(batch, piece.first_block, key + row),
                                       piece.kv_head) +
                                   values * batch.block_size;
            }
            Mbarrier &filled = ring.begin_filling(tile, boxes * sizeof(Box<KEYS>));
            Box<KEYS> *to = values ? block.values[tile % Block::STAGES] : block.keys[tile % Block::STAGES];
            for (int box = lane_id() % BOX_LANES; box < boxes && row < KEYS; box += BOX_LANES) {
                const int column =
                    box < Block::D / BOX_WIDTH ? first_column + box * BOX_WIDTH : job.shared_column();
                tma_load(to[box].values[row], job.cache_map, column, source, filled);
            }
        }
    }
}

// One warpgroup's work.
template <typename Block>
struct Attender {
    static constexpr int D = Block::D, KEYS = Block::KEYS, STAGES = Block::STAGES;
    Block &block;
    const HopperPrefill &job;
    const Pieces &pieces;
    const int group;
    unsigned tile = 0; // the next to score
    float scores[1][KEYS / 8][4];
    uint4 odds[KEYS / 16];

    __device__ void take_turn() const {
        named_barrier(1 + group, 2 * WARPGROUP);
    }
    __device__ void pass_turn() const {
        asm volatile("bar.arrive %0, %1;" ::"r"(group + 1 == Block::GROUPS ? 1 : group + 2),
                     "n"(2 * WARPGROUP)
                     : "memory");
    }

    __device__ void start_scores(const MatrixDescriptor &queries) {
        const MatrixDescriptor keys(block.keys[tile % STAGES]);
        wgmma_fence();
        wgmma<KEYS, false>(scores[0], queries.bits, keys.bits);
#pragma unroll
        for (int k = 16; k < Block::KEY_SIZE; k += 16) {
            int box = k / BOX_WIDTH * BOX_WIDTH, column = k % BOX_WIDTH;
            wgmma<KEYS, true>(scores[0], queries.after(box * Block::ROWS + column),
                              keys.after(box * KEYS + column));
        }
        wgmma_commit();
    }

    __device__ void start_values(RunningSoftmax<D, 1> &softmax) {
        const MatrixDescriptor values(block.values[(tile - 1) % STAGES], sizeof(Box<KEYS>));
        softmax.fade();
        block.value_ring.wait(tile - 1);
        fence_accumulators(softmax.outputs[0]);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < KEYS; k += 16)
            wgmma<D>(softmax.outputs[0], odds[k / 16], values.after(k * BOX_WIDTH));
        wgmma_commit();
    }

    template <int PENDING>
    __device__ void weigh_scores(RunningSoftmax<D, 1> &softmax, const Piece &piece, int key, int first_row) {
        const bool needs_mask = piece.needs_mask(key, KEYS);
        wgmma_wait<PENDING>();
        fence_accumulators(scores[0]);
        block.key_ring.release(tile);
        if (needs_mask)
            softmax.mask(scores, [&](int row) { return pieces.keys_seen(piece, first_row + row, key); });
        softmax.weigh(scores, job.attention.scale);
        // This also keeps the assembler from waiting for the values' product before the softmax.
        fence_accumulators(scores[0]);
        if (key + KEYS < piece.end) block.key_ring.wait(tile + 1);
    }

    __device__ void finish_values(RunningSoftmax<D, 1> &softmax) {
        wgmma_wait<0>();
        fence_accumulators(softmax.outputs[0]);
        block.value_ring.release(tile - 1);
    }

    __device__ void keep_odds() {
#pragma unroll
        for (int n = 0; n < KEYS / 16; n++) odds[n] = as_operand(scores[0][2 * n], scores[0][2 * n + 1]);
        tile++;
    }

    __device__ void attend(const Piece &piece, unsigned turn) {
        const MatrixDescriptor queries(block.queries[turn % Block::QUERY_STAGES][0].values[64 * group]);
        const int first_row = 16 * (warp_id() - WARPGROUP / WARP);
        RunningSoftmax<D, 1> softmax;
        int key = first_key(piece);
        block.query_ring.wait(turn);
        block.key_ring.wait(tile);
        take_turn();
        start_scores(queries);
        pass_turn();
        weigh_scores<0>(softmax, piece, key, first_row);
        keep_odds();
#pragma unroll 1
        for (key += KEYS; key < piece.end; key += KEYS) {
            take_turn();
            start_scores(queries);
            start_values(softmax);
            pass_turn();
            weigh_scores<1>(softmax, piece, key, first_row);
            finish_values(softmax);
            keep_odds();
        }
        block.query_ring.release(turn);
        start_values(softmax);
        finish_values(softmax);
        job.write(softmax, pieces, piece, first_row);
    }

    __device__ void run() {
        if (group + 1 == Block::GROUPS) pass_turn();
        for (unsigned turn = 0;; turn++) {
            block.piece_ring.wait(turn);
            const Piece &piece = block.pieces[turn % STAGES];
            if (piece.rows == 0) break;
            attend(piece, turn);
            __syncwarp();
            block.piece_ring.release(turn);
        }
        if (group == 0) take_turn(); // the one that is left over
    }
};

#endif

template <typename Block>
static __global__ __launch_bounds__(Block::THREADS,
                                    1) void attend_pieces(const __grid_constant__ HopperPrefill job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    Block &block = shared_as<Block>();
    pdl_launch_dependents();
    const Pieces pieces = {job.attention, job.batch, job.piece_rows, StagedSpans(job.staging, job.batch),
                           job.staging.room > 0};
    if (threadIdx.x == 0) {
        constexpr int WARPS = Block::GROUPS * WARPGROUP / WARP;
        block.piece_ring.set_up(WARPS + 2), block.query_ring.set_up(WARPS);
        block.key_ring.set_up(WARPS), block.value_ring.set_up(WARPS);
    }
    __syncthreads();
    // The feeders give their registers to the others.
    const int role = uniform(threadIdx.x / WARPGROUP);
    if (role == 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Block::FEEDER_REGISTERS));
        if (warp_id() == 0) feed_queries(block, job, pieces);
        if (warp_id() == 1 || warp_id() == 2) feed_cache(block, job, warp_id() == 2);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Block::REGISTERS));
        Attender<Block>{block, job, pieces, role - 1}.run();
    }
#endif
}

template <typename Block>
static void launch_pieces(CudaDevice *device, const Prefill &prefill) {
    const auto &[attention, batch, queries, out, staging] = prefill;
    const int size = attention.head_size, group = attention.heads / attention.kv_heads,
              tokens = Block::ROWS / group, rows = staging.room ? STAGED_BOX : box_rows(batch);
    // Only rows that a block table names are read, so the cache's length need not be known.
    const HopperPrefill job = {
        prefill,
        tensor_map(device, queries.first, size + prefill.has_shared_keys() * SHARED_SIZE,
                   {(size_t)attention.heads, (size_t)queries.head_stride, group},
                   {(size_t)batch.token_count, queries.token_stride, tokens}),
        staging.room ? tensor_map(device, staging.rows, staging.width,
                                  {(size_t)staging.room, (size_t)staging.width, rows})
                     : tensor_map(device, attention.cache, size, {INT_MAX, (size_t)size, rows}),
        tokens * group,
        rows,
        device->scratch.pieces_taken};
    const int blocks = MIN(most_pieces(attention, batch, job.piece_rows), device->multiprocessors);
    launch<attend_pieces<Block>>(device, {blocks, Block::THREADS, sizeof(Block)}, job);
}

void attend_on_hopper(CudaDevice *device, const Prefill &job) {
    if (job.has_shared_keys())
        return launch_pieces<HopperPrefillBlock<EXPANDED_SIZE, EXPANDED_SIZE + SHARED_SIZE>>(device, job);
    with_padded_head(job.attention.head_size,
                     [&](auto d) { launch_pieces<HopperPrefillBlock<d()>>(device, job); });
}
