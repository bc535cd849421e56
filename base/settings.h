// Checked values from JSON files of settings. The first complaint is kept, and a bad value reads as
// an allowed one, so that a caller can read every setting and test `failed` once.
#pragma once

#include <math.h>

#include "base/json.h"

typedef struct {
    const Json *object;
    Error *error;
    bool failed;
} Settings;

// The fallback of a setting that must be given.
#define REQUIRED NAN

// A missing or null setting gives the fallback, which need not lie between `low` and `high`.
double setting_number(Settings *settings, const char *key, double fallback, double low, double high);
int setting_integer(Settings *settings, const char *key, double fallback, int low, int high);
bool setting_flag(Settings *settings, const char *key, bool fallback);
Str setting_text(Settings *settings, const char *key, const char *fallback);

// Whether it is there at all, for the few settings where null means none.
bool setting_is_present(const Settings *settings, const char *key);
// For settings of which only one value is supported.
void setting_require_flag(Settings *settings, const char *key, bool wanted);
void setting_require_text(Settings *settings, const char *key, const char *fallback, const char *wanted);

// A setting that lockstep does not implement, and the one value besides null, as JSON, with which that makes
// no difference; NULL if there is none.
typedef struct {
    const char *key, *neutral;
} Unsupported;

void settings_require_neutral(Settings *settings, const Unsupported *list, size_t count);

// Complains that `key` has the given value, or none, where it should be `expected`.
void settings_refuse(Settings *settings, const char *key, const Json *value, const char *expected);

// The object in a file. NULL on error.
const Json *settings_read_file(Arena *arena, const char *path, Error *error);
// The same for the file `name` in a folder, which reads as an empty object if it is missing.
const Json *settings_read_optional(Arena *arena, const char *folder, const char *name, Error *error);
