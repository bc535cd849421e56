// OpenAI's protocol of embeddings. Each input is a prompt with one choice, which ends with its embedding.
#pragma once

#include "server/generate/protocol.h"

extern const Protocol embedding_protocol;
