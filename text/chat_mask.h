// Keeps what a conversation says from becoming control tokens such as <|im_end|>, with which a user's text or
// a tool's result could end its turn and forge another. The conversation is rendered again with those
// spellings blotted out. That gives a mask for tokenizer_encode_masked, in which only the template's own are
// left.
#pragma once

#include "text/chat_template.h"
#include "text/tokenizer/tokenizer.h"

// `prompt` is the rendered conversation, and is its own mask if there is nothing to blot out. The tokens for
// which `is_markup` holds stay in an assistant's content, where the model wrote them. The error is the
// client's.
bool chat_mask(Arena *arena, const ChatTemplate *template, const Tokenizer *tokenizer,
               Conversation conversation, bool (*is_markup)(Str token), Str prompt, Str *mask, Error *error);
