// One limit on the memory of all requests together. Whatever holds memory for a request has a Holding, which
// belongs to one thread at a time. The Quota is safe from any thread.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "base/error.h"

typedef struct {
    size_t limit;
    atomic_size_t used;
} Quota;

// Set the quota; zero the rest. It counts as the larger of its size and its reservation.
typedef struct {
    Quota *quota;
    size_t size, reserved;
    size_t denied; // the reservation that it was refused, or 0
} Holding;

// The most that one holding can ever reserve.
size_t quota_largest(const Quota *quota);
// Whether so much is free that memory may go to what could do without it.
bool quota_has_spare(const Quota *quota);
// Whether holdings have outgrown their reservations so far that none may grow any more.
bool quota_is_overdrawn(const Quota *quota);

// For memory that is already taken.
void holding_resize(Holding *holding, size_t size);
// Makes sure of room for this size in all. Small holdings may go a little past the limit, so that large ones
// cannot shut them out. After one refusal, all are refused.
bool holding_reserve(Holding *holding, size_t size);
// Gives up the reservation, and keeps the size.
void holding_settle(Holding *holding);
void holding_release(Holding *holding);
// Says why it was refused. Returns whether the same may be granted later.
bool holding_explain(const Holding *holding, Error *error);

// Until meter_stop, what this thread allocates and deallocates changes the holding's size. A plain free()
// does not, and so errs on the safe side.
void meter_start(Holding *holding);
void meter_stop(void);
// For base/memory.c.
bool meter_runs(void);
void meter_record(size_t freed, size_t taken);
// Code whose memory grows with a client's input asks here first, and fails in any way if refused: whoever
// started the meter sees the refusal in the holding, and discards the result. True if no meter runs.
bool meter_reserve(size_t more);
// As meter_start, for work that cannot be discarded: meter_reserve refuses it nothing.
void meter_start_unlimited(Holding *holding);
