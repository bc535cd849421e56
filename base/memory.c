#include "base/memory.h"

#include <malloc.h>
#include <stdalign.h>
#include <stdint.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/quota.h"

enum { SMALLEST_CHUNK = 4096, LARGEST_CHUNK = 1 << 20 };

typedef struct ArenaChunk {
    struct ArenaChunk *previous;
    size_t used, capacity;
    alignas(max_align_t) char bytes[];
} ArenaChunk;

static void *or_die(void *memory, size_t count, size_t size) {
    if (!memory) die("out of memory: cannot allocate %zu items of %zu bytes", count, size);
    return memory;
}

// With malloc's own header.
static size_t footprint(void *memory) {
    return memory ? malloc_usable_size(memory) + sizeof(size_t) : 0;
}

void *allocate(size_t count, size_t size) {
    void *memory = or_die(calloc(MAX(count, 1), size), count, size);
    if (meter_runs()) meter_record(0, footprint(memory));
    return memory;
}

void *reallocate(void *memory, size_t count, size_t size) {
    size_t before = meter_runs() ? footprint(memory) : 0;
    memory = or_die(reallocarray(memory, MAX(count, 1), size), count, size);
    if (meter_runs()) meter_record(before, footprint(memory));
    return memory;
}

void deallocate(void *memory) {
    if (meter_runs()) meter_record(footprint(memory), 0);
    free(memory);
}

void *arena_allocate(Arena *arena, size_t count, size_t size) {
    INVARIANT(size > 0 && count < SIZE_MAX / 2 / size);
    size_t bytes = ROUND_UP(count * size, alignof(max_align_t));
    size_t spare = MIN(arena->total + SMALLEST_CHUNK, LARGEST_CHUNK);
#ifdef LOCKSTEP_FUZZ // a chunk for each allocation, so that AddressSanitizer sees where it ends
    bytes = MAX(count * size, 1);
    spare = 0;
#endif
    ArenaChunk *chunk = arena->chunk;
    if (!chunk || bytes > chunk->capacity - chunk->used) {
        size_t capacity = bytes + spare;
        chunk = allocate(1, sizeof *chunk + capacity);
        chunk->previous = arena->chunk;
        chunk->capacity = capacity;
        arena->chunk = chunk;
    }
    arena->total += bytes;
    chunk->used += bytes;
    return chunk->bytes + chunk->used - bytes;
}

void arena_free(Arena *arena) {
    while (arena->chunk) {
        ArenaChunk *previous = arena->chunk->previous;
        deallocate(arena->chunk);
        arena->chunk = previous;
    }
    arena->total = 0;
}
