// A chat choice's parsed message, as JSON.
#pragma once

#include "server/generate/choice.h"

// The `message` of a whole reply.
void message_write(Choice *choice, Buffer *out);
// A chunk's `delta`: what is new in the message, which it takes away.
void message_write_delta(Choice *choice, Buffer *out);
