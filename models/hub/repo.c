// A repository's name and the user's settings for the hub.
#include "models/hub/repo.h"

#include <ctype.h>
#include <limits.h>
#include <math.h>
#include <strings.h>
#include <uv.h>

#include "base/environment.h"
#include "base/file.h"
#include "base/numbers.h"
#include "base/utf8.h"

enum { COMMIT_DIGITS = 40, SHA256_DIGITS = 64, DEFAULT_SECONDS = 10, LONGEST_SECONDS = 24 * 60 * 60 };

static bool all_bytes(Str text, int (*test)(int)) {
    for (size_t i = 0; i < text.size; i++) {
        if (!test((unsigned char)text.data[i])) return false;
    }
    return true;
}

static int is_file_name_byte(int c) {
    return c != '/' && !iscntrl(c);
}

static int is_repo_name_byte(int c) {
    return isalnum(c) || c == '-' || c == '_' || c == '.' || c == '/';
}

bool hub_is_plain_name(Str name) {
    return name.size > 0 && name.size < HUB_ID_SIZE && name.data[0] != '.' &&
           all_bytes(name, is_file_name_byte);
}

bool hub_is_template_name(const char *name) {
    return hub_is_plain_name(str_from(name)) && all_bytes(str_from(name), is_repo_name_byte);
}

bool hub_is_commit(Str name) {
    return name.size == COMMIT_DIGITS && all_bytes(name, isxdigit);
}

bool hub_has_sha256(const HubFile *file) {
    return strlen(file->etag) == SHA256_DIGITS && all_bytes(str_from(file->etag), isxdigit);
}

// How many plain names are joined by slashes; 0 if any is not one.
static int count_plain_parts(const char *path) {
    for (int parts = 1;; parts++) {
        size_t size = strcspn(path, "/");
        if (!hub_is_plain_name((Str){path, size})) return 0;
        if (!path[size]) return parts;
        path += size + 1;
    }
}

// "--" stands for the slash in the cache.
static bool is_repo_name(const char *name) {
    int parts = count_plain_parts(name);
    return (parts == 1 || parts == 2) && all_bytes(str_from(name), is_repo_name_byte) && !strstr(name, "--");
}

// Dockerfiles and unit files leave a leading "~" as it is.
static const char *path_setting(Arena *arena, const char *variable, const char *otherwise) {
    const char *path = environment_or(variable, otherwise);
    char home[PATH_MAX];
    size_t size = sizeof home;
    if (!str_starts_with(str_from(path), STR("~/")) || uv_os_homedir(home, &size) != 0) return path;
    return str_format(arena, "%s%s", home, path + 1);
}

static bool is_yes(const char *value) {
    const char *words[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(value, words[i]) == 0) return true;
    }
    return false;
}

static bool read_seconds(const char *variable, long *seconds, Error *error) {
    double given = DEFAULT_SECONDS;
    if (!environment_seconds(variable, &given, error)) return false;
    *seconds = lround(ceil(MIN(given, LONGEST_SECONDS)));
    return true;
}

static bool read_token(HubRepo *repo, Arena *arena, const char *home, Error *error) {
    const char *source = "HF_TOKEN";
    Str token = str_from(environment_or(source, environment_or("HUGGING_FACE_HUB_TOKEN", "")));
    if (!token.size) {
        source = path_setting(arena, "HF_TOKEN_PATH", str_format(arena, "%s/token", home));
        Error unreadable; // in a shared HF_HOME it is someone else's
        if (!file_read(arena, source, &token, &unreadable)) return true;
    }
    token = str_trim(utf8_skip_mark(token));
    if (!all_bytes(token, isgraph)) {
        return error_set(error, "%s must hold one token and nothing else; copy it again", source);
    }
    repo->token = token.size ? str_copy(arena, token).data : NULL;
    return true;
}

static void place_in_cache(HubRepo *repo, Arena *arena, const char *home) {
    const char *usual = environment_or("HUGGINGFACE_HUB_CACHE", str_format(arena, "%s/hub", home));
    repo->cache = path_setting(arena, "HF_HUB_CACHE", usual);
    const char *name = repo->name, *slash = strchr(name, '/');
    if (slash) name = str_format(arena, "%.*s--%s", (int)(slash - name), name, slash + 1);
    repo->folder = str_format(arena, "%s/models--%s", repo->cache, name);
    repo->locks = str_format(arena, "%s/.locks/models--%s", repo->cache, name);
}

bool hub_repo_init(HubRepo *repo, Arena *arena, const char *name, const char *revision, Error *error) {
    *repo = (HubRepo){.name = name, .revision = revision ? revision : "main"};
    if (!is_repo_name(name)) {
        return error_set(error, "there is no folder '%s', and a hub name has the form owner/model", name);
    }
    if (!count_plain_parts(repo->revision)) {
        return error_set(error, "revision '%s' is not the name of a branch, a tag or a commit", revision);
    }
    const char *usual_home =
        str_format(arena, "%s/huggingface", environment_or("XDG_CACHE_HOME", "~/.cache"));
    const char *home = path_setting(arena, "HF_HOME", usual_home);
    place_in_cache(repo, arena, home);

    Str endpoint = str_from(environment_or("HF_ENDPOINT", "https://huggingface.co"));
    while (str_ends_with(endpoint, STR("/"))) endpoint.size--;
    repo->endpoint = str_copy(arena, endpoint).data;
    repo->offline = is_yes(environment_or("HF_HUB_OFFLINE", environment_or("TRANSFORMERS_OFFLINE", "")));
    return read_seconds("HF_HUB_ETAG_TIMEOUT", &repo->lookup_seconds, error) &&
           read_seconds("HF_HUB_DOWNLOAD_TIMEOUT", &repo->stall_seconds, error) &&
           read_token(repo, arena, home, error);
}
