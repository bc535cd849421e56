// From the body of /v1/messages to a request, or to the count of its tokens. Safe on any thread.
#pragma once

#include "server/generate/request.h"

// NULL if refused.
Request *messages_read(const Service *service, const Fields *body);
// Appends its JSON to `reply`, or refuses.
void messages_count_tokens(const Service *service, const Fields *body, Buffer *reply);
