// A request's prompts, from any of their forms to token ids that fit the model.
#pragma once

#include "server/generate/chat.h"
#include "server/generate/request.h"

// The most bytes of text that echo, over all choices, or /detokenize gives back.
enum { MAX_RETURNED_TEXT = 64 << 20 };

// Fills in the prompts of a request whose lengths and reply form are read. `chat` is NULL for a completion or
// an embedding.
void prompts_read(const Service *service, const Fields *body, const ChatPrompt *chat, Request *request);

// Appends the ids of text that came from the field `name`. Its mask is a chat's, or else the text itself.
// False if refused.
bool prompt_encode(const Service *service, const Fields *body, const char *name, Str text, Str mask,
                   bool add_special, Tokens *out);
// The text of the ids, special tokens included. Empty without a tokenizer.
Str prompt_decode(const Service *service, Arena *arena, const int32_t *ids, size_t count);
