// Filters, tests, methods and global functions. Each is a row of a table that ends in an empty row.
#pragma once

#include "text/jinja/value.h"

enum { MAX_PARAMETERS = 4 };

typedef struct {
    Value positional; // a tuple
    Value keywords;   // a dict
} Arguments;

typedef struct {
    Value self;               // what is filtered or tested, or the method's owner
    Value at[MAX_PARAMETERS]; // by parameter, and absent if not given
    Arguments arguments;      // as they were passed
    int variant;
} Call;

typedef Value BuiltinFunction(Render *render, const Call *call);

typedef struct Builtin {
    const char *name;
    BuiltinFunction *function; // NULL for a method that the sandbox forbids
    const char *parameters;    // such as "old new count?", or "*" for any
    int variant;               // tells apart the rows that share a function
} Builtin;

// NULL if there is none.
const Builtin *builtin_filter(Str name);
const Builtin *builtin_test(Str name);
const Builtin *builtin_method(ValueKind kind, Str name);

Value builtin_bind(Render *render, const Builtin *method, Value self);
Value builtin_call(Render *render, const Builtin *builtin, Value self, const Arguments *arguments);

extern const Builtin builtin_globals[], builtin_filters[], builtin_list_filters[], builtin_tests[];
extern const Builtin string_methods[], list_methods[], dict_methods[], cycler_methods[], loop_methods[];

// From string_methods.c, for the filters and tests that do the same.

typedef enum { CASE_LOWER, CASE_UPPER, CASE_CAPITALIZE, CASE_TITLE, CASE_TITLE_WORDS, CASE_SWAP } Case;

// These take any `self` as a string. The variants are a Side, nothing, a Case, CASE_LOWER or CASE_UPPER,
// and the Side at which padding goes.
BuiltinFunction string_strip, string_replace, string_change_case, string_has_case, string_pad;
Value string_lines(Render *render, Value string, bool keep_ends);
