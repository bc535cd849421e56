// Bytes with a length, so that text may hold NUL: Str borrows them and Buffer owns them.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "base/memory.h"

typedef struct {
    const char *data; // may be NULL when size is 0
    size_t size;
} Str;

#define STR(literal) ((Str){"" literal, sizeof(literal) - 1})
// For "%.*s".
#define STR_ARGS(text) (int)(text).size, (text).data ? (text).data : ""

static inline Str str_from(const char *text) {
    return (Str){text, strlen(text)};
}

static inline Str str_slice(Str text, size_t begin, size_t end) {
    return (Str){begin ? text.data + begin : text.data, end - begin};
}

static inline Str str_after(Str text, size_t begin) {
    return str_slice(text, begin, text.size);
}

static inline bool str_equal(Str a, Str b) {
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

static inline bool str_is(Str text, const char *word) {
    return str_equal(text, str_from(word));
}

static inline bool str_starts_with(Str text, Str prefix) {
    return text.size >= prefix.size && str_equal(str_slice(text, 0, prefix.size), prefix);
}

static inline bool str_ends_with(Str text, Str suffix) {
    return text.size >= suffix.size && str_equal(str_after(text, text.size - suffix.size), suffix);
}

// Whether they differ only in case, underscores and hyphens, as maxTokens and max_tokens do.
bool str_is_loosely(Str text, const char *word);
// Whether the text is the word, or was meant to be: it is loosely so, or has one letter wrong, spare, missing
// or swapped. A word of under six letters is too close to others for the latter.
bool str_resembles(Str text, const char *word);
// The offset of the first match, or -1. Linear time.
ptrdiff_t str_find(Str text, Str needle);
// Without the spaces, tabs and line breaks at its ends.
Str str_trim(Str text);
// Both results end in a NUL that their size leaves out.
Str str_copy(Arena *arena, Str text);
char *str_format(Arena *arena, const char *format, ...) __attribute__((format(printf, 2, 3)));

// Zero is empty. Once anything was appended, a NUL follows the bytes.
typedef struct {
    char *data;
    size_t size, capacity;
} Buffer;

// Returns room for `size` more bytes, which the caller fills.
char *buffer_extend(Buffer *buffer, size_t size);
void buffer_append(Buffer *buffer, Str text);
void buffer_append_char(Buffer *buffer, char c);
// In decimal, at a fraction of printf's cost.
void buffer_append_count(Buffer *buffer, size_t count);
void buffer_printf(Buffer *buffer, const char *format, ...) __attribute__((format(printf, 2, 3)));
void buffer_truncate(Buffer *buffer, size_t size);
// Removes the first `size` bytes.
void buffer_consume(Buffer *buffer, size_t size);
void buffer_free(Buffer *buffer);
// Frees it, and returns a copy as str_copy makes one.
Str buffer_keep(Buffer *buffer, Arena *arena);

static inline Str buffer_str(const Buffer *buffer) {
    return (Str){buffer->data ? buffer->data : "", buffer->size};
}
