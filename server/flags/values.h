// From a value as it was typed to the field that its flag sets. Errors name neither flag nor value.
#pragma once

#include "server/flags/flags.h"

// A switch takes "on" or "off", and a list one more item.
bool flag_store(const Flag *flag, const char *text, Arena *arena, void *field, Error *error);
// Sets one member of an object, by a path such as "a.b". Text that is not JSON is a string.
bool flag_store_member(const char *path, const char *text, Arena *arena, const Json **object, Error *error);
// The way back, for a switch, a number or a choice.
const char *flag_value_text(Arena *arena, const Flag *flag, const void *field);
