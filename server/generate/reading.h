// From a body to a request to generate. Safe on any thread.
#pragma once

#include "server/generate/request.h"

// NULL if refused.
Request *request_read_chat(const Service *service, const Fields *body);
Request *request_read_completion(const Service *service, const Fields *body);
