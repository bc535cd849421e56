#include "base/error.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/utf8.h"

// Messages quote users' text and may be cut short, so control bytes and broken characters go.
bool error_set(Error *error, const char *format, ...) {
    Error line; // the arguments may point into `error`
    FORMAT_INTO(line.message, format);
    Str text = str_from(line.message);
    for (size_t at = 0; at < text.size;) {
        int32_t code_point;
        size_t size = utf8_decode(str_after(text, at), &code_point);
        if (code_point < ' ' || code_point == 0x7f) memset(line.message + at, '?', size);
        at += size;
    }
    *error = line;
    return false;
}

bool error_prefix(Error *error, const char *format, ...) {
    Error context;
    FORMAT_INTO(context.message, format);
    return error_set(error, "%s: %s", context.message, error->message);
}

void die(const char *format, ...) {
    Error line;
    FORMAT_INTO(line.message, format);
    error_set(&line, "%s", line.message);
    log_error("%s", line.message);
    _exit(1); // exit handlers could wait for a stuck device or race other threads
}

void invariant_failed(const char *condition, const char *file, int line) {
    log_error("bug: %s does not hold at %s:%d", condition, file, line);
    abort();
}
