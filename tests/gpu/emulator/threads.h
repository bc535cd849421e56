// Runs a kernel's threads as fibers, one at a time and in a seeded order. A warp runs as far ahead of the
// others as its barriers let it, and so does a lane within its warp.
#pragma once

#include <functional>
#include <stddef.h>
#include <stdint.h>
#include <vector>

struct dim3 {
    unsigned x;
    dim3(unsigned x = 1) : x(x) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int LANES = 32;
constexpr size_t MOST_SHARED_BYTES = 99 << 10; // as on sm_86
constexpr int POISON = 0xff;                   // NaN in every float format

int setting(const char *variable, int otherwise);
int multiprocessors();

struct Block;

struct Kernel {
    const char *name;
    std::function<void()> run_thread;
    unsigned blocks, threads;
    size_t shared_bytes;

    std::vector<unsigned> unstarted;
    std::vector<Block *> resident;
    bool has_inputs = false, has_waited = false;

    // Runs a few blocks up to their pdl_wait, as a dependent launch may while earlier kernels run.
    void start_early();
    void finish();
};

// The rest is for a kernel's threads.

// Returns once the whole warp has called it, and `combine` has been given every lane's `operands`, which
// are null for lanes that have ended.
using Combine = void (*)(void *const *operands);
void meet_warp(Combine combine, void *operands);
void meet_block();
void meet_earlier_kernels();
// Lets other blocks and processes run.
void give_way();

// Until a wait covers it, its destination holds poison.
void start_copy(void *to, const void *from_or_null, size_t size);
void cp_async_commit();
void land_copies(size_t pending_groups);

char *dynamic_shared_memory();
void fail(const char *complaint) __attribute__((noreturn));

} // namespace emulator
