// Memory, output and the limits on them.
#include "text/jinja/render.h"

#include "base/numbers.h"
#include "base/quota.h"
#include "base/utf8.h"

enum { MAX_DEPTH = 2000, MAX_MEMORY_MIB = 512, MAX_OUTPUT_MIB = 64 };
enum { ALLOCATION_OVERHEAD = 48 }; // malloc's and ours, so that many small ones count too

void render_fail(Render *render, const char *format, ...) {
    Error cause;
    FORMAT_INTO(cause.message, format);
    error_set(render->error, "chat template, line %d: %s", render->line, cause.message);
    longjmp(render->failed, 1);
}

void render_descend(Render *render) {
    render_spend(render, 1);
    if (++render->depth > MAX_DEPTH) render_fail(render, "recursion deeper than %d levels", MAX_DEPTH);
}

static void reserve_memory(Render *render, size_t bytes) {
    if (!meter_reserve(bytes)) render_fail(render, "more memory than the server has left");
}

void *render_allocate(Render *render, size_t count, size_t size) {
    const size_t limit = (size_t)MAX_MEMORY_MIB << 20;
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > limit || render->allocated + bytes > limit) {
        render_fail(render, "more than %d MiB of memory; shorten the conversation", MAX_MEMORY_MIB);
    }
    render_spend(render, 1 + bytes / BYTES_PER_STEP / 4);
    reserve_memory(render, bytes);
    Allocation allocation = {reallocate(NULL, bytes, 1), bytes + ALLOCATION_OVERHEAD};
    ARRAY_PUSH(&render->allocations, allocation);
    render->allocated += allocation.size;
    return allocation.memory;
}

void render_release(Render *render, size_t count) {
    while (render->allocations.count > count) {
        Allocation newest = render->allocations.items[--render->allocations.count];
        render->allocated -= newest.size;
        deallocate(newest.memory);
    }
}

Region render_open_region(Render *render) {
    Region region = {render_age(render), render->oldest_changed};
    render->oldest_changed = SIZE_MAX;
    return region;
}

void render_close_region(Render *render, Region region) {
    if (render->oldest_changed >= region.age) render_release(render, region.age);
    render_note_change(render, region.oldest_changed);
}

void render_note_change(Render *render, size_t age) {
    render->oldest_changed = MIN(render->oldest_changed, age);
}

void render_reserve(Render *render, size_t size) {
    const size_t limit = (size_t)MAX_OUTPUT_MIB << 20;
    if (size > limit || render->out->size - render->out_start + size > limit) {
        render_fail(render, "more than %d MiB of text; shorten the conversation", MAX_OUTPUT_MIB);
    }
    render_spend(render, 1 + size / BYTES_PER_STEP);
    reserve_memory(render, render->out->size + 3 * size); // for the buffer to grow, or to be copied
}

void render_put(Render *render, Str text) {
    render_reserve(render, text.size);
    buffer_append(render->out, text);
}

void render_put_character(Render *render, int32_t character) {
    render_reserve(render, 1);
    utf8_append(render->out, character);
}

void render_put_repeated(Render *render, Str text, int64_t times) {
    if (times <= 0 || text.size == 0) return;
    size_t size;
    if (__builtin_mul_overflow(text.size, times, &size)) size = SIZE_MAX;
    render_reserve(render, size);
    char *room = buffer_extend(render->out, size);
    memcpy(room, text.data, text.size);
    for (size_t done = text.size; done < size; done *= 2) memcpy(room + done, room, MIN(done, size - done));
}
