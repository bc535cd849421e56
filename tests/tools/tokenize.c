// tokenize FOLDER: answers each line of JSON on standard input with one line of JSON.
//   {"text", "add_special"}              -> {"ids", "seconds"} or {"error"}
//   {"ids", "skip_special", "started"}   -> {"parts"}: the text after each id, and at the end
//   {"piece"}                            -> {"hex"}: that id's bytes
//   {}                                   -> {"size", "eos", "special", "seconds"}: the time is the load's
// Seconds are the processor's, so that a busy machine changes them little.
#include <stdio.h>
#include <time.h>

#include "base/json.h"
#include "base/utf8.h"
#include "text/tokenizer/tokenizer.h"

static double processor_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

static void write_ids(const char *key, Tokens *tokens, Buffer *reply) {
    buffer_printf(reply, "\"%s\":[", key);
    for (size_t i = 0; i < tokens->count; i++) buffer_printf(reply, i ? ",%d" : "%d", tokens->items[i]);
    buffer_append_char(reply, ']');
    free(tokens->items);
}

static void encode(const Tokenizer *tokenizer, const Json *request, Buffer *reply) {
    Tokens tokens = {0};
    Error error;
    double start = processor_seconds();
    if (tokenizer_encode(tokenizer, json_string(json_get(request, "text")),
                         json_is_true(json_get(request, "add_special")), &tokens, &error)) {
        buffer_printf(reply, "\"seconds\":%g,", processor_seconds() - start);
    } else {
        buffer_append(reply, STR("\"error\":"));
        json_write_string(reply, str_from(error.message));
        buffer_append_char(reply, ',');
    }
    write_ids("ids", &tokens, reply);
}

static void write_part(Buffer *part, char separator, Buffer *reply) {
    INVARIANT(utf8_is_valid(buffer_str(part)));
    json_write_string(reply, buffer_str(part));
    buffer_append_char(reply, separator);
    buffer_free(part);
}

static void decode(const Tokenizer *tokenizer, const Json *request, Buffer *reply) {
    Detokenizer detokenizer = {.tokenizer = tokenizer,
                               .skip_special = json_is_true(json_get(request, "skip_special")),
                               .started = json_is_true(json_get(request, "started"))};
    Buffer part = {0};
    buffer_append(reply, STR("\"parts\":["));
    JSON_FOR_EACH (id, json_get(request, "ids")) {
        detokenizer_push(&detokenizer, (int32_t)id->integer, &part);
        write_part(&part, ',', reply);
    }
    detokenizer_finish(&detokenizer, &part);
    write_part(&part, ']', reply);
}

static void write_piece(Str piece, Buffer *reply) {
    buffer_append(reply, STR("\"hex\":\""));
    for (size_t i = 0; i < piece.size; i++) buffer_printf(reply, "%02x", (unsigned char)piece.data[i]);
    buffer_append_char(reply, '"');
}

static void describe(const Tokenizer *tokenizer, double load_seconds, Buffer *reply) {
    buffer_printf(reply, "\"size\":%d,\"eos\":%d,\"seconds\":%g,", tokenizer_size(tokenizer),
                  tokenizer_eos(tokenizer), load_seconds);
    Tokens special = {0};
    for (int32_t id = 0; id < tokenizer_size(tokenizer); id++) {
        if (tokenizer_is_special(tokenizer, id)) ARRAY_PUSH(&special, id);
    }
    write_ids("special", &special, reply);
}

int main(int argc, char **argv) {
    if (argc != 2) die("usage: tokenize FOLDER");
    Error error;
    double start = processor_seconds();
    Tokenizer *tokenizer = tokenizer_load(argv[1], &error);
    if (!tokenizer) {
        fprintf(stderr, "%s\n", error.message);
        return 2; // die() would skip the leak check
    }
    double load_seconds = processor_seconds() - start;

    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        Arena arena = {0};
        Buffer reply = {0};
        const Json *request = json_parse(&arena, (Str){line, (size_t)size}, &error);
        if (!request) die("%s", error.message);
        if (json_get(request, "text")) {
            encode(tokenizer, request, &reply);
        } else if (json_get(request, "ids")) {
            decode(tokenizer, request, &reply);
        } else if (json_get(request, "piece")) {
            write_piece(tokenizer_piece(tokenizer, (int32_t)json_get(request, "piece")->integer), &reply);
        } else {
            describe(tokenizer, load_seconds, &reply);
        }
        printf("{%s}\n", reply.data);
        buffer_free(&reply);
        arena_free(&arena);
    }
    free(line);
    tokenizer_free(tokenizer);
    return 0;
}
