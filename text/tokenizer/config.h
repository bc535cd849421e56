// The settings that transformers keeps beside tokenizer.json, for the tokenizer and the chat template.
#pragma once

#include "base/json.h"

// tokenizer_config.json, with special_tokens_map.json where that counts. Both may be missing. NULL on error.
const Json *tokenizer_config_read(Arena *arena, const char *folder, Error *error);
// The object of tokenizer.json, with the stages that a LlamaTokenizer with `legacy: false` has in their
// place.
const Json *tokenizer_config_apply(Arena *arena, const Json *config, const Json *file);
// The string of a token's entry, which is that string or an object with "content". Else NULL.
const Json *tokenizer_config_token(const Json *entry);
// An object of strings: every key that ends in _token, and all of extra_special_tokens if those have names.
const Json *tokenizer_config_named_tokens(Arena *arena, const Json *config);
