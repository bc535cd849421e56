// The fields that favour or ban tokens: logit_bias, allowed_token_ids and min_tokens.
#pragma once

#include "server/generate/request.h"

// The request's prompts and shape are read first.
void token_rules_read(const Service *service, const Fields *body, Request *request);
