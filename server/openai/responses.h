// OpenAI's Responses protocol, with nothing stored.
#pragma once

#include "server/generate/protocol.h"

extern const Protocol responses_protocol;
