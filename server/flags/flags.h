// Command-line flags. One table a subcommand drives its parsing and its --help, in vLLM's spellings:
// `--a-b v`, `--a_b v` and `--a-b=v` are alike, every switch has a `--no-` form, and `--a-b.key v` sets
// one member of an object.
#pragma once

#include <stdint.h>

#include "base/json.h"

// Each kind names the type of the field that it sets.
typedef enum {
    FLAG_SWITCH,  // bool
    FLAG_INTEGER, // int
    FLAG_SIZE,    // int: 32k is 32,000 and 32K is 32,768; likewise m, M, g and G
    FLAG_BYTES,   // size_t: a size that may be large
    FLAG_SEED,    // uint64_t
    FLAG_NUMBER,  // double; "inf" is one
    FLAG_TEXT,    // const char *
    FLAG_CHOICE,  // int or enum: the index among `choices`
    FLAG_LIST,    // FlagList: the words up to the next flag; giving the flag again adds to it
    FLAG_OBJECT,  // const Json *
} FlagKind;

// Only an applied flag has a field. The others' kind says what follows them, their help gives the reason, and
// one row may hold several flags.
typedef enum {
    FLAG_APPLIED,
    FLAG_IGNORED, // harmless: it gets a note in the log
    FLAG_REFUSED, // an error, unless it is switched off or its value is `neutral`
} FlagUse;

typedef struct {
    const char **items; // NULL unless the flag was given; a file may give an empty list
    size_t count;
} FlagList;

static inline bool flag_list_has(FlagList list, Str item) {
    for (size_t i = 0; i < list.count; i++)
        if (str_is(item, list.items[i])) return true;
    return false;
}

typedef struct {
    const char *names; // the name and then its aliases: "--tensor-parallel-size -tp"
    FlagKind kind;
    size_t offset; // of its field in the subcommand's struct
    const char *help;
    const char *preset;  // the default as typed ("on" for a switch); NULL leaves the field alone
    const char *choices; // "auto cuda cpu"
    double low, high;    // the range of a number, ends included; a `high` of 0 means no upper end
    bool automatic;      // "auto" and -1 set the field to 0
    const char *remedy;  // added to the complaint about a bad value
    FlagUse use;
    const char *neutral; // "auto bfloat16"
} Flag;

typedef struct {
    const char *name;    // "serve"
    const char *summary; // one sentence
    const Flag *flags;
    size_t flag_count;
    const Flag *positional; // the flag that a bare word sets, or NULL
    const Flag *file;       // the flag that names a YAML file of flags, or NULL
} Command;

// What is wrong with a command line, a line for each thing. Zero is empty.
typedef ARRAY(Error) Complaints;

// Keeps each line once.
void complaints_add(Complaints *complaints, const Error *error);
// Prints and frees them. Returns the exit status, which is 0 if there are none.
int complaints_print(const Command *command, Complaints *complaints);

// Sets `fields` from the presets, the file and argv[1...]; values point into argv or the arena. It reads on
// past a flag that is wrong. False means that it printed the help instead.
bool flags_read(const Command *command, int argc, char **argv, Arena *arena, void *fields,
                Complaints *complaints);
// The same, but false means that the program should exit with *status: the help was printed (0), or the
// complaints were (2).
bool flags_parse(const Command *command, int argc, char **argv, Arena *arena, void *fields, int *status);

// Prints a complaint about the command line, for rules that span flags. Returns the exit status.
int flags_complain(const Command *command, const char *format, ...) __attribute__((format(printf, 2, 3)));
