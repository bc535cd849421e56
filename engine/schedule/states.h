// The slots of recurrent state, as the block pool keeps them. A slot is empty, a running sequence's own, or a
// snapshot: the state after the last token of some block. Slots are numbered from 1, and 0 is none.
#pragma once

#include <stdint.h>
#include <sys/queue.h>

typedef struct State {
    int references;
    int32_t *keeper; // of a snapshot: where its block has its number, which is cleared when it is evicted
    TAILQ_ENTRY(State) in_free;
} State;

typedef struct {
    int count, free_count;
    State *slots;                       // [1 + count]
    TAILQ_HEAD(FreeStates, State) free; // empty slots, then snapshots from the least recently used
} StatePool;

void states_open(StatePool *pool, int count);
void states_close(StatePool *pool);

// Holds the first free slot, of which there must be one. With a keeper it becomes that one's snapshot.
int32_t states_take(StatePool *pool, int32_t *keeper);
void states_hold(StatePool *pool, int32_t slot);

// These do nothing if the first number that they are pointed to is 0, and else clear it.
void states_drop(StatePool *pool, int32_t *held);
// Empties a snapshot, unless somebody holds it.
void states_forget(StatePool *pool, int32_t *keeper);
// Gives a snapshot to another keeper, unless that has one.
void states_move(StatePool *pool, int32_t *keeper, int32_t *heir);
