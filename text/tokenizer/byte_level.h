// GPT-2's alphabet, which spells each byte as one visible character.
#pragma once

#include "base/str.h"

void byte_level_spell(Str bytes, Buffer *out);
// Appends the bytes, or the text itself if any of its characters is outside the alphabet.
void byte_level_read(Str text, Buffer *out);
