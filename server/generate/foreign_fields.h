// Fields that change the answer on other servers, and would be dropped here without a word.
#pragma once

#include "server/generate/fields.h"

// Refuses the first of them by name. Any other unknown field is harmless, and passes.
void foreign_fields_check(const Fields *body, bool chat);
// For a message, a tool or the like that lacks the member `meant`: refuses one that stands in its place,
// which is misspelt or has one of the other names. Those end with NULL, and may be NULL.
void foreign_member_check(const Fields *fields, const char *meant, const char *const *other_names);
#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})
