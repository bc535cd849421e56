// The stage that turns ids back into text. Every token's bytes are worked out at load.
#pragma once

#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/tokenizer.h"

typedef struct {
    Str bytes;   // in the middle of a text; data is NULL for an unused id
    Str opening; // as the first token
    bool special;
    bool is_fallback_byte;
} Piece;

typedef struct {
    Piece *pieces;
    int32_t count;
    bool strips_space; // one, at the start of the text
    bool byte_fallback;
} Decoder;

bool decoder_load(Decoder *decoder, const Json *component, const Vocabulary *vocabulary,
                  const AddedTokens *added, Arena *arena, Error *error);
// NULL for an unknown id.
const Piece *decoder_piece(const Decoder *decoder, int32_t id);

void decoder_push(const Decoder *decoder, Detokenizer *stream, int32_t id, Buffer *out);
void decoder_flush(const Decoder *decoder, Detokenizer *stream, Buffer *out);
