// The life of every node but the first: it runs the workers that it is told to, and carries their messages.
#pragma once

#include "comm/rank_map.h"
#include "engine/link/options.h"

// Returns once the first node has stopped or is lost, or after SIGINT or SIGTERM. No worker is then left. The
// workers read the model from this node's engine->model_folder.
bool follow_first_node(const NodeOptions *options, NodeFacts *own, const EngineOptions *engine, Error *error);
