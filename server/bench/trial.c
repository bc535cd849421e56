// Reads server-sent events, as they come, into a trial's times and counts.
#include "server/bench/trial.h"

#include <limits.h>

#include "server/bench/client.h"

enum { MAX_LINE_SIZE = 16 << 20 };

// The first cause is the one to keep.
static void fail(Trial *trial, Str cause) {
    if (trial->failure) return;
    Error line;
    error_set(&line, "%.*s", STR_ARGS(cause));
    trial->failure = strdup(line.message);
    INVARIANT(trial->failure);
}

static bool read_count(const Json *value, int *count) {
    if (!json_is(value, JSON_INTEGER) || value->integer < 0 || value->integer > INT_MAX) return false;
    *count = (int)value->integer;
    return true;
}

static void read_chunk(Trial *trial, const Json *chunk, double now) {
    const Json *usage = json_get(chunk, "usage");
    read_count(json_get(usage, "prompt_tokens"), &trial->input_tokens);
    if (read_count(json_get(usage, "completion_tokens"), &trial->output_tokens)) trial->has_usage = true;

    const Json *choices = json_get(chunk, "choices");
    if (json_count(choices) == 0) return;
    ARRAY_PUSH(&trial->chunk_times, now);
    if (!trial->keeps_text) return;
    buffer_append(&trial->text, json_string(json_get(choices->items, "text")));
    buffer_append(&trial->text, json_string(json_get(json_get(choices->items, "delta"), "content")));
}

// Most events only carry a token, and parsing them all would halve the rate that the client can follow.
// Quotes are escaped inside strings, so generated text cannot pass for these keys.
static bool is_plain_token(Str data) {
    return str_find(data, STR("\"choices\":[{")) >= 0 && str_find(data, STR("_tokens\"")) < 0 &&
           str_find(data, STR("\"error\"")) < 0;
}

static void read_event(Trial *trial, Str data, double now) {
    if (str_is(data, "[DONE]")) {
        trial->is_done = true;
    } else if (!trial->keeps_text && is_plain_token(data)) {
        ARRAY_PUSH(&trial->chunk_times, now);
    } else {
        Arena arena = {0};
        Error error;
        const Json *chunk = json_parse(&arena, data, &error);
        if (!chunk) {
            error_prefix(&error, "an event is not JSON");
            fail(trial, str_from(error.message));
        } else if (json_get(chunk, "error") || str_is(json_string(json_get(chunk, "object")), "error")) {
            fail(trial, client_complaint(chunk, data));
        } else {
            read_chunk(trial, chunk, now);
        }
        arena_free(&arena);
    }
}

static void read_line(Trial *trial, Str line, double now) {
    if (str_ends_with(line, STR("\r"))) line.size--;
    if (!str_starts_with(line, STR("data:"))) return;
    size_t start = str_starts_with(line, STR("data: ")) ? strlen("data: ") : strlen("data:");
    if (start < line.size) read_event(trial, str_after(line, start), now);
}

bool trial_receive(Trial *trial, Str bytes, double now) {
    for (const char *newline; (newline = memchr(bytes.data, '\n', bytes.size));) {
        size_t size = newline - bytes.data;
        buffer_append(&trial->unread, str_slice(bytes, 0, size));
        read_line(trial, buffer_str(&trial->unread), now);
        buffer_truncate(&trial->unread, 0);
        bytes = str_after(bytes, size + 1);
    }
    buffer_append(&trial->unread, bytes);
    if (trial->unread.size > MAX_LINE_SIZE) fail(trial, STR("a line of the stream is over 16 MiB"));
    return !trial->failure;
}

void trial_end(Trial *trial, const char *failure) {
    if (failure) fail(trial, str_from(failure));
    if (trial->chunk_times.count == 0) fail(trial, STR("the reply was not a stream of tokens"));
    if (!trial->is_done && !trial->has_usage) fail(trial, STR("the stream ended before its [DONE]"));
    if (!trial->has_usage) trial->output_tokens = (int)trial->chunk_times.count;
    if (trial->failure) trial->output_tokens = 0;
    buffer_free(&trial->unread);
}

void trial_free(Trial *trial) {
    free(trial->chunk_times.items);
    buffer_free(&trial->text);
    free(trial->failure);
}
