// Anthropic's Messages protocol.
#pragma once

#include "server/generate/protocol.h"

extern const Protocol messages_protocol;
