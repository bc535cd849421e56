// How much memory the front process will take for a request's choices, whatever protocol they are sent in.
#pragma once

#include "server/generate/request.h"

// For each token that the engine holds, in an array that grows by halves, with its share of a block table.
enum { ENGINE_BYTES_A_TOKEN = 8 };

// Reserves it in the request's holding, so that the reply need not be given up later. False if refused. Safe
// on any thread.
bool footprint_reserve(const Service *service, Request *request);
