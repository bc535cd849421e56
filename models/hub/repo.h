// What the parts of the download share: one repository of the hub, and its files.
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "base/str.h"

// A commit's or a blob's name, with its NUL. Those from the server pass hub_is_plain_name.
enum { HUB_ID_SIZE = 129 };

// The strings live in the caller's arena.
typedef struct {
    const char *name;             // "owner/model"
    const char *revision;         // a branch, a tag or a commit
    const char *template;         // the name of a further chat template to fetch, or NULL
    const struct HubCheck *check; // or NULL
    const char *cache;            // the folder that all repositories share
    const char *folder;           // this repository's part of it
    const char *locks;
    const char *endpoint;
    const char *token; // NULL without one
    bool offline;
    long lookup_seconds; // for a request that has no body
    long stall_seconds;  // for a download on which nothing arrives
} HubRepo;

typedef struct {
    const char *name; // at most one folder deep
    bool required;
    enum { HUB_FILE_UNKNOWN, HUB_FILE_ABSENT, HUB_FILE_REMOTE, HUB_FILE_CACHED } state;
    // What the hub said about it. `commit` stays empty where a mirror's 404 names none.
    char commit[HUB_ID_SIZE], etag[HUB_ID_SIZE];
    int64_t size;
    bool is_doubtful;   // absent by a 404 that names no commit, which may be a mirror's passing trouble
    bool is_in_storage; // the hub redirects to its storage for it, as a mirror does not
} HubFile;

// Checks the names and reads the environment, as huggingface_hub does. Touches nothing.
bool hub_repo_init(HubRepo *repo, Arena *arena, const char *name, const char *revision, Error *error);

// Whether it can only name a visible file directly inside a folder.
bool hub_is_plain_name(Str name);
bool hub_is_template_name(const char *name);
bool hub_is_commit(Str name);
// Whether its ETag is the SHA-256 of its bytes, as the hub has it for large files.
bool hub_has_sha256(const HubFile *file);
