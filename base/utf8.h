// UTF-8 that may be broken or cut short, treated as Python's errors="replace" treats it.
#pragma once

#include <stdint.h>

#include "base/str.h"

enum { UTF8_INVALID = -1, UTF8_INCOMPLETE = -2, UTF8_REPLACEMENT = 0xfffd };

// Reads the first character of a non-empty text and returns its size. A bad one gives UTF8_INVALID,
// or UTF8_INCOMPLETE if more bytes could mend it, and the size of the part that one U+FFFD replaces.
size_t utf8_decode(Str text, int32_t *code_point);
bool utf8_is_valid(Str text);
// In code points. Each counts at its first byte, so valid text may be cut anywhere.
size_t utf8_length(Str text);
void utf8_append(Buffer *out, int32_t code_point);
// Appends the text with U+FFFD for each bad part.
void utf8_append_repaired(Buffer *out, Str text);
// The text without a leading byte-order mark.
Str utf8_skip_mark(Str text);
