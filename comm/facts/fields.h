// Describes the fields of the facts, so that one walk serves them all.
#pragma once

#include "comm/facts.h"

// The last four are the lists of MachineFacts itself.
typedef enum { INTEGER, ANSWER, WORD, REAL, TEXT, RECORD, DEVICES, GPUS, LINKS, ENVIRONMENT } FieldKind;

// A table ends in a field with no name.
typedef struct Field {
    const char *name;
    FieldKind kind;
    size_t offset, size;
    const char *const *words;   // of a WORD
    const struct Field *fields; // of a RECORD
} Field;

extern const Field MACHINE_FIELDS[], GPU_FIELDS[], LINK_FIELDS[];

static inline bool is_unknown(const Field *field, const void *value) {
    if (field->kind == TEXT) return !*(const char *)value;
    if (field->kind == REAL) return *(const double *)value == UNKNOWN;
    return field->kind < REAL && *(const int *)value == UNKNOWN;
}

// Makes its fields unknown. It is already zero.
void clear_record(const Field *fields, void *record);
