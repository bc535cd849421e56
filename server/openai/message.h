// A choice's message as a completion's JSON, which has no order among reasoning, text and calls. Each of
// these takes away what it writes.
#pragma once

#include "server/generate/choice.h"

// The `message` of a whole reply.
void message_write(Choice *choice, Buffer *out);
// A chunk's `delta`: what is new in the message.
void message_write_delta(Choice *choice, Buffer *out);
// The `text` of a text's completion.
void message_write_text(Choice *choice, Buffer *out);
