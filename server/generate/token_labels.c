#include "server/generate/token_labels.h"

#include "base/json.h"
#include "base/utf8.h"

struct TokenLabels {
    const Tokenizer *tokenizer;
    TokenLabel *by_text, *by_id; // [vocabulary], zero until needed
    Arena texts;
};

// Part of a character is spelled out in bytes, as OpenAI does, so that such tokens stay distinct.
static void write_piece(Str piece, Buffer *out) {
    if (utf8_is_valid(piece)) {
        json_write_string(out, piece);
        return;
    }
    buffer_append(out, STR("\"bytes:"));
    for (size_t i = 0; i < piece.size; i++) buffer_printf(out, "\\\\x%02x", (unsigned char)piece.data[i]);
    buffer_append_char(out, '"');
}

static TokenLabel make_label(TokenLabels *labels, int32_t token, bool by_id) {
    Str piece = labels->tokenizer ? tokenizer_piece(labels->tokenizer, token) : STR("");
    Buffer text = {0};
    buffer_append(&text, STR("{\"token\":"));
    size_t name_begin = text.size;
    if (by_id || !piece.size) {
        buffer_printf(&text, "\"token_id:%d\"", token);
    } else {
        write_piece(piece, &text);
    }
    size_t name_end = text.size;
    buffer_append(&text, STR(",\"bytes\":["));
    for (size_t i = 0; i < piece.size; i++)
        buffer_printf(&text, i ? ",%d" : "%d", (unsigned char)piece.data[i]);
    buffer_append(&text, STR("],\"logprob\":"));
    Str entry = buffer_keep(&text, &labels->texts);
    return (TokenLabel){str_slice(entry, name_begin, name_end), entry};
}

TokenLabels *token_labels_new(const Tokenizer *tokenizer, int vocabulary) {
    TokenLabels *labels = NEW(TokenLabels, 1);
    *labels = (TokenLabels){tokenizer, NEW(TokenLabel, vocabulary), .by_id = NEW(TokenLabel, vocabulary)};
    return labels;
}

TokenLabel token_label(TokenLabels *labels, int32_t token, bool by_id) {
    TokenLabel *label = by_id ? &labels->by_id[token] : &labels->by_text[token];
    if (!label->entry.size) *label = make_label(labels, token, by_id);
    __builtin_prefetch(label->entry.data); // callers look up many before they copy any
    __builtin_prefetch(label->entry.data + label->entry.size);
    return *label;
}

void token_labels_free(TokenLabels *labels) {
    if (!labels) return;
    free(labels->by_text);
    free(labels->by_id);
    arena_free(&labels->texts);
    free(labels);
}
