// How a model's recurrent state changes a sequence's spans. Only for pools that have such state.
//
// The state sums up all tokens so far and cannot be wound back. So a sequence can skip only to a snapshot,
// and the token whose draw may be postponed must leave the state before it alone.
#pragma once

#include "engine/schedule/sequence.h"

// How many of its next `count` tokens the sequence computes in one step: at least one.
int recurrence_cut(const BlockPool *pool, const Sequence *sequence, int count, bool uses_cache);
// Gives the span its slots, which stay held until blocks_settle.
void recurrence_place(BlockPool *pool, ScheduledSpan *span, bool uses_cache);
// Puts the state back to before the sequence's last span, whose draw was postponed.
void recurrence_undo(Sequence *sequence);
// Whether the span leaves a snapshot that the other sequence, within `skippable` tokens, can skip to.
bool recurrence_leaves_snapshot_for(const ScheduledSpan *span, const Sequence *other, int skippable);
