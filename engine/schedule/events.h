// The events that wait for the engine's caller.
#pragma once

#include "engine/schedule/sequence.h"

enum { NO_SCORE = -1 };

// With a `finish`, it carries the caller's hold on the sequence.
typedef struct {
    Sequence *sequence;
    EngineEvent event; // its score is not set, as `scores` may move
    int score_index;   // or NO_SCORE
} QueuedEvent;

// Zero is empty.
typedef struct {
    ARRAY(QueuedEvent) queue;
    ARRAY(Score) scores;
} Events;

// The score may be NULL. The result can be filled in further until the next call.
EngineEvent *events_add(Events *events, Sequence *sequence, int32_t token, const Score *score);
EngineEvent events_at(const Events *events, size_t index);
// Forgets the events, and drops the sequences that they finish.
void events_clear(Events *events);
void events_free(Events *events);
