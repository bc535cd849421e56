// Fields that change the answer on other servers, and would be dropped here without a word.
#pragma once

#include "server/generate/fields.h"

// Refuses the first of them by name. Any other unknown field is harmless, and passes.
void foreign_fields_check(const Fields *body, bool chat);
