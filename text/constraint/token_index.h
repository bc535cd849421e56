// The vocabulary, arranged for making masks. Most tokens are plain: whole characters, none of which a JSON
// string escapes. Inside a string they can be judged in bulk, and only the few others one by one.
#pragma once

#include "text/constraint/set.h"
#include "text/tokenizer/tokenizer.h"

// Longer tokens are banned, so that walks have a fixed depth.
enum { LONGEST_TOKEN = 512 };

typedef struct {
    int32_t token;  // that ends here, or -1
    int32_t after;  // the first node that is not below this one
    uint16_t depth; // 0 for a token's first byte
    uint8_t byte;
} TokenTrieNode;

// In preorder.
typedef ARRAY(TokenTrieNode) TokenTrie;

typedef struct {
    const Tokenizer *tokenizer;
    int size;
    Tokens end_tokens;
    // The rest is set by token_index_build.
    size_t word_count; // of a mask
    TokenTrie plain, others;
    int longest;         // in bytes
    int longest_quoted;  // no token that is not plain adds more characters to a JSON string
    uint32_t *by_length; // [n][word_count], for n up to `longest`: the plain tokens of at most n characters
    Ranges writable;     // a Set: the characters that tokens of one byte can spell
} TokenIndex;

void token_index_build(TokenIndex *index);
void token_index_free(TokenIndex *index);

bool token_index_is_end(const TokenIndex *index, int32_t token);
// Empty for a token that is no text: special, an end token or unknown.
Str token_index_text(const TokenIndex *index, int32_t token);

static inline Set token_index_writable(const TokenIndex *index) {
    return (Set){index->writable.items, index->writable.count};
}

static inline bool is_plain_character(int32_t code_point) {
    return code_point >= ' ' && code_point != '"' && code_point != '\\';
}

static inline void mask_allow(uint32_t *words, int32_t token) {
    words[(uint32_t)token / 32] |= 1U << (uint32_t)token % 32;
}
