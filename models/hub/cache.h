// A repository's folder in the cache, laid out as huggingface_hub lays it out:
//   blobs/ETAG               a whole file; ETAG.incomplete and ETAG.*.incomplete are parts of one
//   snapshots/COMMIT/NAME    a link to a blob
//   .no_exist/COMMIT/NAME    an empty file: the commit has no NAME
//   refs/REVISION            the commit of a branch or a tag
// Returned strings live in the arena.
#pragma once

#include "models/hub/repo.h"

// The commit that the revision had when it was last downloaded, or NULL.
const char *hub_cache_commit(const HubRepo *repo, Arena *arena);
const char *hub_cache_snapshot(const HubRepo *repo, Arena *arena, const char *commit);
// Sets the file's state, if the cache knows it.
void hub_cache_find(const HubRepo *repo, Arena *arena, const char *commit, HubFile *file);

const char *hub_cache_blob(const HubRepo *repo, Arena *arena, const HubFile *file);
// Other tools leave holes in the partial file whose name they share. So that one is for a file that has a
// hash to check it by, and whose lock is held. Any other has a name of lockstep's own.
const char *hub_cache_partial_blob(const HubRepo *repo, Arena *arena, const HubFile *file, bool has_lock);

// Of all the partial files of a blob, whoever writes them.
typedef struct {
    int64_t largest;
    uint64_t stamp; // changes with any write
} HubActivity;

HubActivity hub_cache_activity(const HubRepo *repo, const HubFile *file);

// Makes the folders for blobs and locks, and checks that the disk has room.
bool hub_cache_reserve(const HubRepo *repo, Arena *arena, int64_t bytes, Error *error);
// Puts a file whose blob is whole into the snapshot.
bool hub_cache_link(const HubRepo *repo, Arena *arena, const char *commit, const HubFile *file, Error *error);

// It only saves later requests, so a read-only cache is no error.
void hub_cache_note_absent(const HubRepo *repo, Arena *arena, const char *commit, const HubFile *file);
// Only a start without the hub needs this, so a failure is a warning.
void hub_cache_note_commit(const HubRepo *repo, Arena *arena, const char *commit);

// Explains errno after a failed write. Returns false.
bool hub_cache_write_failed(const char *path, Error *error);
