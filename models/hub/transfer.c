// A blob grows as ETAG.incomplete and gets its name once it is whole. Every byte is written at its own
// offset, so two processes that miss each other's lock (some network disks ignore locks) waste only time.
#include "models/hub/transfer.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <uv.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"
#include "base/progress.h"
#include "models/hub/cache.h"
#include "models/hub/client.h"

enum { FILES_AT_ONCE = 4, ATTEMPTS = 7, LOCK_POLL_MS = 50, STALLS_BEFORE_IGNORING_LOCK = 3 };

typedef struct Batch {
    const HubRepo *repo;
    const char *commit;
    HubFile *files;
    size_t count;
    bool (*work)(struct Batch *batch, HubClient *client, size_t index);
    atomic_size_t next;
    atomic_bool has_failed;
    Error *error; // the first failure's

    int64_t *held; // for each file, the bytes on disk that `progress` counts
    Progress progress;
    pthread_mutex_t progress_mutex;
} Batch;

typedef struct {
    Batch *batch;
    HubClient *client;
    const HubFile *file;
    int64_t *held;
    const char *path, *partial_path;
    int partial; // its descriptor
} Download;

static void *work_through_files(void *context) {
    Batch *batch = context;
    HubClient client = hub_client_open(batch->repo);
    for (size_t i = batch->next++; i < batch->count && !batch->has_failed; i = batch->next++) {
        if (batch->work(batch, &client, i)) continue;
        if (!atomic_exchange(&batch->has_failed, true)) *batch->error = client.error;
    }
    hub_client_close(&client);
    return NULL;
}

static bool run_batch(Batch *batch) {
    pthread_t threads[FILES_AT_ONCE];
    size_t count = MIN(batch->count, FILES_AT_ONCE);
    for (size_t i = 0; i < count; i++) {
        int failure = pthread_create(&threads[i], NULL, work_through_files, batch);
        if (failure) die("cannot start a thread to download with: %s", strerror(failure));
    }
    for (size_t i = 0; i < count; i++) pthread_join(threads[i], NULL);
    return !batch->has_failed;
}

static bool look_up_file(Batch *batch, HubClient *client, size_t index) {
    HubFile *file = &batch->files[index];
    return file->state != HUB_FILE_UNKNOWN || hub_client_look_up(client, batch->commit, file, ATTEMPTS);
}

bool hub_look_up(const HubRepo *repo, const char *commit, HubFile *files, size_t count, Error *error) {
    return run_batch(&(Batch){.repo = repo,
                              .commit = commit,
                              .files = files,
                              .count = count,
                              .work = look_up_file,
                              .error = error});
}

static bool is_whole(const char *path, const HubFile *file) {
    struct stat status;
    return stat(path, &status) == 0 && status.st_size == file->size;
}

// One that is longer than the file is not a part of it.
static int64_t partial_size(const char *path, const HubFile *file) {
    struct stat status;
    return stat(path, &status) == 0 && status.st_size <= file->size ? status.st_size : 0;
}

static void set_held(Download *download, int64_t bytes) {
    pthread_mutex_lock(&download->batch->progress_mutex);
    progress_add(&download->batch->progress, bytes - *download->held);
    pthread_mutex_unlock(&download->batch->progress_mutex);
    *download->held = bytes;
}

// Waits for as long as the lock's holder is getting on; it may have been suspended.
static void wait_for_lock(Download *download, int lock) {
    if (flock(lock, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
    log_info("waiting for another process that is downloading %s", download->file->name);
    double patience = STALLS_BEFORE_IGNORING_LOCK * (double)download->batch->repo->stall_seconds;
    double last_growth = clock_seconds();
    while (flock(lock, LOCK_EX | LOCK_NB) != 0 && !download->batch->has_failed &&
           clock_seconds() - last_growth < patience) {
        uv_sleep(LOCK_POLL_MS);
        int64_t size = partial_size(download->partial_path, download->file);
        if (size <= *download->held) continue;
        set_held(download, size);
        last_growth = clock_seconds();
    }
}

static bool write_failed(Download *download) {
    return hub_cache_write_failed(download->partial_path, &download->client->error);
}

static bool write_bytes(void *context, int64_t offset, Str bytes) {
    Download *download = context;
    while (bytes.size > 0) {
        ssize_t written = pwrite(download->partial, bytes.data, bytes.size, offset);
        if (written < 0) return write_failed(download);
        bytes = str_after(bytes, (size_t)written);
        offset += written;
    }
    set_held(download, MAX(offset, *download->held));
    return !download->batch->has_failed;
}

// Only failures in a row count: a link that keeps breaking still gets there.
static bool fill_partial(Download *download) {
    const HubFile *file = download->file;
    set_held(download, partial_size(download->partial_path, file));
    for (int failures = 0; *download->held < file->size;) {
        int64_t offset = *download->held;
        HubBody body = hub_client_read(download->client, file, offset, write_bytes, download);
        if (body == HUB_BODY_WHOLE) break;
        if (body == HUB_BODY_WRONG) {
            unlink(download->partial_path);
            return false;
        }
        failures = *download->held > offset ? 1 : failures + 1;
        if (download->batch->has_failed || !hub_client_back_off(download->client, failures, ATTEMPTS))
            return false;
    }
    return true;
}

static bool download_blob(Download *download) {
    const HubFile *file = download->file;
    download->partial = open(download->partial_path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (download->partial < 0) return write_failed(download);
    struct stat status;
    bool is_too_long = fstat(download->partial, &status) == 0 && status.st_size > file->size;
    bool ok = !is_too_long || ftruncate(download->partial, 0) == 0 || write_failed(download);
    ok = ok && fill_partial(download);
    ok = ok && (fsync(download->partial) == 0 || write_failed(download));
    close(download->partial);
    return ok && (rename(download->partial_path, download->path) == 0 || is_whole(download->path, file) ||
                  write_failed(download));
}

static bool download_file(Batch *batch, HubClient *client, size_t index) {
    const HubFile *file = &batch->files[index];
    if (file->state != HUB_FILE_REMOTE) return true;
    Arena *arena = &client->arena;
    Download download = {.batch = batch,
                         .client = client,
                         .file = file,
                         .held = &batch->held[index],
                         .path = hub_cache_blob(batch->repo, arena, file),
                         .partial_path = hub_cache_partial_blob(batch->repo, arena, file)};
    const char *lock_path = str_format(arena, "%s/%s.lock", batch->repo->locks, file->etag);
    int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    if (lock < 0) return hub_cache_write_failed(lock_path, &client->error);
    wait_for_lock(&download, lock);
    bool ok = is_whole(download.path, file) || download_blob(&download);
    if (ok) set_held(&download, file->size);
    close(lock);
    return ok;
}

bool hub_download(const HubRepo *repo, Arena *arena, HubFile *files, size_t count, Error *error) {
    Batch batch = {.repo = repo,
                   .files = files,
                   .count = count,
                   .work = download_file,
                   .error = error,
                   .held = ARENA_NEW(arena, int64_t, count),
                   .progress_mutex = PTHREAD_MUTEX_INITIALIZER};
    int64_t held = 0, total = 0;
    size_t wanted = 0;
    for (size_t i = 0; i < count; i++) {
        const HubFile *file = &files[i];
        if (file->state != HUB_FILE_REMOTE) continue;
        batch.held[i] = is_whole(hub_cache_blob(repo, arena, file), file)
                            ? file->size
                            : partial_size(hub_cache_partial_blob(repo, arena, file), file);
        held += batch.held[i];
        total += file->size;
        wanted++;
    }
    if (wanted == 0) return true;
    if (!hub_cache_reserve(repo, arena, total - held, error)) return false;

    log_info("downloading %zu file%s of %s into %s", wanted, wanted == 1 ? "" : "s", repo->name, repo->cache);
    batch.progress = progress_start("download", PROGRESS_BYTES, held, total);
    bool ok = run_batch(&batch);
    progress_finish(&batch.progress);
    return ok;
}
