#include "models/hub/cache.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/map.h"
#include "base/numbers.h"

enum { SPARE_BYTES = 1 << 20 }; // for the links and the ref that follow a download

bool hub_cache_write_failed(const char *path, Error *error) {
    const char *remedy = errno == ENOSPC || errno == EDQUOT ? "free some space, or set" : "set";
    return error_set(error, "cannot write %s: %s; %s HF_HOME to another folder", path, strerror(errno),
                     remedy);
}

// Readers see the old contents or the new, never a part.
static bool replace(Arena *arena, char *path, const char *contents, Error *error) {
    const char *draft = str_format(arena, "%s.%d.tmp", path, (int)getpid());
    FILE *file = file_make_folders(path) ? fopen(draft, "we") : NULL;
    if (!file) return hub_cache_write_failed(path, error);
    bool written = fputs(contents, file) >= 0;
    if (fclose(file) == 0 && written && rename(draft, path) == 0) return true;
    hub_cache_write_failed(path, error);
    unlink(draft);
    return false;
}

static char *ref_path(const HubRepo *repo, Arena *arena) {
    return str_format(arena, "%s/refs/%s", repo->folder, repo->revision);
}

static char *link_path(const HubRepo *repo, Arena *arena, const char *commit, const HubFile *file) {
    return str_format(arena, "%s/%s", hub_cache_snapshot(repo, arena, commit), file->name);
}

static char *absence_path(const HubRepo *repo, Arena *arena, const char *commit, const HubFile *file) {
    return str_format(arena, "%s/.no_exist/%s/%s", repo->folder, commit, file->name);
}

const char *hub_cache_commit(const HubRepo *repo, Arena *arena) {
    if (hub_is_commit(str_from(repo->revision))) return repo->revision;
    Str text;
    Error unread;
    if (!file_read(arena, ref_path(repo, arena), &text, &unread)) return NULL;
    text.size = strcspn(text.data, "\r\n");
    return hub_is_commit(text) ? str_copy(arena, text).data : NULL;
}

const char *hub_cache_snapshot(const HubRepo *repo, Arena *arena, const char *commit) {
    return str_format(arena, "%s/snapshots/%s", repo->folder, commit);
}

void hub_cache_find(const HubRepo *repo, Arena *arena, const char *commit, HubFile *file) {
    if (file_exists(link_path(repo, arena, commit, file))) {
        file->state = HUB_FILE_CACHED;
    } else if (file_exists(absence_path(repo, arena, commit, file))) {
        file->state = HUB_FILE_ABSENT;
    }
}

const char *hub_cache_blob(const HubRepo *repo, Arena *arena, const HubFile *file) {
    return str_format(arena, "%s/blobs/%s", repo->folder, file->etag);
}

const char *hub_cache_partial_blob(const HubRepo *repo, Arena *arena, const HubFile *file, bool has_lock) {
    return str_format(arena, "%s%s.incomplete", hub_cache_blob(repo, arena, file),
                      has_lock && hub_has_sha256(file) ? "" : ".lockstep");
}

HubActivity hub_cache_activity(const HubRepo *repo, const HubFile *file) {
    HubActivity activity = {0};
    Arena arena = {0};
    DIR *blobs = opendir(str_format(&arena, "%s/blobs", repo->folder));
    arena_free(&arena);
    if (!blobs) return activity;
    for (const struct dirent *entry; (entry = readdir(blobs));) {
        Str name = str_from(entry->d_name);
        struct stat status;
        if (!str_starts_with(name, str_from(file->etag)) || !str_ends_with(name, STR(".incomplete")) ||
            fstatat(dirfd(blobs), entry->d_name, &status, 0) != 0)
            continue;
        activity.largest = MAX(activity.largest, MIN(status.st_size, file->size));
        activity.stamp +=
            digest_bytes(status.st_size, (Str){(const char *)&status.st_mtim, sizeof status.st_mtim});
    }
    closedir(blobs);
    return activity;
}

bool hub_cache_reserve(const HubRepo *repo, Arena *arena, int64_t bytes, Error *error) {
    char *blobs = str_format(arena, "%s/blobs/", repo->folder);
    char *locks = str_format(arena, "%s/", repo->locks);
    if (!file_make_folders(blobs) || !file_make_folders(locks))
        return hub_cache_write_failed(repo->cache, error);
    struct statvfs disk;
    if (statvfs(blobs, &disk) != 0 || disk.f_blocks == 0) return true; // some network disks do not tell
    double room = (double)disk.f_bavail * (double)disk.f_frsize;
    if ((double)bytes + SPARE_BYTES <= room) return true;
    return error_set(error,
                     "the download needs %.0f MiB, but the disk of %s has %.0f MiB free; free some space, or "
                     "set HF_HOME to another folder",
                     (double)bytes / MIB, repo->cache, MAX(room - SPARE_BYTES, 0) / MIB);
}

bool hub_cache_link(const HubRepo *repo, Arena *arena, const char *commit, const HubFile *file,
                    Error *error) {
    char *path = link_path(repo, arena, commit, file);
    if (!file_exists(path)) unlink(path); // a link whose blob was deleted
    const char *target =
        str_format(arena, "%s../../blobs/%s", strchr(file->name, '/') ? "../" : "", file->etag);
    return (file_make_folders(path) && (symlink(target, path) == 0 || errno == EEXIST)) ||
           hub_cache_write_failed(path, error);
}

void hub_cache_note_absent(const HubRepo *repo, Arena *arena, const char *commit, const HubFile *file) {
    Error ignored;
    replace(arena, absence_path(repo, arena, commit, file), "", &ignored);
}

void hub_cache_note_commit(const HubRepo *repo, Arena *arena, const char *commit) {
    const char *known = hub_cache_commit(repo, arena);
    Error error;
    if ((known && strcmp(known, commit) == 0) || replace(arena, ref_path(repo, arena), commit, &error))
        return;
    log_warning("a start without the hub will not find this commit of '%s': %s", repo->revision,
                error.message);
}
