// constrain FOLDER SIZE END_TOKEN: answers each line of JSON on standard input with one line of JSON.
// A request has a "shape", which is {KIND: text, schema or list of shapes}, and any of:
//   "texts": for each, "verdicts" says how its tokens fare: "whole", "prefix" or "banned"
//   "walks": that many random walks of at most "steps" tokens, side by side, from "seed". With chance
//            "nudge" a step takes a token with a quote. "exhaustive" tries every token at every step.
// The reply also has timings, the ids of the masks that "texts" met and the size of the heap, or else an
// "error". A mask that is empty or disagrees with advancing aborts the program.
#include <malloc.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "base/random.h"
#include "text/constraint/constraint.h"

typedef struct {
    Tokenizer *tokenizer;
    ConstraintCache *cache;
    int size;
    int32_t end_token;
    uint32_t *closers; // a mask of the tokens that have a quote and no backslash
    // Of the current request.
    Constraint *constraint;
    Random random;
    Buffer token_seconds, mask_ids;
} Driver;

typedef struct {
    ConstraintMatcher *matcher;
    Tokens tokens;
    bool ended;
} Walk;

static Shape read_shape(Arena *arena, const Json *json) {
    static const char *const kinds[] = {"text",  "markup",   "regex",  "json_object", "json_schema",
                                        "until", "sequence", "choice", "repeat"};
    const Json *value = &json->items[0];
    Shape shape = {.text = json_string(value)};
    while (!str_is(value->key, kinds[shape.kind])) INVARIANT(++shape.kind < COUNT_OF(kinds));
    if (shape.kind == SHAPE_JSON_SCHEMA) shape.schema = value;
    if (shape.kind < SHAPE_SEQUENCE) return shape;
    Shape *parts = ARENA_NEW(arena, Shape, value->count + 1);
    JSON_FOR_EACH (part, value) parts[shape.count++] = read_shape(arena, part);
    shape.parts = parts;
    return shape;
}

static double number(const Json *request, const char *key) {
    const Json *value = json_get(request, key);
    return value ? value->number : 0;
}

static bool allows(const uint32_t *words, int32_t token) {
    return words[token / 32] >> token % 32 & 1;
}

// Notes the time for the mask and the advance together.
static bool advance(Driver *driver, ConstraintMatcher *matcher, int32_t token, double mask_seconds) {
    double start = clock_seconds();
    bool allowed = constraint_advance(matcher, token);
    buffer_printf(&driver->token_seconds, ",%.3g", clock_seconds() - start + mask_seconds);
    return allowed;
}

static TokenMask timed_mask(ConstraintMatcher *matcher, double *seconds) {
    double start = clock_seconds();
    TokenMask mask = constraint_mask(matcher);
    *seconds = clock_seconds() - start;
    INVARIANT(mask.words);
    return mask;
}

static const char *judge(Driver *driver, Str text) {
    Tokens tokens = {0};
    Error error;
    INVARIANT(tokenizer_encode(driver->tokenizer, text, false, &tokens, &error));
    ARRAY_PUSH(&tokens, driver->end_token);
    ConstraintMatcher *matcher = constraint_matcher_new(driver->constraint);
    size_t taken = 0;
    for (; taken < tokens.count; taken++) {
        double seconds;
        TokenMask mask = timed_mask(matcher, &seconds);
        bool allowed = allows(mask.words, tokens.items[taken]);
        INVARIANT(advance(driver, matcher, tokens.items[taken], seconds) == allowed);
        buffer_printf(&driver->mask_ids, ",%llu", (unsigned long long)mask.id);
        if (!allowed) break;
    }
    constraint_matcher_free(matcher);
    free(tokens.items);
    if (taken == tokens.count) return "whole";
    return taken + 1 == tokens.count ? "prefix" : "banned";
}

// One of the tokens in both masks, or -1. The second may be NULL.
static int32_t draw(Driver *driver, const uint32_t *words, const uint32_t *among) {
    int word_count = CEIL_DIV(driver->size, 32), total = 0;
    for (int i = 0; i < word_count; i++) total += __builtin_popcount(words[i] & (among ? among[i] : ~0U));
    if (!total) return -1;
    int left = random_between(&driver->random, 0, total - 1);
    for (int i = 0;; i++) {
        for (uint32_t word = words[i] & (among ? among[i] : ~0U); word; word &= word - 1) {
            if (!left--) return i * 32 + __builtin_ctz(word);
        }
    }
}

static void check_mask(Driver *driver, const Walk *walk) {
    size_t word_count = CEIL_DIV(driver->size, 32);
    uint32_t *words = memcpy(NEW(uint32_t, word_count), constraint_mask(walk->matcher).words, 4 * word_count);
    ConstraintMatcher *rival = NULL;
    for (int32_t token = 0; token < 32 * (int32_t)word_count; token++) {
        if (!rival) {
            rival = constraint_matcher_new(driver->constraint);
            for (size_t i = 0; i < walk->tokens.count; i++)
                INVARIANT(constraint_advance(rival, walk->tokens.items[i]));
        }
        INVARIANT(constraint_advance(rival, token) == allows(words, token));
        if (!allows(words, token)) continue;
        constraint_matcher_free(rival);
        rival = NULL;
    }
    constraint_matcher_free(rival);
    free(words);
}

static void take_step(Driver *driver, Walk *walk, const Json *request) {
    if (json_is_true(json_get(request, "exhaustive"))) check_mask(driver, walk);
    double seconds;
    TokenMask mask = timed_mask(walk->matcher, &seconds);
    bool nudged = random_fraction(&driver->random) < number(request, "nudge");
    int32_t token = nudged ? draw(driver, mask.words, driver->closers) : -1;
    if (token < 0) token = draw(driver, mask.words, NULL);
    INVARIANT(token >= 0 && advance(driver, walk->matcher, token, seconds));
    walk->ended = token == driver->end_token;
    if (!walk->ended) ARRAY_PUSH(&walk->tokens, token);
}

static void write_walk(const Driver *driver, const Walk *walk, Buffer *reply) {
    buffer_printf(reply, "{\"ended\":%s,\"tokens\":[", walk->ended ? "true" : "false");
    for (size_t i = 0; i < walk->tokens.count; i++)
        buffer_printf(reply, i ? ",%d" : "%d", walk->tokens.items[i]);
    buffer_append(reply, STR("],\"hex\":\""));
    for (size_t i = 0; i < walk->tokens.count; i++) {
        Str piece = tokenizer_piece(driver->tokenizer, walk->tokens.items[i]);
        for (size_t k = 0; k < piece.size; k++) buffer_printf(reply, "%02x", (uint8_t)piece.data[k]);
    }
    buffer_append(reply, STR("\"}"));
}

static void run_walks(Driver *driver, const Json *request, Buffer *reply) {
    int count = (int)number(request, "walks");
    Walk *walks = NEW(Walk, count);
    for (int i = 0; i < count; i++) walks[i].matcher = constraint_matcher_new(driver->constraint);
    for (int step = 0; step < number(request, "steps"); step++) {
        for (int i = 0; i < count; i++) {
            if (!walks[i].ended) take_step(driver, &walks[i], request);
        }
    }
    buffer_append(reply, STR("\"walks\":["));
    for (int i = 0; i < count; i++) {
        if (i) buffer_append_char(reply, ',');
        write_walk(driver, &walks[i], reply);
        constraint_matcher_free(walks[i].matcher);
        free(walks[i].tokens.items);
    }
    buffer_append(reply, STR("],"));
    free(walks);
}

// Each item of the list begins with a comma. Releases the list.
static void write_list(const char *key, Buffer *list, Buffer *reply) {
    buffer_printf(reply, "\"%s\":[%s],", key, list->size ? list->data + 1 : "");
    buffer_free(list);
}

static size_t heap_bytes(void) {
#ifdef __SANITIZE_ADDRESS__
    size_t __sanitizer_get_current_allocated_bytes(void);
    return __sanitizer_get_current_allocated_bytes();
#else
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
#endif
}

static void answer(Driver *driver, const Json *request, Arena *arena, Buffer *reply) {
    Shape shape = read_shape(arena, json_get(request, "shape"));
    Error error;
    double start = clock_seconds();
    driver->constraint = constraint_compile(driver->cache, &shape, &error);
    buffer_printf(reply, "\"compile_seconds\":%g,", clock_seconds() - start);
    if (!driver->constraint) {
        buffer_append(reply, STR("\"error\":"));
        json_write_string(reply, str_from(error.message));
        return;
    }
    Constraint *again = constraint_compile(driver->cache, &shape, &error);
    INVARIANT(again == driver->constraint);
    constraint_release(again);

    driver->random = (Random){.seed = (uint64_t)number(request, "seed")};
    Buffer verdicts = {0};
    JSON_FOR_EACH (text, json_get(request, "texts"))
        buffer_printf(&verdicts, ",\"%s\"", judge(driver, text->string));
    write_list("verdicts", &verdicts, reply);
    write_list("mask_ids", &driver->mask_ids, reply);
    run_walks(driver, request, reply);
    write_list("token_seconds", &driver->token_seconds, reply);
    buffer_printf(reply, "\"heap_bytes\":%zu", heap_bytes());
    constraint_release(driver->constraint);
}

static void serve(Driver *driver) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        Arena arena = {0};
        Buffer reply = {0};
        Error error;
        const Json *request = json_parse(&arena, (Str){line, (size_t)size}, &error);
        if (!request) die("%s", error.message);
        answer(driver, request, &arena, &reply);
        printf("{%s}\n", reply.data);
        fflush(stdout);
        buffer_free(&reply);
        arena_free(&arena);
    }
    free(line);
}

int main(int argc, char **argv) {
    if (argc != 4) die("usage: constrain FOLDER SIZE END_TOKEN");
    Error error;
    Driver driver = {.tokenizer = tokenizer_load(argv[1], &error), .size = (int)strtol(argv[2], NULL, 10)};
    if (!driver.tokenizer) die("%s", error.message);
    driver.end_token = (int32_t)strtol(argv[3], NULL, 10);
    driver.cache = constraint_cache_new(driver.tokenizer, driver.size, &driver.end_token, 1);
    driver.closers = NEW(uint32_t, CEIL_DIV(driver.size, 32));
    for (int32_t token = 0; token < driver.size; token++) {
        Str piece = tokenizer_piece(driver.tokenizer, token);
        bool closes = str_find(piece, STR("\"")) >= 0 && str_find(piece, STR("\\")) < 0;
        driver.closers[token / 32] |= (uint32_t)closes << token % 32;
    }
    serve(&driver);
    constraint_cache_free(driver.cache);
    tokenizer_free(driver.tokenizer);
    free(driver.closers);
    return 0;
}
