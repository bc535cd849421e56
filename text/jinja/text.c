// Walking over code points, and their classes.
#include "text/jinja/text.h"

#include <utf8proc.h>

int32_t text_next(Str text, size_t *at) {
    int32_t character;
    *at += utf8_decode(str_after(text, *at), &character);
    return character < 0 ? UTF8_REPLACEMENT : character;
}

int32_t text_previous(Str text, size_t *at) {
    do {
        --*at;
    } while (*at > 0 && (text.data[*at] & 0xc0) == 0x80);
    size_t start = *at;
    return text_next(text, &start);
}

size_t text_offset(Str text, int64_t index) {
    size_t at = index < 0 ? text.size : 0;
    for (; index > 0 && at < text.size; index--) text_next(text, &at);
    for (; index < 0 && at > 0; index++) text_previous(text, &at);
    return at;
}

// The stripped characters end at `end`, seen from the side at which `step` starts.
static size_t skip(Str text, size_t end, size_t limit, int32_t (*step)(Str, size_t *),
                   const Str *characters) {
    for (size_t at = end; at != limit; end = at) {
        int32_t character = step(text, &at);
        Str bytes = at < end ? str_slice(text, at, end) : str_slice(text, end, at);
        if (characters ? str_find(*characters, bytes) < 0 : !character_is_space(character)) break;
    }
    return end;
}

Str text_strip(Str text, Side side, const Str *characters) {
    if (side & SIDE_LEFT) text = str_after(text, skip(text, 0, text.size, text_next, characters));
    if (side & SIDE_RIGHT) text.size = skip(text, text.size, 0, text_previous, characters);
    return text;
}

void text_append_escape(Buffer *out, int32_t character) {
    buffer_printf(out,
                  character <= 0xff     ? "\\x%02x"
                  : character <= 0xffff ? "\\u%04x"
                                        : "\\U%08x",
                  character);
}

static bool in_categories(int32_t character, utf8proc_category_t first, utf8proc_category_t last) {
    utf8proc_category_t category = utf8proc_category(character);
    return category >= first && category <= last;
}

bool character_is_space(int32_t character) {
    if (character < 0x80)
        return (character >= '\t' && character <= '\r') || (character >= 0x1c && character <= ' ');
    return character == 0x85 || in_categories(character, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool character_is_letter(int32_t character) {
    return in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool character_is_digit(int32_t character) {
    return utf8proc_category(character) == UTF8PROC_CATEGORY_ND;
}

bool character_is_alphanumeric(int32_t character) {
    return character_is_letter(character) ||
           in_categories(character, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool character_is_lower(int32_t character) {
    return utf8proc_category(character) == UTF8PROC_CATEGORY_LL;
}

bool character_is_upper(int32_t character) {
    return utf8proc_category(character) == UTF8PROC_CATEGORY_LU;
}

bool character_is_printable(int32_t character) {
    return character == ' ' || in_categories(character, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}
