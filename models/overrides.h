// config.json in one spelling, with --hf-overrides merged into it.
#pragma once

#include "base/json.h"

// The object `file`, which is a config.json or NULL, with the overrides and in the hub's spelling.
// `hf_overrides` is JSON text, or NULL. NULL on error.
const Json *config_with_overrides(Arena *arena, const Json *file, const char *hf_overrides, Error *error);

// Refuses an override that neither replaces a key of the file nor is read, since it is most likely misspelt.
// `accepts` reads a whole config, and must accept the file with the overrides.
bool overrides_check_keys(Arena *arena, const Json *file, const char *hf_overrides,
                          bool (*accepts)(const Json *config), Error *error);
