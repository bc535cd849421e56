// Tells whether two processes, or one at two times, see the same model in a folder.
#pragma once

#include "models/safetensors/safetensors.h"

// Zero until it is taken.
typedef struct {
    bool is_taken;
    uint64_t config;  // of the values in config.json, and in the files that describe a quantisation
    uint64_t weights; // as checkpoint_digest
    // Of the weights' sizes and modification times. It shows a change that the sample in `weights` misses,
    // but differs between copies of a model.
    uint64_t files;
} ModelFingerprint;

bool fingerprint_take(const char *folder, bool with_weights, ModelFingerprint *fingerprint, Error *error);
// Fails, and says what has changed, unless the folder and its open checkpoint are as when `expected` was
// taken. `checkpoint` is NULL if that was without weights.
bool fingerprint_check(const ModelFingerprint *expected, const char *folder, const Checkpoint *checkpoint,
                       Error *error);
