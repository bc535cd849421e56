// A refusal in OpenAI's shape, which is also that of every route without a protocol of its own.
#pragma once

#include "server/generate/refusal.h"

void openai_write_refusal(const Refusal *refusal, Buffer *out);
// With a word as its code in place of the status, unless that is NULL.
void openai_write_coded_refusal(const Refusal *refusal, const char *code, Buffer *out);
