// What sm_90a adds: the tensor copy engine, its barriers, and products by a whole warpgroup (wgmma).
// Kernels that use these are empty in the code for other GPUs, and launched only where is_hopper.
#pragma once

#include <cuda.h>
#include <initializer_list>

#include "kernels/cuda/primitives.cuh"

constexpr int WARPGROUP = 4 * WARP;
// The engine lays out a box as rows of this many bf16, permuted as wgmma expects them.
constexpr int BOX_WIDTH = 64;

template <int ROWS>
struct alignas(1024) Box {
    Bf16 values[ROWS][BOX_WIDTH]; // or twice as many of FP8

    __device__ uint4 *chunk(int row, int number) {
        return (uint4 *)values[row] + (number ^ row % 8);
    }
};

// One dimension of an array beyond its innermost, and how much of it a copy takes.
struct Dimension {
    size_t size, stride;
    int box;
};

// Of bf16 or FP8. Copies take a box's row of `width`. What lies outside the array reads as zeros. If it
// READS_AHEAD, L2 also fetches what the next box takes, since memory gives longer runs faster.
template <bool READS_AHEAD = false, typename Value>
CUtensorMap tensor_map(const CudaDevice *device, const Value *array, int width, Dimension first,
                       Dimension second = {}, Dimension third = {}, Dimension fourth = {}) {
    cuuint64_t sizes[5] = {(size_t)width}, strides[4];
    cuuint32_t box[5] = {sizeof(Box<1>::values) / sizeof(Value)}, steps[] = {1, 1, 1, 1, 1}, rank = 1;
    for (const Dimension &next : {first, second, third, fourth}) {
        if (next.size == 0) break;
        sizes[rank] = next.size, strides[rank - 1] = next.stride * sizeof(Value), box[rank++] = next.box;
    }
    CUtensorMap map;
    CUresult status = ((decltype(&cuTensorMapEncodeTiled))device->encode_tensor_map)(
        &map, sizeof(Value) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, rank,
        (void *)array, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        READS_AHEAD ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status) die("CUDA error %d in describing an array of %zu x %d", status, first.size, width);
    return map;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Completes a phase once it has had its arrivals and all the bytes that they announced.
struct Mbarrier {
    uint64_t state;

    // The block must meet before others use it.
    __device__ void set_up(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;\n fence.mbarrier_init.release.cluster;" ::"r"(
                         shared_address(this)),
                     "r"(arrivals)
                     : "memory");
    }
    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
    __device__ void arrive_expecting(unsigned bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(bytes)
                     : "memory");
    }
    // Arrives once this thread's copies of chunks and words so far are done.
    __device__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
    }
    // For the phase of that number, from 0; phase -1 is complete from the start. Only a bug makes a copy
    // take seconds, and then the kernel fails rather than hangs.
    __device__ void wait(int phase) {
        asm volatile("{\n .reg .pred done, late;\n .reg .u64 start, now;\n"
                     " mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n @done bra END;\n mov.u64 start, "
                     "%%clock64;\n"
                     "AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n @done bra END;\n"
                     " mov.u64 now, %%clock64;\n sub.u64 now, now, start;\n setp.gt.s64 late, now, "
                     "100000000000;\n @!late bra AGAIN;\n trap;\n"
                     "END:\n}" ::"r"(shared_address(this)),
                     "r"(phase & 1)
                     : "memory");
    }
};

// Where another block of the cluster has the same shared variable.
inline __device__ uint32_t peer_address(const void *own, int peer) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(peer));
    return address;
}

// The value's bytes count towards the peer's barrier, which spares both sides a fence.
inline __device__ void send_to_peer(uint32_t to, float value, uint32_t barrier) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(to),
                 "f"(value), "r"(barrier)
                 : "memory");
}

inline __device__ void arrive_at_peer(Mbarrier &barrier, int peer) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(&barrier, peer))
                 : "memory");
}

// True for one lane of the warp, in a way that the compiler understands.
inline __device__ bool elect_one() {
    int elected;
    asm volatile("{\n .reg .pred p;\n elect.sync _|p, 0xffffffff;\n selp.b32 %0, 1, 0, p;\n}"
                 : "=r"(elected));
    return elected;
}

// A barrier for some of the block's warps; number 0 is that of __syncthreads.
inline __device__ void named_barrier(int number, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Orders no memory but the setting up of barriers.
inline __device__ void cluster_sync() {
    __syncthreads();
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
}

// After ordinary stores to shared memory, before the barrier that leads to products or copies which read it.
inline __device__ void fence_proxy_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

inline __device__ void prefetch_tensor_map(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Starts a copy whose bytes count towards the barrier.
inline __device__ void tma_load(void *to, const CUtensorMap &map, int column, int row, int layer,
                                Mbarrier &barrier, Reuse reuse = Reuse::LIKELY) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
                 "l"(&map), "r"(column), "r"(row), "r"(layer), "r"(shared_address(&barrier)),
                 "l"((uint64_t)reuse)
                 : "memory");
}

inline __device__ void tma_load(void *to, const CUtensorMap &map, int column, int row, Mbarrier &barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
                 "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
                 : "memory");
}

// For five dimensions, of which it takes the second and third from their starts.
inline __device__ void tma_load_5d(void *to, const CUtensorMap &map, int column, int fourth, int fifth,
                                   Mbarrier &barrier, Reuse reuse) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%2, %7, %7, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
                 "l"(&map), "r"(column), "r"(fourth), "r"(fifth), "r"(shared_address(&barrier)),
                 "l"((uint64_t)reuse), "r"(0)
                 : "memory");
}

// To the same place in both blocks of a cluster of two, each of which counts the bytes.
inline __device__ void tma_load_multicast(void *to, const CUtensorMap &map, int column, int row,
                                          Mbarrier &barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
        "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "h"((uint16_t)3)
        : "memory");
}

// An operand of wgmma that starts at some value of a box. A transposed one goes on in the next box.
struct MatrixDescriptor {
    uint64_t bits;

    __device__ MatrixDescriptor(const void *start, int box_bytes = 16,
                                uint64_t between_eights = sizeof(Box<8>)) {
        constexpr uint64_t SWIZZLE_128_BYTES = 1;
        bits = (shared_address(start) & 0x3ffff) >> 4 | (uint64_t)box_bytes >> 4 << 16 |
               between_eights >> 4 << 32 | SWIZZLE_128_BYTES << 62;
    }
    __device__ uint64_t after(unsigned values) const {
        return bits + values / CHUNK;
    }
};

// Products run in the background, from wgmma_fence to the wait for their group. Meanwhile their
// registers are not to be touched; `pin` keeps the compiler from moving that across a wait.
inline __device__ void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

inline __device__ void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
__device__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <int N>
__device__ void fence_accumulators(float (&sums)[N][4]) {
#pragma unroll
    for (int i = 0; i < 4 * N; i++) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

#define SUMS_8(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define SUMS_16(n) SUMS_8(n), SUMS_8(n + 1)
#define SUMS_32(n) SUMS_16(n), SUMS_16(n + 2)
#define SUMS_64(n) SUMS_32(n), SUMS_32(n + 4)
#define SUMS_80(n) SUMS_64(n), SUMS_16(n + 8)
#define SUMS_96(n) SUMS_64(n), SUMS_32(n + 8)
#define SUMS_128(n) SUMS_64(n), SUMS_64(n + 8)
#define SUMS_256(n) SUMS_128(n), SUMS_128(n + 16)
#define NAMES_8 "%0, %1, %2, %3"
#define NAMES_16 NAMES_8 ", %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_128 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_256                                                                                            \
    NAMES_128                                                                                                \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"                       \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"                       \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"           \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_OF(types, N, operands, ...)                                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N types " {" NAMES_##N "}, " operands ";"              \
                 : SUMS_##N(0)                                                                               \
                 : __VA_ARGS__)
#define WGMMA(...) WGMMA_OF("k16.f32.bf16.bf16", __VA_ARGS__)
#define WGMMA_OF_BOXES(SIZE, operands)                                                                       \
    if constexpr (N == SIZE && !IS_FP8) WGMMA(SIZE, operands ", 1, 1, 0, 0", "l"(a), "l"(b), "n"(+ADDS));    \
    if constexpr (N == SIZE && IS_FP8)                                                                       \
    WGMMA_OF("k32.f32.e4m3.e4m3", SIZE, operands ", 1, 1", "l"(a), "l"(b), "n"(+ADDS))

// sums [64, N] = (ADDS ? sums : 0) + a [64, 16] . b [N, 16]^T, or with 32 columns of FP8. Warp w of the group
// has rows 16w on, laid out as in mma.
template <int N, bool ADDS = true, bool IS_FP8 = false>
__device__ void wgmma(float (&sums)[N / 8][4], uint64_t a, uint64_t b) {
    WGMMA_OF_BOXES(8, "%4, %5, %6");
    WGMMA_OF_BOXES(16, "%8, %9, %10");
    WGMMA_OF_BOXES(32, "%16, %17, %18");
    WGMMA_OF_BOXES(64, "%32, %33, %34");
    WGMMA_OF_BOXES(80, "%40, %41, %42");
    WGMMA_OF_BOXES(96, "%48, %49, %50");
    WGMMA_OF_BOXES(128, "%64, %65, %66");
    WGMMA_OF_BOXES(256, "%128, %129, %130");
}

// sums [64, N] += a [64, 16], from registers, . b [16, N]
template <int N>
__device__ void wgmma(float (&sums)[N / 8][4], uint4 a, uint64_t b) {
    if constexpr (N == 64)
        WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
    if constexpr (N == 128)
        WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
    if constexpr (N == 256)
        WGMMA(256, "{%128, %129, %130, %131}, %132, 1, 1, 1, 1", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w),
              "l"(b));
}

#else
struct Mbarrier {
    uint64_t state;
};
#endif
