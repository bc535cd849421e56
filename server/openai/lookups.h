// The routes that answer without running the model. Each appends its JSON to `reply`, or refuses.
#pragma once

#include "server/generate/fields.h"
#include "server/generate/service.h"

void lookup_health(const Service *service, Buffer *reply, Refusal *refusal);
void lookup_tokenizer(const Service *service, Buffer *reply, Refusal *refusal);
void lookup_version(const Service *service, Buffer *reply, Refusal *refusal);
void lookup_models(const Service *service, Buffer *reply, Refusal *refusal);

// /tokenize and /detokenize; safe on any thread.
void lookup_tokens(const Service *service, const Fields *body, Buffer *reply);
void lookup_text(const Service *service, const Fields *body, Buffer *reply);
