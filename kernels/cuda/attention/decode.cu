// Split-KV decoding (flash-decoding) with GQA, for spans of one token. QK-norm, RoPE, the cache write and
// output gates are fused in. Bound by reading the cache.
//
// An item is one sequence's queries for one KV head, which are the rows of the mma. As in stream-K, the keys
// of all items are cut into units and dealt evenly to persistent blocks, from lengths read on the device, so
// one launch size serves any batch. A block's warps split each tile of keys. Each has its own ring of
// cp.async stages, which fills before the PDL wait. Where blocks share an item, the first merges the others'
// results by their LSE, in order. The item is that block's last and the others' first, so it seldom waits.
#include "kernels/cuda/attention/heads.cuh"
#include "kernels/cuda/attention/kv_tile.cuh"
#include "kernels/cuda/attention/merge.cuh"
#include "kernels/cuda/polling.cuh"
#include "kernels/cuda/slots.cuh"

constexpr int WARPS = 4, THREADS = WARPS * WARP;
constexpr int ITEM_ROWS = 16; // a larger group of queries is several items
constexpr int SHORT_UNITS = 6;

// A block's result for its first item, if an earlier block shares that. Each entry has one reader.
template <int D>
struct PartialResult {
    uint4 outputs[ITEM_ROWS * D / 4];
    volatile uint32_t lse[ITEM_ROWS * D / 4];
};

template <int D_, int STAGES_, bool IS_FP8_>
struct DecodeBlock {
    static constexpr bool IS_FP8 = IS_FP8_;
    static constexpr int D = D_, STAGES = STAGES_, CHUNKS = D / CHUNK;
    static constexpr int WARP_KEYS = MIN((IS_FP8 ? 4096 : 2048) / D, WARP), TILE_KEYS = WARP_KEYS * WARPS;
    // What the rings hold, if that is less. Cutting finer would cost more in merging than it saves.
    static constexpr int UNIT_KEYS = MIN(STAGES * TILE_KEYS, 128);
    static constexpr int MERGED_ROWS = 8; // at a time
    // On one of Hopper's multiprocessors. FP8 has twice the arithmetic for each byte, which takes more warps.
    static constexpr int MOST_BLOCKS = IS_FP8 && D <= 128 ? 3 : 2;
    static_assert(MOST_BLOCKS * sizeof(PartialResult<D>) <= MESSAGE_BYTES, "the scratch has room for them");
    using Tile = std::conditional_t<IS_FP8, Fp8Tile<D, WARP_KEYS>, Bf16Tile<D, WARP_KEYS>>;
    union alignas(128) {
        Tile tile;
        float outputs[MERGED_ROWS][D]; // the warp's, once it is done with a segment's last tile
    } rings[WARPS][STAGES];
    SharedRows<D, ITEM_ROWS> queries;
    typename Tile::Stored key_and_value[2][CHUNKS]; // the new token's
    NormAndRope<D> norm_and_rope;
    float2 max_and_sum[WARPS][MERGED_ROWS];
};

struct DecodeJob {
    Bf16 *out;
    const Bf16 *qkv;
    Attention attention;
    Batch batch;
    int group;
    void *partials; // a Partial for each block
};

// The part of one item that falls to this block.
struct Segment {
    int token, length, first_block; // of the span
    int kv_head, first_head, rows;
    int begin, end; // positions
    bool starts_item;
    int later_blocks; // that share the item
};

// Yields a block's segments in order. Every warp keeps its own.
template <typename Block>
struct Segments {
    int item_rows, items_per_kv_head;
    int share;           // units a block
    int unit, end_unit;  // what is left of ours
    int span, span_unit; // the span that holds `unit`, and its first

    __device__ Segments(const DecodeJob &job) {
        auto units = [&](const Span &span) { return units_per_item(job, span) * job.attention.kv_heads; };
        int total;
        find_span(job.batch.spans, 0, job.batch.decode_count, INT_MAX, total, units);
        // Blocks that would be idle take some of an item's rows, until a thread has one entry to collect.
        const int most_items = min(gridDim.x / max(total, 1), CEIL_DIV(job.group, 4 * THREADS / Block::D));
        item_rows = CEIL_DIV(job.group, max(most_items, CEIL_DIV(job.group, ITEM_ROWS)));
        items_per_kv_head = CEIL_DIV(job.group, item_rows);
        total *= items_per_kv_head;
        share = CEIL_DIV(total, (int)gridDim.x);
        unit = blockIdx.x * share;
        end_unit = min(unit + share, total);
        span = find_span(job.batch.spans, 0, job.batch.decode_count, unit, span_unit,
                         [&](const Span &span) { return units(span) * items_per_kv_head; });
    }

    __device__ bool next(const DecodeJob &job, Segment &segment) {
        while (unit < end_unit) {
            segment = take(job);
            if (segment.begin < segment.end) return true;
        }
        return false;
    }

  private:
    static __device__ int units_of_keys(const DecodeJob &job, const Span &span) {
        return CEIL_DIV(span.length - window_start(job.attention, span.length - 1), Block::UNIT_KEYS);
    }

    // Short items are followed by empty units, since the pause between two items is much of their cost.
    static __device__ int units_per_item(const DecodeJob &job, const Span &span) {
        const int units = units_of_keys(job, span);
        return units + (units > 0 && units < SHORT_UNITS ? (Block::D == 64 ? 2 : 1) : 0);
    }

    __device__ Segment take(const DecodeJob &job) {
        const int items = items_per_kv_head * job.attention.kv_heads;
        Span current = job.batch.spans[span];
        int units = units_per_item(job, current);
        while (unit >= span_unit + units * items) {
            span_unit += units * items;
            current = job.batch.spans[++span];
            units = units_per_item(job, current);
        }
        int item = (unit - span_unit) / units, first_unit = span_unit + item * units;
        int stop = min(first_unit + units, end_unit), start = window_start(job.attention, current.length - 1);
        int kv_head = item / items_per_kv_head, first_row = item % items_per_kv_head * item_rows;
        const int units_left = max(first_unit + units_of_keys(job, current) - stop, 0); // for later blocks
        const Segment segment = {
            .token = span,
            .length = current.length,
            .first_block = current.first_block,
            .kv_head = kv_head,
            .first_head = kv_head * job.group + first_row,
            .rows = min(job.group - first_row, item_rows),
            .begin = start + (unit - first_unit) * Block::UNIT_KEYS,
            .end = min(start + (stop - first_unit) * Block::UNIT_KEYS, current.length),
            .starts_item = unit == first_unit,
            .later_blocks = CEIL_DIV(units_left, share),
        };
        unit = stop;
        return segment;
    }
};

// Brings the token's key, value and queries to shared memory. The item's last segment also fills the cache.
template <typename Block>
static __device__ void prepare_token(Block &block, const DecodeJob &job, const Segment &segment) {
    constexpr int HEADS = THREADS / Block::CHUNKS; // at a time
    const Attention &attention = job.attention;
    const Bf16 *qkv = job.qkv + segment.token * qkv_width(attention);
    const int chunk = threadIdx.x % Block::CHUNKS, slot = job.batch.slots[segment.token];
    // Rows -2 and -1 stand for the key and the value.
    auto kind_of = [](int row) {
        return row >= 0 ? HeadKind::QUERY : row == -2 ? HeadKind::KEY : HeadKind::VALUE;
    };
    auto load = [&](int row) {
        if (row >= segment.rows || chunk * CHUNK >= attention.head_size) return RawChunk{};
        const int number = row < 0 ? segment.kv_head : segment.first_head + row;
        return RawChunk::load(attention, qkv + head_start(attention, kind_of(row), number), chunk);
    };
    pdl_wait();
    int row = threadIdx.x / Block::CHUNKS - 2;
    RawChunk raw = load(row), next = load(row + HEADS);
#pragma unroll 1
    for (int first = -2;; first += HEADS, row += HEADS) {
        const uint4 values = block.norm_and_rope.apply(attention, kind_of(row), raw);
        if (row >= 0 && row < ITEM_ROWS) Block::Tile::place_query(block.queries, row, chunk, values);
        if (first < 0 && segment.end == segment.length) {
            const auto stored = cache_chunk<Block::D, Block::IS_FP8>(attention, job.batch, slot, kind_of(row),
                                                                     segment.kv_head, values, row < 0);
            if (row < 0) block.key_and_value[row + 2][chunk] = stored;
        }
        if (first + HEADS >= segment.rows) break;
        raw = next, next = load(row + 2 * HEADS);
    }
    __syncthreads();
}

// `newest` is the new token's row in the tile, which may lie outside it.
template <typename Block>
static __device__ void attend_to_tile(OnlineSoftmax<Block::D, 1> &softmax, Block &block,
                                      typename Block::Tile &tile, float scale, int newest) {
    if (newest < 0) return;
    if (newest < Block::WARP_KEYS) {
        for (int i = lane_id(); i < 2 * Block::CHUNKS; i += WARP) {
            const int is_value = i / Block::CHUNKS, chunk = i % Block::CHUNKS;
            tile.insert(is_value, newest, chunk, block.key_and_value[is_value][chunk]);
        }
        __syncwarp();
    }
    float scores[1][Block::WARP_KEYS / 8][4] = {};
    tile.score(scores[0], block.queries);
    if (newest < Block::WARP_KEYS - 1) softmax.mask(scores, [&](int) { return int2{0, newest}; });
    softmax.exponentiate(scores, scale);
    softmax.rescale();
    tile.add_values(softmax.outputs[0], scores[0]);
    __syncwarp();
}

// Spreads the rows of `outputs` over the banks.
static __device__ int skewed(int row, int dimension) {
    return dimension ^ row % 4 * 8;
}

// The upper or the lower half of the warp's rows.
template <int HALF, typename Block>
static __device__ void publish_warp(Block &block, int stage, const OnlineSoftmax<Block::D, 1> &softmax) {
    const int row = softmax.row(0, 0);
    const int2 places = Block::Tile::places();
    const float row_sum = softmax.row_sum(0, HALF);
    float *to = block.rings[warp_id()][stage].outputs[row];
    if (lane_id() % 4 == 0) block.max_and_sum[warp_id()][row] = {softmax.row_maxes[0][HALF], row_sum};
#pragma unroll
    for (int n = 0; n < Block::D / 8; n += 2) {
        const float4 four =
            Block::Tile::four_outputs(&softmax.outputs[0][n][2 * HALF], &softmax.outputs[0][n + 1][2 * HALF]);
        *(float2 *)&to[skewed(row, 8 * n + places.x)] = {four.x, four.y};
        *(float2 *)&to[skewed(row, 8 * n + places.y)] = {four.z, four.w};
    }
}

// Merges one entry of the results of `count` blocks, as they come. They send those before they wait for any.
template <int D>
static __device__ void merge_later_blocks(AttentionState &state, PartialResult<D> *partials, int count,
                                          int entry) {
    constexpr int AT_ONCE = 10;
    constexpr unsigned MOST_SPINS = 1 << 27; // a minute or so
#pragma unroll 1
    for (; count > 0; count -= AT_ONCE, partials += AT_ONCE) {
        uint4 outputs[AT_ONCE] = {};
        uint32_t lse[AT_ONCE], largest = EMPTY;
        for (unsigned spins = 0; largest == EMPTY; spins++) {
            if (spins == MOST_SPINS) __trap();
            largest = 0;
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                lse[i] = i < count ? partials[i].lse[entry] : __float_as_uint(-INFINITY);
                if (i < count) outputs[i] = peek(&partials[i].outputs[entry]);
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) largest = max(largest, max(lse[i], largest_word(outputs[i])));
        }
        state.merge<AT_ONCE>([&](int i) {
            return AttentionState{__uint_as_float(lse[i]), 1, reinterpret_cast<const float4 &>(outputs[i])};
        });
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (i >= count) break;
            empty(&partials[i].outputs[entry]);
            partials[i].lse[entry] = EMPTY;
        }
    }
}

// Merges the rows that the warps have published. Writes the item's output, or posts it to the block that
// will.
template <typename Block>
static __device__ void finish_rows(Block &block, int stage, const DecodeJob &job, const Segment &segment,
                                   int first_row) {
    constexpr int ROW_ENTRIES = Block::D / 4;
    const Attention &attention = job.attention;
    const int size = attention.head_size, dimension = threadIdx.x % ROW_ENTRIES * 4,
              rows = dimension < size ? min(segment.rows - first_row, Block::MERGED_ROWS) : 0;
#pragma unroll 1
    for (int row = threadIdx.x / ROW_ENTRIES; row < rows; row += THREADS / ROW_ENTRIES) {
        const int entry = (first_row + row) * ROW_ENTRIES + dimension / 4,
                  head = segment.first_head + first_row + row;
        AttentionState state;
        state.merge<WARPS>([&](int warp) {
            const float2 own = block.max_and_sum[warp][row];
            return AttentionState{own.x, own.y,
                                  *(float4 *)&block.rings[warp][stage].outputs[row][skewed(row, dimension)]};
        });
        PartialResult<Block::D> *partial = (PartialResult<Block::D> *)job.partials + blockIdx.x;
        if (!segment.starts_item) {
            const float4 output = state.normalized();
            post(&partial->outputs[entry], sendable(reinterpret_cast<const uint4 &>(output)));
            partial->lse[entry] = sendable(__float_as_uint(state.row_max + __log2f(state.row_sum)));
            continue;
        }
        const Bf16 *query = job.qkv + segment.token * qkv_width(attention) + head * query_stride(&attention);
        const uint2 gates = attention.gated ? *(const uint2 *)(query + size + dimension) : uint2{};
        merge_later_blocks(state, partial + 1, segment.later_blocks, entry);
        float4 output = state.normalized();
        if (attention.gated) {
            output = {output.x * sigmoid(unpack(gates.x).x), output.y * sigmoid(unpack(gates.x).y),
                      output.z * sigmoid(unpack(gates.y).x), output.w * sigmoid(unpack(gates.y).y)};
        }
        *(uint2 *)(job.out + ((size_t)segment.token * attention.heads + head) * size +
                   dimension) = {pack(output.x, output.y), pack(output.z, output.w)};
    }
}

static __device__ void zero_padding_rows(const DecodeJob &job) {
    int chunks = job.attention.heads * job.attention.head_size / CHUNK;
    for (int token = blockIdx.x; token < job.batch.decode_count; token += gridDim.x) {
        if (job.batch.spans[token].length) continue;
        pdl_wait();
        for (int i = threadIdx.x; i < chunks; i += blockDim.x)
            ((uint4 *)job.out)[(size_t)token * chunks + i] = {};
    }
}

// The smallest heads keep to 128 registers, which leaves room for another block of a GEMM.
template <typename Block>
static __global__ __launch_bounds__(THREADS, Block::D == 64 ? 4 : Block::MOST_BLOCKS) void split_kv_decode(
    const __grid_constant__ DecodeJob job) {
    Block &block = shared_as<Block>();
    auto &ring = block.rings[warp_id()];
    const int first_key = Block::WARP_KEYS * warp_id(); // of each tile
    pdl_launch_dependents();
    Segments<Block> segments(job), segments_ahead = segments;
    Segment ahead = {};
    int stage = 0;
    auto refill = [&] {
        if (ahead.begin < ahead.end || segments_ahead.next(job, ahead)) {
            ring[stage].tile.fetch(job.attention, job.batch, ahead.first_block, ahead.kv_head,
                                   ahead.begin + first_key, ahead.length - 1, Reuse::NONE);
            ahead.begin += Block::TILE_KEYS;
        }
        cp_async_commit();
        stage = stage + 1 == Block::STAGES ? 0 : stage + 1;
    };
#pragma unroll 1
    for (int i = 0; i < Block::STAGES; i++) refill();
    // The rows past an item's are computed too, and garbage there would rescale the others' outputs for
    // nothing.
    for (int i = threadIdx.x; i < ITEM_ROWS * Block::CHUNKS; i += THREADS)
        block.queries.chunks[i / Block::CHUNKS][i % Block::CHUNKS] = {};
    zero_padding_rows(job);

    int prepared = -1; // the token that block.norm_and_rope is for
    for (Segment segment; segments.next(job, segment); prepared = segment.token) {
        if (segment.token != prepared) {
            block.norm_and_rope.prepare(job.attention, segment.length - 1);
            __syncthreads();
        }
        prepare_token(block, job, segment);
        OnlineSoftmax<Block::D, 1> softmax;
        for (int tile = segment.begin;; tile += Block::TILE_KEYS) {
            cp_async_wait<Block::STAGES - 1>();
            __syncwarp();
            attend_to_tile(softmax, block, ring[stage].tile, job.attention.scale,
                           segment.length - 1 - tile - first_key);
            if (tile + Block::TILE_KEYS >= segment.end) break;
            refill();
        }
        publish_warp<0>(block, stage, softmax);
#pragma unroll 1
        for (int first_row = 0;; first_row += Block::MERGED_ROWS) {
            __syncthreads();
            finish_rows(block, stage, job, segment, first_row);
            if (first_row + Block::MERGED_ROWS >= segment.rows) break;
            __syncthreads();
            publish_warp<1>(block, stage, softmax);
        }
        if (segments.unit == segments.end_unit) return;
        __syncthreads();
        refill();
    }
    hold_slot();
}

template <int D, bool IS_FP8>
static void launch_decode(CudaDevice *device, const DecodeJob &job) {
    using Deep = DecodeBlock<D, 3, IS_FP8>;
    using Shallow = DecodeBlock<D, 2, IS_FP8>;
    constexpr size_t HOPPER_BYTES = 228 << 10, RESERVED = 1 << 10; // of a multiprocessor; for each block
    static_assert(sizeof(Shallow) <= 99 << 10 && 2 * (sizeof(Deep) + RESERVED) <= HOPPER_BYTES &&
                      Deep::MOST_BLOCKS * (sizeof(Shallow) + RESERVED) <= HOPPER_BYTES,
                  "see GpuTraits");
    // With many items, more blocks hide the pauses between them, though a third cuts more items in two. With
    // few, that room is better spent on the next kernel's weights.
    const int items = job.batch.decode_count * job.attention.kv_heads * CEIL_DIV(job.group, ITEM_ROWS),
              load = device->is_hopper ? items / device->multiprocessors : 0;
    int sharing = 1; // blocks on a multiprocessor
    if (load >= 1) sharing = load < 9 ? 2 : Deep::MOST_BLOCKS;
    const int blocks = sharing * device->multiprocessors;
    if (device->is_hopper && sharing == 1)
        return launch<split_kv_decode<Deep>>(device, in_slots(device, {blocks, THREADS, sizeof(Deep)}), job);
    if (device->is_hopper && sharing * (sizeof(Deep) + RESERVED) <= HOPPER_BYTES)
        return launch<split_kv_decode<Deep>>(device, {blocks, THREADS, sizeof(Deep)}, job);
    launch<split_kv_decode<Shallow>>(device, {blocks, THREADS, sizeof(Shallow)}, job);
}

void attend_decode(CudaDevice *device, Bf16 *out, const Bf16 *qkv, const Attention *attention,
                   const Batch *batch) {
    const DecodeJob job = {
        out, qkv, *attention, *batch, attention->heads / attention->kv_heads, device->scratch.messages};
    with_padded_head(attention->head_size, [&](auto d) {
        attention->fp8_cache ? launch_decode<d(), true>(device, job) : launch_decode<d(), false>(device, job);
    });
}
