#include "base/utf8.h"

#include <utf8proc.h>

// utf8proc_iterate cannot tell a cut character from a wrong one, which streaming needs.
size_t utf8_decode(Str text, int32_t *code_point) {
    const uint8_t *bytes = (const uint8_t *)text.data;
    uint8_t lead = bytes[0];
    *code_point = lead < 0x80 ? lead : UTF8_INVALID;
    if (lead < 0xc2 || lead > 0xf4) return 1;

    size_t size = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
    uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    int32_t value = lead & (0x7f >> size);
    for (size_t i = 1; i < size; i++) {
        if (i == text.size) *code_point = UTF8_INCOMPLETE;
        if (i == text.size || bytes[i] < low || bytes[i] > high) return i;
        value = value << 6 | (bytes[i] & 0x3f);
        low = 0x80;
        high = 0xbf;
    }
    *code_point = value;
    return size;
}

static size_t valid_prefix(Str text) {
    size_t at = 0;
    while (at < text.size) {
        int32_t code_point;
        size_t size = utf8_decode(str_after(text, at), &code_point);
        if (code_point < 0) break;
        at += size;
    }
    return at;
}

bool utf8_is_valid(Str text) {
    return valid_prefix(text) == text.size;
}

size_t utf8_length(Str text) {
    size_t length = 0;
    for (size_t i = 0; i < text.size; i++) length += (text.data[i] & 0xc0) != 0x80;
    return length;
}

void utf8_append(Buffer *out, int32_t code_point) {
    utf8proc_uint8_t bytes[4];
    size_t size = (size_t)utf8proc_encode_char(code_point, bytes);
    buffer_append(out, (Str){(const char *)bytes, size});
}

void utf8_append_repaired(Buffer *out, Str text) {
    for (;;) {
        size_t valid = valid_prefix(text);
        buffer_append(out, str_slice(text, 0, valid));
        if (valid == text.size) return;
        int32_t code_point;
        size_t bad = utf8_decode(str_after(text, valid), &code_point);
        utf8_append(out, UTF8_REPLACEMENT);
        text = str_after(text, valid + bad);
    }
}

Str utf8_skip_mark(Str text) {
    return str_starts_with(text, STR("\xef\xbb\xbf")) ? str_after(text, 3) : text;
}
