// Carries latent attention's results out of the latent space, and on the way blends a decoding span's splits.
// Bound by latency.
//
// A block holds some of one head's weights in registers, and multiplies COLUMNS results at a time. Where
// tokens are few, several columns share a token's splits, and are blended after the product.
#include "kernels/cuda/blend.cuh"
#include "kernels/cuda/latent.cuh"

constexpr int COLUMNS = 8, CHUNKS = LATENT_RANK / CHUNK, THREADS = COLUMNS * CHUNKS;
constexpr int OUTPUTS = 128, PARTS = THREADS / WARP / (OUTPUTS / 16); // warps that share an output's inputs
constexpr int STEPS = CHUNKS / PARTS / 4;                             // of four chunks, by each of them

// Some of the results of one head of a token, equally far apart.
struct Results {
    const Bf16 *means;
    const float *log_weights; // or null for a single one
    int count, stride;

    __device__ void blend(Blend (&halves)[2], int rank, int chunk) const {
        constexpr int AT_ONCE = 5;
#pragma unroll 1
        for (int first = 0; first < count && chunk * CHUNK < rank; first += AT_ONCE) {
            uint4 chunks[AT_ONCE] = {};
            float peaks[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                const int entry = (first + i) * stride;
                peaks[i] = first + i >= count ? -INFINITY : log_weights ? log_weights[entry] : 0;
                if (first + i < count) chunks[i] = ((const uint4 *)(means + entry * rank))[chunk];
            }
#pragma unroll
            for (int half = 0; half < 2; half++) {
                halves[half].add<AT_ONCE>([&](int i) {
                    const float2 low = unpack(half_of(chunks[i], half).x),
                                 high = unpack(half_of(chunks[i], half).y);
                    return Blend{peaks[i], 1, {low.x, low.y, high.x, high.y}};
                });
            }
        }
    }
};

// One of `shares` columns' share of a token. The whole warp calls it.
static __device__ Results results_of(const LatentJob &job, const Splits &splits, int token, int head,
                                     int share, int shares) {
    if (token >= job.batch.decode_count) return {job.heads().at(token, head), nullptr, share == 0};
    const size_t entry = (size_t)(splits.before(job, token) + share) * job.attention.heads + head;
    return {job.work.means + entry * job.rank, job.work.log_weights + entry,
            CEIL_DIV(splits.of(job.batch.spans[token]) - share, shares), shares * job.attention.heads};
}

static __global__ __launch_bounds__(THREADS) void expand_values(const __grid_constant__ LatentJob job,
                                                                const Latent latent, HeadArray out,
                                                                int shares) {
    __shared__ uint4 means[COLUMNS][CHUNKS + 4]; // padded, to spread two rows of four over the banks
    __shared__ float2 peaks_and_weights[COLUMNS];
    __shared__ float4 sums[PARTS][COLUMNS][OUTPUTS / 4 + 1];
    const int size = latent.value_size, slabs = CEIL_DIV(size, OUTPUTS), kinds = slabs * job.attention.heads;
    const int head = blockIdx.x % kinds / slabs, first_output = blockIdx.x % slabs * OUTPUTS;
    const int lane = lane_id(), part = warp_id() % PARTS, row = warp_id() / PARTS * 16 + lane / 4,
              first_chunk = part * 4 * STEPS + lane % 4;
    let_next_kernel_start();
    const Linear values =
        outputs_of(latent.expand, head * (latent.plain_size + size) + latent.plain_size, size);
    // What lies past the edges is a copy of them, and meets zeros or is not stored.
    uint4 weights[STEPS][2];
    load_weights<2 * STEPS>(values, &weights[0][0], [&](int i) {
        return int2{min(first_output + row + i % 2 * 8, size - 1),
                    min((first_chunk + i / 2 * 4) * CHUNK, job.rank - CHUNK)};
    });
    const Splits splits(job);
    const StagedSpans staged(job.staging, job.batch);
    const int column = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;

    for (int number = blockIdx.x / kinds;; number += gridDim.x / kinds) {
        const TokenRun run = find_absorbed(job.batch, staged, number, COLUMNS / shares);
        Results results = {};
        if (column / shares < run.count)
            results = results_of(job, splits, run.first + column / shares, head, column % shares, shares);
        wait_for_inputs();
        if (run.count == 0) return;
        Blend halves[2];
        results.blend(halves, job.rank, chunk);
        const uint2 low = halves[0].packed_mean(), high = halves[1].packed_mean();
        means[column][chunk] = {low.x, low.y, high.x, high.y};
        if (chunk == 0) peaks_and_weights[column] = {halves[0].peak, halves[0].weight};
        __syncthreads();

        float own[2][4] = {};
#pragma unroll
        for (int k = 0; k < STEPS; k++) {
            const uint4 upper = weights[k][0], lower = weights[k][1],
                        x = means[lane / 4][first_chunk + 4 * k];
            multiply_add(own[0], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
            multiply_add(own[1], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            ((float *)sums[part][lane % 4 * 2 + i % 2])[row + i / 2 * 8] = own[0][i] + own[1][i];
        __syncthreads();

        // A warp a token.
        if (warp_id() < run.count && first_output + 4 * lane < size) {
            Blend blend;
            blend.add<COLUMNS>([&](int i) {
                if (i >= shares) return Blend{};
                static_assert(PARTS == 2, "they are added here");
                const int from = warp_id() * shares + i;
                const auto [peak, weight] = peaks_and_weights[from];
                const float4 a = sums[0][from][lane], b = sums[1][from][lane];
                return Blend{
                    peak,
                    weight,
                    {weight * (a.x + b.x), weight * (a.y + b.y), weight * (a.z + b.z), weight * (a.w + b.w)}};
            });
            ((uint2 *)(out.at(run.first + warp_id(), head) + first_output))[lane] = blend.packed_mean();
        }
        __syncthreads();
    }
}

void expand_results(CudaDevice *device, const LatentJob &job, const Latent *latent, HeadArray out) {
    const int kinds = CEIL_DIV(latent->value_size, OUTPUTS) * job.attention.heads,
              room = MAX(device->multiprocessors / kinds, 1), tokens = job.batch.token_count;
    int shares = COLUMNS;
    while (shares > 1 && tokens * shares > room * COLUMNS) shares /= 2;
    const int runs = MIN(CEIL_DIV(tokens * shares, COLUMNS), room);
    launch<expand_values>(device, {runs * kinds, THREADS}, job, *latent, out, shares);
}
