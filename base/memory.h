// Host memory. Running out of it ends the process, so nothing here returns NULL.
#pragma once

#include <stddef.h>
#include <stdlib.h>
#include <string.h>

// Zeroed; release with free(), or with deallocate where a meter of base/quota.h may run.
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull));
void *reallocate(void *memory, size_t count, size_t size) __attribute__((returns_nonnull));
void deallocate(void *memory);
#define NEW(type, count) ((type *)allocate(count, sizeof(type)))

// A growing array. Zero is empty; release with free(array.items).
#define ARRAY(type)                                                                                          \
    struct {                                                                                                 \
        type *items;                                                                                         \
        size_t count, capacity;                                                                              \
    }
#define ARRAY_RESERVE(array, wanted)                                                                         \
    ((array)->items = array_reserve((array)->items, &(array)->capacity, wanted, sizeof *(array)->items))
#define ARRAY_PUSH(array, ...)                                                                               \
    (ARRAY_RESERVE(array, (array)->count + 1), (array)->items[(array)->count] = (__VA_ARGS__),               \
     (void)(array)->count++)
#define ARRAY_APPEND(array, more, more_count)                                                                \
    (ARRAY_RESERVE(array, (array)->count + (more_count)),                                                    \
     copy_items((array)->items + (array)->count, more, more_count, sizeof *(array)->items),                  \
     (void)((array)->count += (more_count)))

// As memcpy, but `from` may be NULL if there are none.
static inline void *copy_items(void *to, const void *from, size_t count, size_t size) {
    return count ? memcpy(to, from, count * size) : to;
}

static inline void *array_reserve(void *items, size_t *capacity, size_t wanted, size_t item_size) {
    if (items && wanted <= *capacity) return items;
    *capacity = wanted + wanted / 2 + 8;
    return reallocate(items, *capacity, item_size);
}

// Many allocations with one lifetime. Zero is empty.
typedef struct {
    struct ArenaChunk *chunk;
    size_t total; // bytes handed out, for callers that set a bound
} Arena;

// Zeroed, and aligned for any type.
void *arena_allocate(Arena *arena, size_t count, size_t size) __attribute__((returns_nonnull));
#define ARENA_NEW(arena, type, count) ((type *)arena_allocate(arena, count, sizeof(type)))
#define ARENA_COPY(arena, items, count)                                                                      \
    copy_items(arena_allocate(arena, count, sizeof *(items)), items, count, sizeof *(items))
void arena_free(Arena *arena);
