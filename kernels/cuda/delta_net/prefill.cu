// The chunked gated delta rule in its WY form, for spans of many tokens. A token chunk is DELTA_CHUNK_TOKENS
// of them.
//
// Let S be the state before a token chunk, Q, K and V its tokens' rows, d[t] the decay from its start
// through token t, and D[t, s] = d[t] / d[s] for s <= t. The tokens' updates to the state are then
//     U = T (V - d K S),  where T = (I + beta (D * K K^T, below the diagonal))^-1 beta
// and their outputs are
//     d Q S + P U,        where P = D * Q K^T.
// T and P need no state, so one kernel makes them for all token chunks at once. A second scans each span,
// with each of a state's columns on its own, and a third is the gated RMSNorm. The state stays in fp32, and
// only the operands of mma are rounded. They are in fp16: eight roundings lie between a token and its result,
// which is too many for bf16, and only values of 65,504 would overflow.
#include "kernels/cuda/attention/spans.cuh"
#include "kernels/cuda/delta_net/delta_net.cuh"
#include "kernels/cuda/shared_rows.cuh"

constexpr int TOKENS = DELTA_CHUNK_TOKENS, CHUNKS = DELTA_SIZE / CHUNK;
constexpr bool FP16 = true;
static_assert(TOKENS == WARP, "a lane has a token");
using HeadRows = SharedRows<DELTA_SIZE, TOKENS>;
using TokenFragments = float[TOKENS / 8][4]; // 16 rows with a column for each token, as accumulators of mma

// Where a head's rows of the DeltaWork start, from some token on.
struct WorkRows {
    uint16_t *parts[PARTS], *t_and_p;
    float2 *decays;

    __device__ WorkRows(const DeltaJob &job, const DeltaWork &work, ValueHead head, int token) {
        const size_t tokens = job.batch.token_count, entry = job.number_of(head) * tokens + token;
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            const int plane = head.key_head * (VALUE + job.net.group) + part + (part == VALUE) * head.member;
            parts[part] = work.parts + (plane * tokens + token) * DELTA_SIZE;
        }
        t_and_p = work.t_and_p + entry * 2 * TOKENS;
        decays = (float2 *)work.decays + entry;
    }
};

constexpr int PREPARING_WARPS = 4, PREPARING_THREADS = PREPARING_WARPS * WARP;

struct PreparingBlock {
    HeadRows heads[2];             // by QUERY and KEY
    float dots[2][TOKENS][TOKENS]; // of those with the keys
};

// A span is split at its snapshot, so that a token chunk ends there. The second part may be empty.
struct SplitSpan {
    int first, middle, end; // rows of the batch

    __device__ SplitSpan(const Batch &batch, int index)
        : first(batch.spans[index].first_token), end(first + batch.spans[index].token_count) {
        middle = end - batch.states[index].tail;
    }

    __device__ int token_chunks() const {
        return CEIL_DIV(middle - first, TOKENS) + CEIL_DIV(end - middle, TOKENS);
    }
};

struct TokenChunk {
    int span_start, first_token, count;

    __device__ TokenChunk(const SplitSpan &span, int number) : span_start(span.first) {
        const int late = number - CEIL_DIV(span.middle - span.first, TOKENS);
        first_token = late < 0 ? span.first + number * TOKENS : span.middle + late * TOKENS;
        count = min((late < 0 ? span.middle : span.end) - first_token, TOKENS);
    }
};

// One warp convolves one part. `slot` is the state before the span.
static __device__ void convolve(PreparingBlock &block, const DeltaJob &job, const DeltaWork &work,
                                TokenChunk token_chunk, ValueHead head, int part, int slot) {
    constexpr int AT_ONCE = 4, AHEAD = 2 * AT_ONCE;
    Convolution convolution(job, head, part, slot);
    const WorkRows rows(job, work, head, token_chunk.first_token);
    uint2 *out = (uint2 *)(part == QUERY ? rows.parts[QUERY]
                           : part == KEY ? rows.parts[KEY]
                                         : rows.parts[VALUE]) +
                 lane_id();
    auto input = [&](int row) {
        return convolution.input(token_chunk.first_token + row, row < token_chunk.count);
    };
    pdl_wait();
    uint2 inputs[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; i++) inputs[i] = input(i);
    convolution.skip(token_chunk.span_start, token_chunk.first_token);
#pragma unroll 2
    for (int first = 0; first < TOKENS; first += AT_ONCE) {
        Four results[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            results[i] = convolution.take(inputs[i]);
            inputs[i] = inputs[i + AT_ONCE];
            inputs[i + AT_ONCE] = input(first + i + AHEAD);
        }
        if (part != VALUE) {
#pragma unroll
            for (Four &result : results) result = convolution.l2_normalized(result);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const float *x = results[i].values;
            const uint2 pairs = {pack_fp16(x[0], x[1]), pack_fp16(x[2], x[3])};
            if (first + i < token_chunk.count) out[(first + i) * WARP] = pairs;
            if (part != VALUE) (uint2 &)block.heads[part].pair(first + i, 4 * lane_id()) = pairs;
        }
    }
}

// Each warp takes half of the queries or of the keys.
static __device__ void dot_with_keys(PreparingBlock &block) {
    const int part = warp_id() / 2, first = warp_id() % 2 * 16, lane = lane_id();
    TokenFragments accumulator = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 2)
        mma_nt<FP16>(accumulator, ldmatrix(block.heads[part].at(first + lane % 16, chunk + lane / 16)),
                     block.heads[KEY], chunk);
#pragma unroll
    for (int n = 0; n < TOKENS / 8; n++) {
#pragma unroll
        for (int element = 0; element < 4; element++)
            block.dots[part][first + fragment_row(element)][8 * n + fragment_column(element)] =
                accumulator[n][element];
    }
}

// One warp makes T and P for a value head, a lane a column, by forward substitution. T is D * what it would
// be with no decay, and each row of that depends only on those above it.
static __device__ void make_t_and_p(PreparingBlock &block, const DeltaJob &job, const DeltaWork &work,
                                    TokenChunk token_chunk, ValueHead head) {
    const int lane = lane_id();
    const WorkRows rows(job, work, head, token_chunk.first_token);
    const float2 gates =
        lane < token_chunk.count ? DecayAndBeta(job, token_chunk.first_token + lane, head).read() : float2{};
    // A decay of exactly 0 would make the later ratios NaN, and a very small one would cost them precision.
    const float log_decay = running_sum(fmaxf(gates.x, -30) * (float)M_LOG2E),
                last = __shfl_sync(ALL_LANES, log_decay, TOKENS - 1);
    if (lane < token_chunk.count) rows.decays[lane] = {exp2_approx(log_decay), exp2_approx(last - log_decay)};
    float column[TOKENS];
#pragma unroll
    for (int row = 0; row < TOKENS; row++) {
        float rest = row == lane;
#pragma unroll
        for (int i = 0; i < row; i++) rest -= block.dots[KEY][row][i] * column[i];
        column[row] = __shfl_sync(ALL_LANES, gates.y, row) * rest;
        const float exponent = __shfl_sync(ALL_LANES, log_decay, row) - log_decay,
                    ratio = exp2_approx(lane <= row ? exponent : -INFINITY);
        const uint32_t both = pack_fp16(ratio * column[row], ratio * block.dots[QUERY][row][lane]);
        uint16_t *out = rows.t_and_p + 2 * row * TOKENS + lane;
        if (row < token_chunk.count) out[0] = both, out[TOKENS] = both >> 16;
    }
}

// A block a token chunk and key head. Bound by memory.
static __global__ __launch_bounds__(PREPARING_THREADS,
                                    6) void prepare_chunks(const __grid_constant__ DeltaJob job,
                                                           const DeltaWork work) {
    __shared__ PreparingBlock block;
    const Batch &batch = job.batch;
    const int number = blockIdx.x / job.net.key_heads, key_head = blockIdx.x % job.net.key_heads;
    const int warp = uniform(warp_id());
    pdl_launch_dependents();
    int earlier;
    const int found =
        find_span(batch.spans, batch.decode_count, batch.span_count, number, earlier,
                  [&](const Span &span) { return SplitSpan(batch, &span - batch.spans).token_chunks(); });
    if (found == batch.span_count) return pdl_wait();
    const TokenChunk token_chunk(SplitSpan(batch, found), number - earlier);
#pragma unroll 1
    for (int i = warp; i < VALUE + job.net.group; i += PREPARING_WARPS)
        convolve(block, job, work, token_chunk, {key_head, max(i - VALUE, 0)}, min(i, +VALUE),
                 batch.states[found].from);
    pdl_wait();
    __syncthreads();
    dot_with_keys(block);
    __syncthreads();
    // Warps take turns, so that all of a multiprocessor's schedulers get some.
#pragma unroll 1
    for (int member = (warp + number) % PREPARING_WARPS; member < job.net.group; member += PREPARING_WARPS)
        make_t_and_p(block, job, work, token_chunk, {key_head, member});
}

// A block's warps that multiply, and their share of a state.
constexpr int MMA_WARPS = 4, COLUMNS = 16 * MMA_WARPS;
constexpr int PRODUCER_THREADS = 4 * WARP, SCANNING_THREADS = MMA_WARPS * WARP + PRODUCER_THREADS;
constexpr int STAGES = 4;

// Rows past the span's end are zeros.
struct ChunkStage {
    HeadRows heads[2]; // by QUERY and KEY
    SharedRows<COLUMNS, TOKENS> values;
    SharedRows<2 * TOKENS, TOKENS> t_and_p; // T, then P
    float2 decays[TOKENS];
};

// One warp's 16 columns of a state. They are its accumulators' rows, so that they can be the next mma's A
// fragment.
struct StateColumns {
    const int first;
    float accumulator[CHUNKS][4] = {};

    // Calls visit(sum, its place in the state) for those that exist.
    template <typename Visit>
    __device__ void for_each(const DeltaNet &net, float *state, Visit visit) {
        if (!state) return;
        state += fragment_column(0) * net.value_size + first + fragment_row(0);
#pragma unroll
        for (int n = 0; n < CHUNKS; n++) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    const int key = 8 * n + i, value = 8 * half; // from this lane's first
                    if (8 * n < net.key_size && first + value < net.value_size)
                        visit(accumulator[n][2 * half + i], state[key * net.value_size + value]);
                }
            }
        }
    }

    // outputs [TOKENS, 16] += 16 columns of `rows`, from a chunk on . operand^T
    template <typename Rows>
    static __device__ void add_outputs(TokenFragments &outputs, Rows &rows, int chunk, uint4 operand,
                                       int first_token = 0) {
#pragma unroll
        for (int token = first_token; token < TOKENS; token += 16) {
            const uint4 a = ldmatrix(rows.at(token + lane_id() % 16, chunk + lane_id() / 16));
            mma<FP16>(outputs[token / 8], a, operand.x, operand.z);
            mma<FP16>(outputs[token / 8 + 1], a, operand.y, operand.w);
        }
    }

    // One token chunk. Here S, V and U are transposed, so the columns of their fragments are keys or tokens.
    // But outputs[2i + j] has the tokens from 16i as its rows, and the state's columns from 8j.
    __device__ void take(TokenFragments &outputs, ChunkStage &stage, int count) {
        // errors = K S, and outputs = Q S
        TokenFragments errors = {}, updates = {};
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
            const uint4 state = as_a_fragment<FP16>(accumulator[chunk], accumulator[chunk + 1]);
            mma_nt<FP16>(errors, state, stage.heads[KEY], chunk);
            add_outputs(outputs, stage.heads[QUERY], chunk, state);
        }

        // S decays to the end of the token chunk.
        const float decay = stage.decays[count - 1].x;
#pragma unroll
        for (int n = 0; n < CHUNKS; n++) {
#pragma unroll
            for (int element = 0; element < 4; element++) accumulator[n][element] *= decay;
        }

        // errors = V - d errors, outputs = d outputs, and U = T errors; 16 tokens at a time
#pragma unroll
        for (int n = 0; n < TOKENS / 8; n += 2) {
            const uint4 v = ldmatrix_trans(stage.values.b_fragment_address(n, 2 * warp_id()));
            const uint32_t value_pairs[2][2] = {{v.x, v.y}, {v.z, v.w}};
#pragma unroll
            for (int j = 0; j < 2; j++) {
#pragma unroll
                for (int element = 0; element < 4; element++) {
                    const uint32_t pair = value_pairs[j][element / 2];
                    const float value = fp16_to_float(element % 2 ? pair >> 16 : pair);
                    float &error = errors[n + j][element];
                    error = value - stage.decays[8 * (n + j) + fragment_column(element)].x * error;
                    outputs[n + j][element] *= stage.decays[8 * n + fragment_row(element)].x;
                }
            }
            mma_nt<FP16>(updates, as_a_fragment<FP16>(errors[n], errors[n + 1]), stage.t_and_p, n);
        }

        // outputs += P U, and S += K^T (U, decayed to the end)
#pragma unroll
        for (int n = 0; n < TOKENS / 8; n += 2) {
            add_outputs(outputs, stage.t_and_p, TOKENS / CHUNK + n,
                        as_a_fragment<FP16>(updates[n], updates[n + 1]), 8 * n);
#pragma unroll
            for (int j = 0; j < 2; j++) {
#pragma unroll
                for (int element = 0; element < 4; element++)
                    updates[n + j][element] *= stage.decays[8 * (n + j) + fragment_column(element)].y;
            }
            mma_nn<FP16>(accumulator, as_a_fragment<FP16>(updates[n], updates[n + 1]), stage.heads[KEY],
                         8 * n, 0);
        }
    }
};

// The producers' share of a token chunk's rows, which are STRIDE values apart.
template <int STRIDE, typename Rows>
static __device__ void fetch_rows(Rows &to, const uint16_t *from, int count, int producer) {
    constexpr int AT_ONCE = PRODUCER_THREADS / Rows::CHUNKS;
    const int own = producer / Rows::CHUNKS, chunk = producer % Rows::CHUNKS;
#pragma unroll
    for (int row = 0; row < TOKENS; row += AT_ONCE)
        cp_async_16(to.at(own, chunk) + row * Rows::CHUNKS,
                    from + own * STRIDE + chunk * CHUNK + row * STRIDE, own + row < count);
}

// One warp moves a part's convolution past the span. Only now have the first token chunks read its old state.
static __device__ void save_convolution(const DeltaJob &job, const SplitSpan &span, StateSlots slots,
                                        ValueHead head, int part) {
    Convolution convolution(job, head, part, slots.from);
    convolution.skip(span.first, span.middle);
    convolution.save(slots.snapshot);
    convolution.skip(span.middle, span.end);
    convolution.save(slots.to);
}

// The token chunk that starts `ahead` tokens into the rows, of which `count` are left there.
static __device__ void fetch(ChunkStage &stage, const WorkRows &rows, int ahead, int count,
                             int first_column) {
    const int producer = threadIdx.x % PRODUCER_THREADS;
    for (int part = QUERY; part <= KEY; part++)
        fetch_rows<DELTA_SIZE>(stage.heads[part], rows.parts[part] + ahead * DELTA_SIZE, count, producer);
    fetch_rows<DELTA_SIZE>(stage.values, rows.parts[VALUE] + ahead * DELTA_SIZE + first_column, count,
                           producer);
    fetch_rows<2 * TOKENS>(stage.t_and_p, rows.t_and_p + ahead * 2 * TOKENS, count, producer);
    if (producer < 2 * TOKENS)
        cp_async_4((float *)stage.decays + producer, (float *)(rows.decays + ahead) + producer,
                   producer / 2 < count);
}

// Leaves the columns' outputs in `out`, in fp16.
static __device__ void scan(StateColumns &columns, const DeltaJob &job, const DeltaWork &work, ValueHead head,
                            int first_token, int token_count) {
    auto &stages = shared_as<ChunkStage[STAGES]>();
    const int warp = uniform(warp_id());
    const WorkRows rows(job, work, head, first_token);
    Bf16 *out = job.out + (first_token + fragment_row(0)) * job.widths.out +
                job.number_of(head) * job.net.value_size + columns.first + fragment_column(0);
#pragma unroll 1
    for (int ahead = 0, first = (1 - STAGES) * TOKENS; first < token_count;
         ahead += TOKENS, first += TOKENS) {
        __syncthreads();
        if (warp >= MMA_WARPS) {
            if (ahead < token_count)
                fetch(stages[(unsigned)ahead / TOKENS % STAGES], rows, ahead, token_count - ahead,
                      columns.first - 16 * warp);
            cp_async_commit();
            cp_async_wait<STAGES - 2>();
        } else if (first >= 0) {
            const int count = min(token_count - first, TOKENS);
            TokenFragments outputs = {};
            columns.take(outputs, stages[(unsigned)first / TOKENS % STAGES], count);
#pragma unroll
            for (int m = 0; m < TOKENS / 16; m++) {
#pragma unroll
                for (int half = 0; half < 2; half++, out += 8 * job.widths.out) {
                    const int token = 16 * m + fragment_row(2 * half);
#pragma unroll
                    for (int n = 0; n < 2; n++) {
                        const float *pair = &outputs[2 * m + n][2 * half];
                        if (token < count && columns.first + 8 * n < job.net.value_size)
                            *(uint32_t *)(out + 8 * n) = pack_fp16(pair[0], pair[1]);
                    }
                }
            }
        }
    }
}

// A block takes some columns of one value head of one span. Its last warps are producers, which only copy.
// Bound by the latency of each token chunk.
static __global__ __launch_bounds__(SCANNING_THREADS) void scan_chunks(const __grid_constant__ DeltaJob job,
                                                                       const DeltaWork work) {
    const int shares = CEIL_DIV(job.net.value_size, COLUMNS), first_column = blockIdx.x % shares * COLUMNS,
              index = job.batch.decode_count + blockIdx.x / shares / job.heads(), warp = uniform(warp_id());
    const ValueHead head = job.head(blockIdx.x / shares % job.heads());
    const SplitSpan span(job.batch, index);
    const StateSlots slots = job.batch.states[index];
    auto state = [&](int slot) { return job.state_matrix(warp < MMA_WARPS ? slot : 0, head); };
    StateColumns columns = {first_column + 16 * warp};
    columns.for_each(job.net, state(slots.from), [](float &sum, float &stored) { sum = stored; });
    pdl_wait(); // the next kernel does not start early: its blocks would only be in the way
    if (!slots.to) return;
    if (first_column == 0 && warp >= MMA_WARPS && warp - MMA_WARPS < PARTS)
        save_convolution(job, span, slots, head, warp - MMA_WARPS);
#pragma unroll 1
    for (int is_tail = 0; is_tail < 2; is_tail++) {
        const int first = is_tail ? span.middle : span.first, end = is_tail ? span.end : span.middle;
        scan(columns, job, work, head, first, end - first);
        columns.for_each(job.net, state(is_tail ? slots.to : slots.snapshot),
                         [](float &sum, float &stored) { stored = sum; });
    }
}

constexpr int GATING_WARPS = 8, GATING_THREADS = GATING_WARPS * WARP, GATED_TOKENS = 8;

// A warp takes a few tokens of one value head. Bound by memory.
static __global__ __launch_bounds__(GATING_THREADS) void gated_rmsnorm(const __grid_constant__ DeltaJob job) {
    const int number = blockIdx.x * GATING_WARPS + warp_id(), end = job.batch.token_count,
              first = job.batch.decode_count + number / job.heads() * GATED_TOKENS;
    const ValueHead head = job.head(number % job.heads());
    pdl_launch_dependents();
    const Four gain = job.gain();
    pdl_wait();
    if (first >= end) return;
    uint2 outputs[GATED_TOKENS], z[GATED_TOKENS];
    int slots[GATED_TOKENS];
#pragma unroll
    for (int i = 0; i < GATED_TOKENS; i++) {
        const int token = min(first + i, end - 1);
        outputs[i] = job.has_values() ? job.result(token, head) : uint2{};
        z[i] = job.z(token, head);
        slots[i] = job.batch.slots[token];
    }
#pragma unroll
    for (int i = 0; i < GATED_TOKENS; i++) {
        const Four output = {fp16_to_float(outputs[i].x), fp16_to_float(outputs[i].x >> 16),
                             fp16_to_float(outputs[i].y), fp16_to_float(outputs[i].y >> 16)};
        const uint2 result = job.gated_norm(output, gain, z[i]);
        if (first + i < end && job.has_values())
            job.result(first + i, head) = slots[i] < 0 ? uint2{} : result;
    }
}

void delta_net_prefill(CudaDevice *device, const DeltaJob &job) {
    const Batch &batch = job.batch;
    const DeltaWork work = delta_work_lay_out(device->scratch.work, batch.token_count, &job.net);
    INVARIANT(work.bytes <= device->scratch.work_bytes);
    const int spans = batch.span_count - batch.decode_count, tokens = batch.token_count - batch.decode_count;
    const int token_chunks = tokens / TOKENS + 2 * spans, shares = CEIL_DIV(job.net.value_size, COLUMNS),
              gating_warps = CEIL_DIV(tokens, GATED_TOKENS) * job.heads();
    launch<prepare_chunks>(device, {token_chunks * job.net.key_heads, PREPARING_THREADS}, job, work);
    launch<scan_chunks>(device, {spans * job.heads() * shares, SCANNING_THREADS, sizeof(ChunkStage[STAGES])},
                        job, work);
    launch<gated_rmsnorm>(device, {CEIL_DIV(gating_warps, GATING_WARPS), GATING_THREADS}, job);
}
