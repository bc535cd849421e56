// The three kinds of failure: bad input fills an Error, a broken invariant aborts, and a failure
// that nobody can mend ends the process with one line.
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>

// For a function like printf: writes its text into an array of char, cut to fit.
#define FORMAT_INTO(array, format)                                                                           \
    do {                                                                                                     \
        va_list arguments;                                                                                   \
        va_start(arguments, format);                                                                         \
        vsnprintf(array, sizeof(array), format, arguments);                                                  \
        va_end(arguments);                                                                                   \
    } while (0)

// One line for a person: the value, the limit and the remedy. Always valid UTF-8.
typedef struct {
    char message[512];
} Error;

// Both return false, so that a caller can write `return error_set(...)`.
bool error_set(Error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));
// Puts "context: " before the message.
bool error_prefix(Error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

// Logs the line and exits with status 1.
void die(const char *format, ...) __attribute__((format(printf, 1, 2), noreturn));

void invariant_failed(const char *condition, const char *file, int line) __attribute__((noreturn));
// Stays on in release builds.
#define INVARIANT(condition) ((condition) ? (void)0 : invariant_failed(#condition, __FILE__, __LINE__))
