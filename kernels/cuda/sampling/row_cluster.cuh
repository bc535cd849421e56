// The blocks that share one row of logits: a thread block cluster where rows are few and the GPU has them,
// else one block. They reduce through distributed shared memory.
#pragma once

#include <cooperative_groups.h>

#include "kernels/cuda/argmax.cuh"

constexpr int BLOCK_THREADS = WARP * WARP, MAX_CLUSTER_SIZE = 8;
constexpr int VECTOR_SIZE = 4; // the tokens of one load

inline Grid row_cluster_grid(const CudaDevice *device, int rows) {
    int size = device->has_clusters ? MAX_CLUSTER_SIZE : 1;
    // Large clusters cannot fill a GPU, whose groups of multiprocessors differ in size.
    while (size > 1 && rows * size > device->multiprocessors * (size > 2 ? 0.75 : 1)) size /= 2;
    return {rows * size, BLOCK_THREADS, 0, size};
}

struct RowCluster {
    struct alignas(16) Vector {
        float logits[VECTOR_SIZE];
    };

    int size = 1, row;
    int begin, end;  // this block's tokens
    bool is_aligned; // whether rows are whole vectors
    mutable unsigned reductions = 0;

    __device__ RowCluster(int vocabulary) : is_aligned(vocabulary % VECTOR_SIZE == 0) {
#if __CUDA_ARCH__ >= 900
        size = cooperative_groups::this_cluster().num_blocks();
#endif
        row = blockIdx.x / size;
        int slice = ROUND_UP(CEIL_DIV(vocabulary, size), WARP);
        begin = blockIdx.x % size * slice;
        end = min(begin + slice, vocabulary);
        sync(); // all have started, so their shared memory can be written
    }

    __device__ bool is_leader() const {
        return begin == 0 && threadIdx.x == 0;
    }

    __device__ void sync() const {
#if __CUDA_ARCH__ >= 900
        if (size > 1) return cooperative_groups::this_cluster().sync();
#endif
        __syncthreads();
    }

    // One block's copy of a shared variable.
    template <typename T>
    __device__ T *copy_of(T *shared, int block) const {
#if __CUDA_ARCH__ >= 900
        if (size > 1) return cooperative_groups::this_cluster().map_shared_rank(shared, block);
#endif
        return shared;
    }

    __device__ int sum_of_copies(int *shared) const {
        int sum = 0;
#pragma unroll
        for (int i = 0; i < MAX_CLUSTER_SIZE; i++) sum += i < size ? *copy_of(shared, i) : 0;
        return sum;
    }

    // Over all threads of the cluster; all get the result.
    template <typename T, typename Combine>
    __device__ T reduce(T value, Combine combine) const {
        // No block gets two reductions ahead of another.
        __shared__ T of_warps[WARP], of_blocks[2][MAX_CLUSTER_SIZE];
        T *results = of_blocks[reductions++ % 2];
        value = reduce_lanes(value, combine);
        if (lane_id() == 0) of_warps[warp_id()] = value;
        __syncthreads();
        if (warp_id() == 0) {
            value = reduce_lanes(of_warps[lane_id()], combine);
            if (lane_id() < size) *copy_of(&results[blockIdx.x % size], lane_id()) = value;
        }
        sync();
        value = results[0];
        for (int i = 1; i < size; i++) value = combine(value, results[i]);
        return value;
    }

    // Calls visit(token, logits) for this thread's vectors of VECTOR_SIZE tokens, in order and with its whole
    // warp. Those past `end` are -INFINITY.
    template <typename Visit>
    __device__ void for_each_vector(const float *logits, Visit visit) const {
        constexpr int AT_ONCE = 4, STRIDE = VECTOR_SIZE * BLOCK_THREADS;
        const int offset = VECTOR_SIZE * lane_id();
        for (int first = begin + VECTOR_SIZE * WARP * warp_id(); first < end; first += AT_ONCE * STRIDE) {
            Vector vectors[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) vectors[i] = load(logits, first + i * STRIDE + offset);
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                // The mask tells the compiler what is so already.
                if (first + i * STRIDE < end)
                    visit((first + i * STRIDE + offset) & -VECTOR_SIZE, vectors[i].logits);
            }
        }
    }

    // The same, as visit(token, logit).
    template <typename Visit>
    __device__ void for_each(const float *logits, Visit visit) const {
        for_each_vector(logits, [&](int token, const float *vector) {
#pragma unroll
            for (int i = 0; i < VECTOR_SIZE; i++) visit(token + i, vector[i]);
        });
    }

  private:
    __device__ Vector load(const float *logits, int token) const {
        Vector vector = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
        if (is_aligned) return token < end ? *(const Vector *)(logits + token) : vector;
#pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) {
            if (token + i < end) vector.logits[i] = logits[token + i];
        }
        return vector;
    }
};
