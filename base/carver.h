// Hands out the arrays of a stretch of memory, one after another. With no memory it only counts their bytes.
#pragma once

#include <stddef.h>

#include "base/numbers.h"

typedef struct {
    char *memory;
    size_t *bytes; // taken so far
} Carver;

static inline void *carve(Carver carver, size_t count, size_t size) {
    enum { ALIGNMENT = 256 };
    size_t start = *carver.bytes;
    *carver.bytes += ROUND_UP(count * size, ALIGNMENT);
    return carver.memory ? carver.memory + start : NULL;
}
