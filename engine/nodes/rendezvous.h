// The nodes come together, and check that they are alike. Afterwards no port is open.
#pragma once

#include "comm/rank_map.h"
#include "engine/link/options.h"
#include "engine/nodes/wire.h"

// For the first node, whose own facts are nodes[0]. Fills in the others, and opens a wire to each. After an
// error, which those that came are told, no wire is open.
bool rendezvous_host(const NodeOptions *options, NodeFacts *nodes, Wire *wires, Error *error);
// For the others. Returns once it has said who it is; a refusal comes over the wire, as a goodbye.
bool rendezvous_join(const NodeOptions *options, NodeFacts *own, Wire *wire, Error *error);
