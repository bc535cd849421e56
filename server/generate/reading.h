// From a body to a request to generate. Safe on any thread.
#pragma once

#include "server/generate/request.h"

// NULL if refused.
Request *request_read_chat(const Service *service, const Fields *body);
// For the result of translation_finish, even if that was refused.
Request *request_read_translated(const Service *service, const Fields *chat);
Request *request_read_completion(const Service *service, const Fields *body);
Request *request_read_embedding(const Service *service, const Fields *body, EmbeddingForm form);
