// Seeded random numbers (SplitMix64). Not for secrets.
#pragma once

#include <stdint.h>

// Marks a function that GPU kernels call too.
#ifdef __CUDACC__
#define HOST_AND_DEVICE __host__ __device__
#else
#define HOST_AND_DEVICE
#endif

#define RANDOM_STEP 0x9e3779b97f4a7c15U

// The index-th number of the seed's sequence.
HOST_AND_DEVICE static inline uint64_t random_at(uint64_t seed, uint64_t index) {
    uint64_t x = seed + (index + 1) * RANDOM_STEP;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

// The seed of the same sequence without its first `count` numbers.
static inline uint64_t random_skip(uint64_t seed, uint64_t count) {
    return seed + count * RANDOM_STEP;
}

typedef struct {
    uint64_t seed, drawn;
} Random;

static inline uint64_t random_next(Random *random) {
    return random_at(random->seed, random->drawn++);
}

// In [low, high].
static inline int random_between(Random *random, int low, int high) {
    return low + (int)(random_next(random) % (uint64_t)((int64_t)high - low + 1));
}

// In (0, 1).
static inline double random_fraction(Random *random) {
    return ((double)(random_next(random) >> 12) + 0.5) * 0x1p-52;
}
