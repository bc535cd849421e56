// The shape that a request's replies must have, from whichever fields ask for one.
#pragma once

#include "server/generate/request.h"

// Fills in `shape` and `shape_source`, if the replies are constrained. A chat's tools are read first.
void structure_read(const Service *service, const Fields *body, Request *request);
