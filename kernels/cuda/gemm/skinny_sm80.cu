// The form of the product of few rows for any GPU. Bound by reading the weights.
//
// A block takes one tile of weight rows, and its warps split the inputs. A warp asks for its first weights
// before it waits for the tokens, so memory stays busy while one kernel hands over to the next.
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/gemm/warp_gemm.cuh"

constexpr int LEAST_WARPS = 4;

template <int TOKENS_, int OUTPUTS_, int MOST_WARPS_>
struct Tile {
    static constexpr int TOKENS = TOKENS_, OUTPUTS = OUTPUTS_, MOST_WARPS = MOST_WARPS_;
    static constexpr int RUN = WARP_RUN<OUTPUTS>;
};

template <typename T, Format FORMAT, bool ZERO_CENTRED>
static __global__
__launch_bounds__(T::MOST_WARPS *WARP) void multiply_few_rows(const __grid_constant__ FewRows job) {
    __shared__ float scales[T::TOKENS];
    auto &warp_sums = shared_as<float[T::MOST_WARPS][T::TOKENS][T::OUTPUTS]>();
    const int inputs = job.linear.inputs, warps = blockDim.x / WARP, row = lane_id() / 4,
              output = blockIdx.x * T::OUTPUTS + row;
    using Product = WarpProduct<FORMAT, T::TOKENS, T::OUTPUTS>;
    Product product;
    int input = warp_id() * T::RUN + Product::lane_input();
    auto load_weights = [&] { product.weights.load_weights(job.linear, inputs, output, input); };
    auto load_tokens = [&] { product.load_tokens(job.in, job.tokens, inputs, row, input); };

    pdl_launch_dependents();
    load_weights();
    pdl_wait();
    load_tokens();
    Finisher<T::TOKENS, T::OUTPUTS, LEAST_WARPS * WARP, ZERO_CENTRED> finisher(job, T::OUTPUTS, scales);
    finisher.prepare(blockIdx.x * T::OUTPUTS);

    typename Product::Sums sums = {};
#pragma unroll 1
    for (;;) {
        product.add_to(sums);
        input += warps * T::RUN;
        if (input / T::RUN * T::RUN >= inputs) break;
        load_weights();
        load_tokens();
    }

#pragma unroll
    for (int i = 0; i < Product::OUTPUT_TILES * Product::TOKEN_TILES * 4; i++) {
        const int n = i / 4 % Product::TOKEN_TILES, m = i / 4 / Product::TOKEN_TILES;
        warp_sums[warp_id()][8 * n + lane_id() % 4 * 2 + i % 2][16 * m + i % 4 / 2 * 8 + row] =
            sums[m][n][i % 4];
    }
    __syncthreads();
    if (warp_id() >= LEAST_WARPS) return;
    finisher.finish(&warp_sums[0][0][0], warps);
    finisher.close();
}

template <typename T, Format FORMAT, bool ZERO_CENTRED>
static int launch_tiles(CudaDevice *device, FewRows job) {
    const int blocks = CEIL_DIV(job.linear.outputs, T::OUTPUTS);
    const int most = blocks > device->multiprocessors ? 8 : 16;
    const int warps =
        MAX(equal_takers(CEIL_DIV(job.linear.inputs, T::RUN), MIN(most, T::MOST_WARPS)), LEAST_WARPS);
    const Grid grid = {blocks, warps * WARP, sizeof(float) * warps * T::TOKENS * T::OUTPUTS};
    launch<multiply_few_rows<T, FORMAT, ZERO_CENTRED>>(device, grid, job);
    return blocks;
}

// Each tile reads all the tokens again from L2, so more tokens get taller tiles.
template <Format FORMAT, bool ZERO_CENTRED>
static int launch_form(CudaDevice *device, const FewRows &job) {
    constexpr int MIDDLE_WARPS =
        FORMAT == Format::RAGGED_FP8 || ZERO_CENTRED ? 8 : 16; // for want of registers
    if (job.tokens <= 8) return launch_tiles<Tile<8, SMALLEST_TILE, 16>, FORMAT, ZERO_CENTRED>(device, job);
    if (job.tokens <= 16) return launch_tiles<Tile<16, 32, MIDDLE_WARPS>, FORMAT, ZERO_CENTRED>(device, job);
    return launch_tiles<Tile<FEW_ROWS, 32, 8>, FORMAT, ZERO_CENTRED>(device, job);
}

int multiply_portably(CudaDevice *device, const FewRows &job) {
    const Format format = format_of(job.linear);
    return with_flag(job.zero_centred, [&](auto centred) {
        if (format == Format::BF16) return launch_form<Format::BF16, centred()>(device, job);
        if (format == Format::FP8) return launch_form<Format::FP8, centred()>(device, job);
        return launch_form<Format::RAGGED_FP8, centred()>(device, job);
    });
}
