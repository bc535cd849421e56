// What the fuzz targets share. seeds/NAME.txt holds a target's first inputs, with lines of "====" between
// them, and an input may have parts, with lines of "--" between them.
#pragma once

#include "base/json.h"
#include "base/random.h"
#include "text/tokenizer/tokenizer.h"

typedef struct {
    const char *name;
    void (*run)(Arena *arena, Str input); // a finding is an INVARIANT or a sanitizer's report
    int seeded_runs;                      // about a second's worth under the sanitizers
} FuzzTarget;

// Each file of targets/ defines it.
extern const FuzzTarget fuzz_target;

// Removes the first part from the input and returns it.
Str fuzz_take_part(Str *input);
// The same numbers for the same input.
Random fuzz_random(Str input);
// An error must be one line of text.
void fuzz_check_error(const Error *error);
// The value of JSON that the target itself wrote.
const Json *fuzz_json(Arena *arena, Str text);

// A folder that is removed at exit.
const char *fuzz_folder(void);
// Empty contents remove the file.
void fuzz_write(const char *name, Str contents);

// Its first ids are the 256 bytes. Longer words, parts of characters and special tokens follow.
Tokenizer *fuzz_tokenizer(void);

// For the two drivers.
Str fuzz_seeds(void);
Str fuzz_take_seed(Str *seeds);
void fuzz_run(Str input);
// Makes one change, which mostly keeps JSON or Jinja well formed. New text comes from the donor.
void fuzz_mutate(Random *random, Str input, Str donor, Buffer *out);
