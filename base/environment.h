#pragma once

#include <stdlib.h>

#include "base/error.h"

// A variable that is set to nothing counts as unset.
static inline const char *environment_or(const char *variable, const char *otherwise) {
    const char *value = getenv(variable);
    return value && *value ? value : otherwise;
}

// The variable's number of seconds. Leaves `seconds` alone if it is not set.
static inline bool environment_seconds(const char *variable, double *seconds, Error *error) {
    const char *text = environment_or(variable, NULL);
    if (!text) return true;
    char *end;
    *seconds = strtod(text, &end);
    if (*end == '\0' && *seconds > 0) return true;
    return error_set(error, "%s is \"%s\"; set it to a number of seconds above 0", variable, text);
}
