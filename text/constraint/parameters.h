// Arguments as Qwen3-Coder writes them, each value as bare text between tags. The tool's schema must say what
// `1` or `null` means, and the constraint that writes a value and the parser that reads it must agree on
// that.
#pragma once

#include "base/json.h"

#define PARAMETER_OPEN "<parameter="
#define PARAMETER_CLOSE "</parameter>"

// A set of types has a bit for each JsonType; all numbers count as JSON_FLOAT.
enum { ONLY_STRING = 1U << JSON_STRING };

static inline unsigned type_bit(JsonType type) {
    return 1U << (type == JSON_INTEGER ? JSON_FLOAT : type);
}

// The types that a function's schema, which may be NULL, allows a parameter. An unknown one is a string.
unsigned parameter_types(const Json *schema, Str name);
// Whether the schema describes it.
bool has_parameter(const Json *schema, Str name);
