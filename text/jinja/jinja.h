// Jinja as transformers sets it up: the immutable sandbox, trim_blocks, lstrip_blocks and loop controls.
// Only this header and text.h are public. A parsed template is never written, so threads may share it.
#pragma once

#include <time.h>

#include "base/json.h"

typedef struct Jinja Jinja;

// NULL on error, which gives the line.
Jinja *jinja_parse(Str source, Error *error);
void jinja_free(Jinja *jinja);

// Appends the result, or nothing on error. `variables` is an object, and `now` is for strftime_now.
// The deepest recursion allowed needs up to 2 MiB of stack.
bool jinja_render(const Jinja *jinja, const Json *variables, time_t now, Buffer *out, Error *error);
// Whether a string in the template's expressions equals the text.
bool jinja_has_literal(const Jinja *jinja, Str text);
