#include "models/fingerprint.h"

#include <errno.h>
#include <sys/stat.h>

#include "base/settings.h"

static bool digest_config(const char *folder, uint64_t *digest, Error *error) {
    static const char *const NAMES[] = {"config.json", "hf_quant_config.json", "quant_config.json",
                                        "quantize_config.json"};
    Arena arena = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(NAMES); i++) {
        const Json *object = settings_read_optional(&arena, folder, NAMES[i], error);
        *digest = digest_bytes(*digest, json_text(&arena, object));
        ok = object != NULL;
    }
    arena_free(&arena);
    return ok;
}

// Inode numbers and change times are left out: they move on some network disks, and with chmod.
static bool digest_files(const Checkpoint *checkpoint, uint64_t *digest, Error *error) {
    for (size_t i = 0; i < checkpoint->descriptors.count; i++) {
        struct stat status;
        if (fstat(checkpoint->descriptors.items[i], &status) != 0)
            return error_set(error, "cannot read the weights in %s: %s", checkpoint->folder, strerror(errno));
        int64_t facts[] = {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
        *digest = digest_bytes(*digest, (Str){(const char *)facts, sizeof facts});
    }
    return true;
}

static bool take(const char *folder, const Checkpoint *checkpoint, ModelFingerprint *fingerprint,
                 Error *error) {
    *fingerprint = (ModelFingerprint){.is_taken = true};
    if (!digest_config(folder, &fingerprint->config, error)) return false;
    return !checkpoint || (checkpoint_digest(checkpoint, &fingerprint->weights, error) &&
                           digest_files(checkpoint, &fingerprint->files, error));
}

bool fingerprint_take(const char *folder, bool with_weights, ModelFingerprint *fingerprint, Error *error) {
    Checkpoint checkpoint = {0};
    bool ok = (!with_weights || checkpoint_open(&checkpoint, folder, error)) &&
              take(folder, with_weights ? &checkpoint : NULL, fingerprint, error);
    checkpoint_close(&checkpoint);
    return ok;
}

bool fingerprint_check(const ModelFingerprint *expected, const char *folder, const Checkpoint *checkpoint,
                       Error *error) {
    if (!expected->is_taken) return true;
    ModelFingerprint found;
    if (!take(folder, checkpoint, &found, error)) return false;
    const char *changed = found.config != expected->config     ? "config has"
                          : found.weights != expected->weights ? "weights have"
                          : found.files != expected->files     ? "weights' modification times have"
                                                               : NULL;
    return !changed || error_set(error,
                                 "the model's %s changed in %s since the server started; restart the server "
                                 "to load the new files",
                                 changed, folder);
}
