// What a table of flags tells the user.
#pragma once

#include "server/flags/flags.h"

void flags_print_help(const Command *command, Arena *arena);
// The name that a mistyped flag most likely stands for; empty if none is near.
Str flags_nearest_name(const Command *command, Str typed);
