// A refusal in OpenAI's shape, which is also that of every route without a protocol of its own.
#pragma once

#include "server/generate/refusal.h"

void openai_write_refusal(const Refusal *refusal, Buffer *out);
