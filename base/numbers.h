// Arithmetic that C leaves out. The macros evaluate their arguments twice.
#pragma once

#include <sys/param.h> // MIN and MAX, which libuv brings in from here too

#define CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

#define MIB (1024.0 * 1024.0)
#define GIB (1024.0 * MIB)

typedef struct {
    int first, count;
} Range;
