// libcurl, set up for an OpenAI server.
#include "server/bench/client.h"

#include <strings.h>

#include "base/environment.h"

enum { CONNECT_SECONDS = 60, CALL_SECONDS = 60, REQUEST_SECONDS = 6 * 3600, MAX_REPLY_SIZE = 256 << 20 };

static void add_usual_header(Client *client, const char *line) {
    for (const struct curl_slist *given = client->headers; given; given = given->next) {
        if (strncasecmp(given->data, line, strcspn(line, ":") + 1) == 0) return;
    }
    client->headers = curl_slist_append(client->headers, line);
}

void client_open(Client *client, const BenchOptions *options, Arena *arena) {
    *client = (Client){options->root_url, .caller = curl_easy_init()};
    for (size_t i = 0; i < options->headers.count; i++) {
        char *line = str_format(arena, "%s", options->headers.items[i]);
        line[strcspn(line, "=")] = ':';
        client->headers = curl_slist_append(client->headers, line);
    }
    add_usual_header(client, "Content-Type: application/json");
    add_usual_header(client, "Expect:"); // a round trip that would count as the server's time
    const char *key = environment_or("OPENAI_API_KEY", NULL);
    if (key)
        add_usual_header(client,
                         str_format(arena, "Authorization: Bearer %.*s", (int)strcspn(key, "\r\n"), key));
}

void client_close(Client *client) {
    curl_easy_cleanup(client->caller);
    curl_slist_free_all(client->headers);
}

void client_prepare(const Client *client, CURL *transfer, const char *url, Str body) {
    curl_easy_setopt(transfer, CURLOPT_URL, url);
    curl_easy_setopt(transfer, CURLOPT_HTTPHEADER, client->headers);
    curl_easy_setopt(transfer, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1); // a connection a stream
    curl_easy_setopt(transfer, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(transfer, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(transfer, CURLOPT_TIMEOUT, (long)REQUEST_SECONDS);
    if (body.size == 0) {
        curl_easy_setopt(transfer, CURLOPT_HTTPGET, 1L);
    } else {
        curl_easy_setopt(transfer, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)body.size);
        curl_easy_setopt(transfer, CURLOPT_POSTFIELDS, body.data);
    }
}

Str client_complaint(const Json *reply, Str text) {
    const Json *error = json_get(reply, "error");
    const Json *message = json_get(error ? error : reply, "message");
    if (json_is(message, JSON_STRING)) return message->string;
    return json_is(error, JSON_STRING) ? error->string : text;
}

bool client_succeeded(CURL *transfer, CURLcode code, Str reply, Error *error) {
    if (code != CURLE_OK) return error_set(error, "%s", curl_easy_strerror(code));
    long status = 0;
    curl_easy_getinfo(transfer, CURLINFO_RESPONSE_CODE, &status);
    if (status == 200) return true;
    Arena arena = {0};
    Str complaint = client_complaint(json_parse(&arena, reply, error), reply);
    error_set(error, "HTTP %ld%s: %.*s", status,
              status == 401 ? " (set OPENAI_API_KEY to the server's key)" : "", STR_ARGS(complaint));
    arena_free(&arena);
    return false;
}

static size_t collect(char *bytes, size_t size, size_t count, void *context) {
    Buffer *reply = context;
    buffer_append(reply, (Str){bytes, size * count});
    return reply->size <= MAX_REPLY_SIZE ? size * count : 0;
}

const Json *client_call(Client *client, const char *route, Str body, Arena *arena, Error *error) {
    Buffer text = {0};
    CURL *transfer = client->caller;
    client_prepare(client, transfer, str_format(arena, "%s%s", client->root_url, route), body);
    curl_easy_setopt(transfer, CURLOPT_TIMEOUT, (long)CALL_SECONDS);
    curl_easy_setopt(transfer, CURLOPT_WRITEFUNCTION, collect);
    curl_easy_setopt(transfer, CURLOPT_WRITEDATA, &text);
    CURLcode code = curl_easy_perform(transfer);
    curl_easy_getinfo(transfer, CURLINFO_RESPONSE_CODE, &client->status);

    bool succeeded = client_succeeded(transfer, code, buffer_str(&text), error);
    const Json *reply = succeeded ? json_parse(arena, buffer_str(&text), error) : NULL;
    if (!reply) error_prefix(error, "%s%s", client->root_url, route);
    buffer_free(&text);
    return reply;
}
