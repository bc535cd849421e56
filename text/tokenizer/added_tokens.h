// Tokens such as <|im_end|>, which are cut out of the text before the model sees it.
#pragma once

#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/vocabulary.h"

typedef struct {
    Str text; // what is matched and decoded: its content, normalized if the token asks for that
    int32_t id;
    bool special, normalized, single_word, strips_left, strips_right;
} AddedToken;

// Tokens are sought in the raw text, and then in the normalized text that lies between those.
typedef enum { RAW_TEXT, NORMALIZED_TEXT } TextForm;

typedef struct {
    ARRAY(AddedToken) tokens;
    int32_t eos;     // the id of the config's eos_token, or NO_TOKEN
    int32_t next_id; // for a token that the model lacks
    ARRAY(struct TrieNode) nodes;
    int32_t roots[2][256];      // by form and first byte
    int32_t control_roots[256]; // of the control tokens as they are typed, whatever their form
    Pattern *word_character;
} AddedTokens;

// `list` is tokenizer.json's "added_tokens". `config`, from tokenizer_config_read, may add more.
bool added_tokens_load(AddedTokens *added, const Json *list, const Json *config, const Vocabulary *vocabulary,
                       const Normalizer *normalizer, Arena *arena, Error *error);
void added_tokens_free(AddedTokens *added);

// As tokenizer_find_control.
Str added_tokens_find_control(const AddedTokens *added, Str text);

// A walk through one text. Set the first four fields; zero the rest.
typedef struct {
    const AddedTokens *added;
    Matcher *matcher;
    TextForm form;
    Str text;
    size_t searched, taken; // the second runs ahead where a token strips spaces
} AddedTokenSearch;

// The next token and the text before it. At the end it gives NO_TOKEN and the rest of the text.
int32_t added_tokens_next(AddedTokenSearch *search, TextRange *before);
