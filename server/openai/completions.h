// OpenAI's two protocols of completions: of a chat, and of a text.
#pragma once

#include "server/generate/protocol.h"

extern const Protocol chat_protocol, completion_protocol;

// Appends one more member, a list of ids, to an open object.
void openai_write_ids(Buffer *out, const char *name, const Tokens *ids);
