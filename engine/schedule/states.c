#include "engine/schedule/states.h"

#include "base/memory.h"

void states_open(StatePool *pool, int count) {
    *pool = (StatePool){.count = count, .free_count = count, .slots = NEW(State, 1 + count)};
    TAILQ_INIT(&pool->free);
    for (int slot = 1; slot <= count; slot++) TAILQ_INSERT_TAIL(&pool->free, &pool->slots[slot], in_free);
}

void states_close(StatePool *pool) {
    free(pool->slots);
}

void states_hold(StatePool *pool, int32_t slot) {
    State *state = &pool->slots[slot];
    if (state->references++ > 0) return;
    TAILQ_REMOVE(&pool->free, state, in_free);
    pool->free_count--;
}

int32_t states_take(StatePool *pool, int32_t *keeper) {
    State *state = TAILQ_FIRST(&pool->free);
    int32_t slot = (int32_t)(state - pool->slots);
    if (state->keeper) *state->keeper = 0;
    state->keeper = keeper;
    if (keeper) *keeper = slot;
    states_hold(pool, slot);
    return slot;
}

void states_drop(StatePool *pool, int32_t *held) {
    if (!*held) return;
    State *state = &pool->slots[*held];
    *held = 0;
    if (--state->references > 0) return;
    if (state->keeper) {
        TAILQ_INSERT_TAIL(&pool->free, state, in_free);
    } else {
        TAILQ_INSERT_HEAD(&pool->free, state, in_free);
    }
    pool->free_count++;
}

void states_forget(StatePool *pool, int32_t *keeper) {
    if (!*keeper || pool->slots[*keeper].references > 0) return;
    states_hold(pool, *keeper);
    pool->slots[*keeper].keeper = NULL;
    states_drop(pool, keeper);
}

void states_move(StatePool *pool, int32_t *keeper, int32_t *heir) {
    if (!*keeper || *heir) return;
    pool->slots[*keeper].keeper = heir;
    *heir = *keeper;
    *keeper = 0;
}
