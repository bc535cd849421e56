// Unicode as the `tokenizers` library has it: version 16 in patterns and version 9 in NFC.
#pragma once

#include <stdint.h>

#include "base/str.h"

bool unicode_is_space(int32_t code_point);

// Both append the members of a PCRE2 character class, without its brackets.
void unicode_write_spaces(Buffer *out);
void unicode_write_category(Str category, Buffer *out);

// Appends the NFC form of valid UTF-8.
void unicode_compose(Str text, Buffer *out);
