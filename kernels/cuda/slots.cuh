// Keeps Hopper's decode kernels at one block on each multiprocessor. It changes no result.
//
// A multiprocessor has two slots, each half of its shared memory: one for the running kernel, and one in
// which the next fetches its weights. A block takes whichever slot comes free first. So after a kernel that
// left them unevenly, some multiprocessors would get two blocks of the next and take twice as long, and pass
// that on.
#pragma once

#include "kernels/cuda/primitives.cuh"

// The grid with a block for every multiprocessor, unless it has more. After an uneven kernel its blocks are
// too large for two to share a multiprocessor, but still fit beside any other kernel's.
inline Grid in_slots(const CudaDevice *device, Grid grid, size_t static_bytes = 0) {
    constexpr size_t EXCESS_BYTES = 2 << 10;
    if (!device->is_hopper) return grid;
    grid.takes_slots = grid.blocks <= device->multiprocessors;
    grid.blocks = MAX(grid.blocks, device->multiprocessors);
    const size_t bytes = HOPPER_SLOT_BYTES + (grid.takes_slots && !device->slots_are_even ? EXCESS_BYTES : 0);
    grid.shared_bytes = MAX(grid.shared_bytes, bytes - static_bytes);
    return grid;
}

// For a block without work. The next kernel's last blocks are placed just as the PDL wait ends, so it stays a
// little longer.
inline __device__ void hold_slot() {
    pdl_wait();
#ifdef __CUDA_ARCH__
    constexpr int CYCLES = 1000;
    for (const long long start = clock64(); threadIdx.x == 0 && clock64() - start < CYCLES;) continue;
#endif
}
