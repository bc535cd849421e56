// A blob grows as a partial file, and gets its name once it is whole and its hash is right. Every byte is
// written at its own offset, so two processes that miss each other's lock (some network disks ignore locks)
// waste only time.
#include "models/hub/transfer.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sodium.h>
#include <stdatomic.h>
#include <strings.h>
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

static const int64_t LARGEST_PLAIN_DOWNLOAD_BYTES =
    50000000000; // beyond it the hub's storage speaks only Xet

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
    crypto_hash_sha256_state hash;
    int64_t hashed; // bytes from its start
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

// Waits for as long as the lock's holder writes. It may have been suspended, and then this returns false.
static bool wait_for_lock(Download *download, int lock) {
    if (flock(lock, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return true;
    log_info("waiting for another process that is downloading %s", download->file->name);
    const HubRepo *repo = download->batch->repo;
    double patience = STALLS_BEFORE_IGNORING_LOCK * (double)repo->stall_seconds, last_write = clock_seconds();
    for (uint64_t stamp = 0; flock(lock, LOCK_EX | LOCK_NB) != 0; uv_sleep(LOCK_POLL_MS)) {
        if (download->batch->has_failed || clock_seconds() - last_write > patience) return false;
        HubActivity activity = hub_cache_activity(repo, download->file);
        if (activity.stamp == stamp) continue;
        stamp = activity.stamp;
        last_write = clock_seconds();
        set_held(download, MAX(activity.largest, *download->held));
    }
    return true;
}

static bool write_failed(Download *download) {
    return hub_cache_write_failed(download->partial_path, &download->client->error);
}

static void restart_hash(Download *download) {
    crypto_hash_sha256_init(&download->hash);
    download->hashed = 0;
}

// Hashes what the file really holds, and while it arrives, so that the check adds no wait at the end.
static bool hash_up_to(Download *download, int64_t end) {
    unsigned char bytes[64 << 10];
    while (hub_has_sha256(download->file) && download->hashed < end) {
        size_t wanted = MIN(sizeof bytes, (size_t)(end - download->hashed));
        ssize_t count = pread(download->partial, bytes, wanted, download->hashed);
        if (count <= 0)
            return error_set(&download->client->error, "cannot read %s: %s", download->partial_path,
                             count ? strerror(errno) : "another process has cut it short");
        crypto_hash_sha256_update(&download->hash, bytes, (size_t)count);
        download->hashed += count;
    }
    return true;
}

static bool has_right_hash(Download *download) {
    unsigned char digest[crypto_hash_sha256_BYTES];
    char digits[2 * sizeof digest + 1];
    crypto_hash_sha256_final(&download->hash, digest);
    sodium_bin2hex(digits, sizeof digits, digest, sizeof digest);
    return !hub_has_sha256(download->file) || strcasecmp(digits, download->file->etag) == 0;
}

static bool write_bytes(void *context, int64_t offset, Str bytes) {
    Download *download = context;
    if (offset < download->hashed) restart_hash(download); // the server has ignored the range
    while (bytes.size > 0) {
        ssize_t written = pwrite(download->partial, bytes.data, bytes.size, offset);
        if (written < 0) return write_failed(download);
        bytes = str_after(bytes, (size_t)written);
        offset += written;
    }
    set_held(download, MAX(offset, *download->held));
    return hash_up_to(download, offset) && !download->batch->has_failed;
}

// Only failures in a row count: a link that keeps breaking still gets there.
static bool fill_partial(Download *download) {
    const HubFile *file = download->file;
    set_held(download, partial_size(download->partial_path, file));
    restart_hash(download);
    if (!hash_up_to(download, *download->held)) return false;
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
    return hash_up_to(download, file->size);
}

static bool empty_partial(Download *download) {
    return ftruncate(download->partial, 0) == 0 || write_failed(download);
}

// What an earlier run left may have holes, and the link may damage bytes. So a file gets a second chance.
static bool fill_and_verify(Download *download) {
    const char *name = download->file->name;
    if (!fill_partial(download)) return false;
    if (has_right_hash(download)) return true;
    log_warning("%s does not have the SHA-256 that the hub lists; downloading it again from its start", name);
    if (!empty_partial(download) || !fill_partial(download)) return false;
    if (has_right_hash(download)) return true;
    unlink(download->partial_path);
    return error_set(&download->client->error,
                     "%s does not have the SHA-256 that the hub lists; check HF_ENDPOINT and any proxy",
                     name);
}

static bool download_blob(Download *download) {
    const HubFile *file = download->file;
    download->partial = open(download->partial_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (download->partial < 0) return write_failed(download);
    struct stat status;
    bool is_too_long = fstat(download->partial, &status) == 0 && status.st_size > file->size;
    bool ok = (!is_too_long || empty_partial(download)) && fill_and_verify(download);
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
                         .path = hub_cache_blob(batch->repo, arena, file)};
    const char *lock_path = str_format(arena, "%s/%s.lock", batch->repo->locks, file->etag);
    int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    if (lock < 0) return hub_cache_write_failed(lock_path, &client->error);
    download.partial_path = hub_cache_partial_blob(batch->repo, arena, file, wait_for_lock(&download, lock));
    bool ok = !batch->has_failed && (is_whole(download.path, file) || download_blob(&download));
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
    const HubFile *too_large = NULL;
    int64_t held = 0, total = 0;
    size_t wanted = 0;
    for (size_t i = 0; i < count; i++) {
        const HubFile *file = &files[i];
        if (file->state != HUB_FILE_REMOTE) continue;
        batch.held[i] = is_whole(hub_cache_blob(repo, arena, file), file)
                            ? file->size
                            : partial_size(hub_cache_partial_blob(repo, arena, file, true), file);
        held += batch.held[i];
        total += file->size;
        wanted++;
        if (file->is_in_storage && file->size > LARGEST_PLAIN_DOWNLOAD_BYTES && batch.held[i] < file->size)
            too_large = file;
    }
    if (wanted == 0) return true;
    bool has_room = hub_cache_reserve(repo, arena, total - held, error);
    if (too_large) {
        return error_set(
            error,
            "%s has over 50 GB, which the hub does not serve by plain HTTP: run `hf download %s` "
            "first%s%s",
            too_large->name, repo->name, has_room ? "" : "; besides, ", has_room ? "" : error->message);
    }
    if (!has_room) return false;

    log_info("downloading %zu file%s of %s into %s", wanted, wanted == 1 ? "" : "s", repo->name, repo->cache);
    batch.progress = progress_start("download", PROGRESS_BYTES, held, total);
    bool ok = run_batch(&batch);
    progress_finish(&batch.progress);
    return ok;
}
