// One rank's communicator: the transports of a path, tested and timed. Each message takes the fastest.
#pragma once

#include "comm/choice.h"
#include "comm/transport.h"

typedef struct Comm Comm;

// The link's watch is the communicator's to set. NULL on error.
Comm *comm_create(const Link *link, const PathSettings *settings, Error *error);
// Sets up the transports of one of the path's trials, then checks and times them. This is where a bad
// machine hangs, so another process must hold the deadline. After a failure, the process is to end.
bool comm_try(Comm *comm, CommPath trial, TrialFacts *outcome);
// Call it after the device is closed, which may have work left that uses the communicator.
void comm_close(Comm *comm);

// Which transport takes which sizes, for the log.
void comm_describe(const Comm *comm, Buffer *out);

// As in Transport.
void comm_all_reduce_add_rmsnorm(Comm *comm, Residual *residual, Bf16 *term, const RmsNorm *norm);
void comm_gather(Comm *comm, const Gather *gather);
// Whether work that has finished gave up on a peer. Its results, and all later ones, are worthless.
bool comm_has_stalled(const Comm *comm);
