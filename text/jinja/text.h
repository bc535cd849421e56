// Text as Python sees it: a row of code points, with Python's idea of white space.
#pragma once

#include "base/utf8.h"

typedef enum { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 } Side;

// Both move the offset over one character and return it.
int32_t text_next(Str text, size_t *at);
int32_t text_previous(Str text, size_t *at);
// The offset of a character. A negative index counts from the end, and one out of range is clamped.
size_t text_offset(Str text, int64_t index);
// Removes white space, or else any of `characters`.
Str text_strip(Str text, Side side, const Str *characters);
// Appends \xNN, \uNNNN or \UNNNNNNNN.
void text_append_escape(Buffer *out, int32_t character);

bool character_is_space(int32_t character);
bool character_is_letter(int32_t character);
bool character_is_digit(int32_t character);
bool character_is_alphanumeric(int32_t character);
bool character_is_lower(int32_t character);
bool character_is_upper(int32_t character);
bool character_is_printable(int32_t character);
