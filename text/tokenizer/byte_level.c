// Visible Latin-1 characters stand for themselves. The other bytes take U+0100 onwards, in order.
#include "text/tokenizer/byte_level.h"

#include "base/utf8.h"

enum { SPACE = 0x20, DELETE = 0x7f, NO_BREAK_SPACE = 0xa0, SOFT_HYPHEN = 0xad };
enum { LETTER_OF_NUL = 0x100, LETTER_OF_DELETE = 0x121, LETTER_OF_SOFT_HYPHEN = 0x143 };

static int letter_of(int byte) {
    if (byte <= SPACE) return LETTER_OF_NUL + byte;
    if (byte >= DELETE && byte <= NO_BREAK_SPACE) return LETTER_OF_DELETE + byte - DELETE;
    return byte == SOFT_HYPHEN ? LETTER_OF_SOFT_HYPHEN : byte;
}

// -1 outside the alphabet.
static int byte_of(int letter) {
    if (letter < LETTER_OF_NUL) return letter_of(letter) == letter ? letter : -1;
    if (letter < LETTER_OF_DELETE) return letter - LETTER_OF_NUL;
    if (letter < LETTER_OF_SOFT_HYPHEN) return letter - LETTER_OF_DELETE + DELETE;
    return letter == LETTER_OF_SOFT_HYPHEN ? SOFT_HYPHEN : -1;
}

void byte_level_spell(Str bytes, Buffer *out) {
    char *end = buffer_extend(out, 2 * bytes.size);
    for (size_t i = 0; i < bytes.size; i++) {
        int letter = letter_of((uint8_t)bytes.data[i]);
        if (letter < 0x80) {
            *end++ = (char)letter;
        } else {
            *end++ = (char)(0xc0 | letter >> 6);
            *end++ = (char)(0x80 | (letter & 0x3f));
        }
    }
    buffer_truncate(out, (size_t)(end - out->data));
}

void byte_level_read(Str text, Buffer *out) {
    size_t start = out->size;
    char *end = buffer_extend(out, text.size);
    for (size_t at = 0; at < text.size;) {
        int32_t letter;
        at += utf8_decode(str_after(text, at), &letter);
        int byte = byte_of(letter);
        if (byte < 0) {
            memcpy(out->data + start, text.data, text.size);
            return;
        }
        *end++ = (char)byte;
    }
    buffer_truncate(out, (size_t)(end - out->data));
}
