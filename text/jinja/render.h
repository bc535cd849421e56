// The state of one rendering: its memory, its output and its limits. A failure jumps straight back to
// jinja_render, so nothing below that may own memory that did not come from render_allocate.
#pragma once

#include <setjmp.h>
#include <time.h>

#include "base/json.h"
#include "base/numbers.h"

#ifdef LOCKSTEP_FUZZ // endless templates end soon, and work that is not paid for stands out as a timeout
enum { RENDER_MAX_STEPS = 100000 };
#else
enum { RENDER_MAX_STEPS = 250000000 };
#endif
// Below that, the limit grows with the input, so that an endless template is refused soon. A value earns
// enough for a template that goes through thousands of messages for each of them.
enum { STEPS_FOR_ANY_INPUT = 10000000, STEPS_FOR_A_VALUE = 20000, STEPS_FOR_A_BYTE = 64 };
enum { BYTES_PER_STEP = 16 };

typedef enum { JUMP_NONE, JUMP_BREAK, JUMP_CONTINUE } Jump;

typedef struct {
    void *memory;
    size_t size;
} Allocation;

typedef struct {
    struct Value *globals; // the outermost scope, by a name's number
    time_t now;
    Jump jump; // on its way out to the loop
    int line, depth;
    size_t steps, most_steps;

    ARRAY(Allocation) allocations; // oldest first
    size_t allocated;              // bytes
    size_t oldest_changed;         // see render_note_change

    // Strings are built at the end of the output too, and then taken off it: see value_take_output.
    Buffer *out;
    size_t out_start;

    Error *error;
    jmp_buf failed;
} Render;

void render_fail(Render *render, const char *format, ...) __attribute__((format(printf, 2, 3), noreturn));

// Whatever takes time in proportion to its input pays for it here. A step is about one node of the tree.
static inline void render_spend(Render *render, size_t steps) {
    render->steps += steps;
    if (render->steps > render->most_steps)
        render_fail(render, "more than %zu steps; shorten the conversation", render->most_steps);
}

static inline void render_earn(Render *render, size_t steps) {
    render->most_steps = MIN(render->most_steps + steps, RENDER_MAX_STEPS);
}

// Around everything that recurses.
void render_descend(Render *render);

static inline void render_ascend(Render *render) {
    render->depth--;
}

// Not zeroed.
void *render_allocate(Render *render, size_t count, size_t size) __attribute__((returns_nonnull));
#define RENDER_NEW(render, type, ...)                                                                        \
    ((type *)memcpy(render_allocate(render, 1, sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))
// Frees all but the oldest `count` allocations.
void render_release(Render *render, size_t count);

// What a loop's pass allocates is freed when the pass ends, unless an older object may point to it.
typedef struct {
    size_t age, oldest_changed;
} Region;

// An object's age is the number of allocations before it.
static inline size_t render_age(const Render *render) {
    return render->allocations.count;
}

Region render_open_region(Render *render);
void render_close_region(Render *render, Region region);
// Says that the object of this age was given a pointer to newer memory.
void render_note_change(Render *render, size_t age);

// Pays for `size` more bytes of output, which the caller appends.
void render_reserve(Render *render, size_t size);
void render_put(Render *render, Str text);
void render_put_character(Render *render, int32_t character);
void render_put_repeated(Render *render, Str text, int64_t times);
