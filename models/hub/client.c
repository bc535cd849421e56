#include "models/hub/client.h"

#include <inttypes.h>
#include <strings.h>
#include <uv.h>

#include "base/environment.h"
#include "base/log.h"
#include "base/numbers.h"

enum { MOST_REDIRECTS = 10, FIRST_PAUSE_MS = 250, RECEIVE_BUFFER_BYTES = 512 << 10 };
enum { LONGEST_WAIT_SECONDS = 15 * 60 }; // the hub's rate limits have windows of 5 minutes
enum { LONGEST_LIST_BYTES = 16 << 20, ANY_SIZE = -1 };
static const int64_t LARGEST_FILE_BYTES = INT64_C(1) << 44;

// One request with its redirects. Headers are NULL until they come.
typedef struct {
    HubClient *client;
    const HubFile *file;
    const char *origin; // of the server that answered last
    long status;
    const char *etag, *content_length, *content_range, *error_code, *rate_limit; // of the last answer
    const char *commit, *linked_etag, *linked_size;                              // a redirect may carry these

    HubSink *sink;  // NULL asks for the headers alone
    void *context;  // the sink's
    int64_t offset; // of the body's next byte
    bool has_begun, was_stopped, is_too_long;
} Request;

HubClient hub_client_open(const HubRepo *repo) {
    CURL *curl = curl_easy_init();
    if (!curl) die("cannot start libcurl");
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "lockstep/" LOCKSTEP_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, repo->lookup_seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    const char *certificates = environment_or("SSL_CERT_FILE", NULL);
    if (certificates) curl_easy_setopt(curl, CURLOPT_CAINFO, certificates);
    return (HubClient){.repo = repo, .curl = curl};
}

void hub_client_close(HubClient *client) {
    curl_easy_cleanup(client->curl);
    arena_free(&client->arena);
}

bool hub_client_back_off(HubClient *client, int failures, int attempts) {
    if (!client->may_retry || failures >= attempts) return false;
    long seconds = client->retry_seconds;
    if (seconds > LONGEST_WAIT_SECONDS)
        return error_set(&client->error, "%s, and asks for a wait of %ld s", client->error.message, seconds);
    if (seconds > 0) {
        log_warning("%s; trying again in %ld s, as it asks", client->error.message, seconds);
        uv_sleep(1000 * (unsigned)seconds);
    } else {
        log_warning("%s; trying again", client->error.message);
        uv_sleep((unsigned)FIRST_PAUSE_MS << (failures - 1));
    }
    return true;
}

// "scheme://host:port" for a URL of HTTP or HTTPS, else NULL.
static const char *origin_of(Arena *arena, const char *url) {
    CURLU *parsed = curl_url();
    char *scheme = NULL, *host = NULL, *port = NULL;
    bool is_web = curl_url_set(parsed, CURLUPART_URL, url, 0) == CURLUE_OK &&
                  curl_url_get(parsed, CURLUPART_SCHEME, &scheme, 0) == CURLUE_OK &&
                  curl_url_get(parsed, CURLUPART_HOST, &host, 0) == CURLUE_OK &&
                  curl_url_get(parsed, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) == CURLUE_OK &&
                  (strcmp(scheme, "http") == 0 || strcmp(scheme, "https") == 0);
    const char *origin = is_web ? str_format(arena, "%s://%s:%s", scheme, host, port) : NULL;
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parsed);
    return origin;
}

static const char *file_url(HubClient *client, const char *revision, const char *name) {
    char *escaped_revision = curl_easy_escape(client->curl, revision, 0);
    int folder_size = strchr(name, '/') ? (int)strcspn(name, "/") + 1 : 0; // its slash must stay one
    char *escaped_name = curl_easy_escape(client->curl, name + folder_size, 0);
    const char *url = str_format(&client->arena, "%s/%s/resolve/%s/%.*s%s", client->repo->endpoint,
                                 client->repo->name, escaped_revision, folder_size, name, escaped_name);
    curl_free(escaped_revision);
    curl_free(escaped_name);
    return url;
}

// -1 unless the text is a size that a file can have.
static int64_t parse_size(const char *text) {
    if (!text) return -1;
    char *end;
    int64_t size = strtoll(text, &end, 10);
    return end != text && !*end && size >= 0 && size <= LARGEST_FILE_BYTES ? size : -1;
}

static void keep_header(Request *request, Str line, const char *name, const char **value) {
    size_t size = strlen(name);
    if (line.size >= size && strncasecmp(line.data, name, size) == 0)
        *value = str_copy(&request->client->arena, str_trim(str_after(line, size))).data;
}

static size_t on_header(char *data, size_t size, size_t count, void *context) {
    Request *request = context;
    Str line = {data, size * count};
    curl_easy_getinfo(request->client->curl, CURLINFO_RESPONSE_CODE, &request->status);
    keep_header(request, line, "ETag:", &request->etag);
    keep_header(request, line, "Content-Length:", &request->content_length);
    keep_header(request, line, "Content-Range:", &request->content_range);
    keep_header(request, line, "X-Error-Code:", &request->error_code);
    keep_header(request, line, "RateLimit:", &request->rate_limit);
    keep_header(request, line, "X-Repo-Commit:", &request->commit);
    keep_header(request, line, "X-Linked-Etag:", &request->linked_etag);
    keep_header(request, line, "X-Linked-Size:", &request->linked_size);
    return line.size;
}

static bool has_file(const Request *request) {
    return request->status == 200 || request->status == 206;
}

static bool wrong_size(Request *request) {
    return error_set(&request->client->error,
                     "%s did not send the %" PRId64 " bytes of %s that the hub lists", request->origin,
                     request->file->size, request->file->name);
}

// The headers must describe this file, or a proxy's error page would become part of it.
static bool begin_body(Request *request) {
    int64_t size = request->file->size;
    request->has_begun = true;
    if (request->status == 200) {
        request->offset = 0;
        return size == ANY_SIZE || !request->content_length || parse_size(request->content_length) == size;
    }
    const char *range = str_format(&request->client->arena, "bytes %" PRId64 "-%" PRId64 "/%" PRId64,
                                   request->offset, size - 1, size);
    return request->content_range && strcmp(request->content_range, range) == 0;
}

static bool take_bytes(Request *request, Str bytes) {
    if (!request->has_begun && !begin_body(request)) return wrong_size(request);
    int64_t most = request->file->size == ANY_SIZE ? LONGEST_LIST_BYTES : request->file->size;
    request->is_too_long = request->offset + (int64_t)bytes.size > most;
    if (request->is_too_long) return wrong_size(request);
    request->offset += (int64_t)bytes.size;
    return request->sink(request->context, request->offset - (int64_t)bytes.size, bytes);
}

static size_t on_body(char *data, size_t size, size_t count, void *context) {
    Request *request = context;
    Str bytes = {data, size * count};
    request->was_stopped = has_file(request) && !take_bytes(request, bytes);
    return request->was_stopped ? 0 : bytes.size;
}

static bool exchange(Request *request, const char *url, bool with_token) {
    HubClient *client = request->client;
    CURL *curl = client->curl;
    const char *token = with_token ? client->repo->token : NULL;
    struct curl_slist *headers =
        token ? curl_slist_append(NULL, str_format(&client->arena, "Authorization: Bearer %s", token)) : NULL;
    const char *range = request->offset ? str_format(&client->arena, "%" PRId64 "-", request->offset) : NULL;
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_RANGE, range);
    curl_easy_setopt(curl, request->sink ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, request->sink ? 0L : client->repo->lookup_seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, request->sink ? client->repo->stall_seconds : 0L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, request);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, request);
    request->etag = request->content_length = request->content_range = request->error_code =
        request->rate_limit = NULL;
    CURLcode result = curl_easy_perform(curl);
    curl_slist_free_all(headers);
    if (result == CURLE_OK || request->was_stopped) return !request->was_stopped;

    bool is_untrusted = result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE;
    client->may_retry = !is_untrusted;
    return error_set(&client->error, "cannot get %s from %s: %s%s", request->file->name, request->origin,
                     curl_easy_strerror(result),
                     is_untrusted ? "; set SSL_CERT_FILE to the certificates to trust" : "");
}

// Redirects are followed here and not by libcurl, so that the token goes to the endpoint's origin alone.
static bool perform(Request *request, const char *url) {
    HubClient *client = request->client;
    client->may_retry = false;
    client->retry_seconds = 0;
    const char *hub = origin_of(&client->arena, client->repo->endpoint);
    if (!hub)
        return error_set(&client->error, "HF_ENDPOINT must be a URL that starts with https:// or http://");
    for (int redirects = 0; redirects <= MOST_REDIRECTS; redirects++) {
        request->origin = origin_of(&client->arena, url);
        if (!request->origin) return error_set(&client->error, "%s redirects to a URL that is not HTTP", hub);
        if (!exchange(request, url, strcmp(request->origin, hub) == 0)) return false;
        char *location = NULL;
        curl_easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &location);
        if (!location) return true;
        if (!request->sink && request->linked_etag && request->linked_size) {
            request->status = 200; // the hub describes a large file on its redirect to the storage
            return true;
        }
        url = str_copy(&client->arena, str_from(location)).data;
    }
    return error_set(&client->error, "%s redirects more than %d times", hub, MOST_REDIRECTS);
}

static bool has_error_code(const Request *request, const char *code) {
    return request->error_code && strcmp(request->error_code, code) == 0;
}

// The hub sends `RateLimit: "resolvers";r=0;t=55` with every answer, where t counts the whole seconds until
// the next window. Other servers send Retry-After.
static long asked_wait(const Request *request) {
    const char *reset =
        request->status == 429 && request->rate_limit ? strstr(request->rate_limit, "t=") : NULL;
    if (reset) return MIN(strtol(reset + strlen("t="), NULL, 10), INT32_MAX) + 1;
    curl_off_t seconds = 0;
    curl_easy_getinfo(request->client->curl, CURLINFO_RETRY_AFTER, &seconds);
    return (long)seconds;
}

static bool explain_status(const Request *request) {
    const HubRepo *repo = request->client->repo;
    Error *error = &request->client->error;
    long status = request->status;
    const char *remedy =
        repo->token ? "check that HF_TOKEN has access" : "set HF_TOKEN to a token with access";
    if (has_error_code(request, "GatedRepo")) {
        return error_set(error, "the model is gated (HTTP %ld); accept its terms at %s/%s and %s", status,
                         request->origin, repo->name, remedy);
    }
    if (has_error_code(request, "RevisionNotFound")) {
        return error_set(error, "%s has no revision '%s' of it", request->origin, repo->revision);
    }
    // The hub answers 401 for a name that does not exist, so as not to tell it from a private one.
    if (!request->sink && (status == 401 || status == 403 || status == 404)) {
        return error_set(error,
                         "there is no such folder, and %s does not offer such a model (HTTP %ld); check the "
                         "spelling or, if it is private or gated, %s",
                         request->origin, status, remedy);
    }
    request->client->may_retry = status == 408 || status == 429 || status >= 500;
    request->client->retry_seconds = asked_wait(request);
    return error_set(error, "%s answered HTTP %ld for %s", request->origin, status, request->file->name);
}

// From W/"abc" or "abc" to abc.
static Str bare_etag(const char *header) {
    if (strncmp(header, "W/", 2) == 0) header += 2;
    header += strspn(header, "\"");
    return (Str){header, strcspn(header, "\"")};
}

static bool read_description(const Request *request, const char *revision, HubFile *file) {
    bool has_commit = request->commit && hub_is_commit(str_from(request->commit));
    if (has_commit) snprintf(file->commit, sizeof file->commit, "%s", request->commit);
    if (request->status == 404 && (!request->error_code || has_error_code(request, "EntryNotFound"))) {
        file->state = HUB_FILE_ABSENT;
        file->is_doubtful = !has_commit;
        // A mirror's bare 404 for a branch may as well mean that there is no such model.
        return has_commit || hub_is_commit(str_from(revision)) || explain_status(request);
    }
    if (request->status != 200) return explain_status(request);

    const char *header = request->linked_etag ? request->linked_etag : request->etag;
    Str etag = bare_etag(header ? header : "");
    file->size = parse_size(request->linked_size ? request->linked_size : request->content_length);
    if (!has_commit || !hub_is_plain_name(etag) || file->size < 0) {
        return error_set(&request->client->error,
                         "%s gave no valid commit, ETag and size for %s; check HF_ENDPOINT and any proxy",
                         request->origin, file->name);
    }
    snprintf(file->etag, sizeof file->etag, "%.*s", STR_ARGS(etag));
    file->is_in_storage = request->linked_size != NULL;
    file->state = HUB_FILE_REMOTE;
    return true;
}

bool hub_client_look_up(HubClient *client, const char *revision, HubFile *file, int attempts) {
    for (int failures = 1;; failures++) {
        Request request = {.client = client, .file = file};
        if (perform(&request, file_url(client, revision, file->name)) &&
            read_description(&request, revision, file))
            return true;
        if (!hub_client_back_off(client, failures, attempts)) return false;
    }
}

static bool append_bytes(void *buffer, int64_t offset, Str bytes) {
    (void)offset;
    buffer_append(buffer, bytes);
    return true;
}

const Json *hub_client_list_files(HubClient *client, const char *commit) {
    const HubRepo *repo = client->repo;
    const char *url =
        str_format(&client->arena, "%s/api/models/%s/revision/%s", repo->endpoint, repo->name, commit);
    Buffer text = {0};
    HubFile list = {.name = "the list of files", .size = ANY_SIZE};
    Request request = {.client = client, .file = &list, .sink = append_bytes, .context = &text};
    bool has_come = perform(&request, url) && text.size > 0;
    const Json *model = has_come ? json_parse(&client->arena, buffer_str(&text), &client->error) : NULL;
    buffer_free(&text);
    return json_get(model, "siblings");
}

HubBody hub_client_read(HubClient *client, const HubFile *file, int64_t offset, HubSink *sink,
                        void *context) {
    Request request = {.client = client, .file = file, .sink = sink, .context = context, .offset = offset};
    if (!perform(&request, file_url(client, file->commit, file->name)))
        return request.is_too_long ? HUB_BODY_WRONG : HUB_BODY_CUT;
    if (!has_file(&request)) {
        explain_status(&request);
        return HUB_BODY_CUT;
    }
    if (request.offset == file->size) return HUB_BODY_WHOLE;
    wrong_size(&request);
    return HUB_BODY_WRONG;
}
