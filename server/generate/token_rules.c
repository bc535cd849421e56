#include "server/generate/token_rules.h"

#include <limits.h>
#include <math.h>

enum { MAX_BIAS = 100 };
#define SUPPRESSING_BIAS (-1e9F) // the engine takes only finite ones

// -1 unless the key is an id as JSON writes numbers, so that two keys are never one token.
static int64_t id_in(Str key) {
    if (!key.size || key.size > 10 || (key.size > 1 && key.data[0] == '0')) return -1;
    return strspn(key.data, "0123456789") == key.size ? strtoll(key.data, NULL, 10) : -1;
}

static void read_biases(const Fields *body, int vocabulary, Request *request) {
    const Json *biases = field_of_type(body, "logit_bias", JSON_OBJECT);
    TokenBias *list = ARENA_NEW(&request->arena, TokenBias, json_count(biases));
    request->biases = list;
    JSON_FOR_EACH (entry, biases) {
        int64_t id = id_in(entry->key);
        if (id < 0 || id >= vocabulary) {
            field_refuse(body, "logit_bias", "has the key '%.40s', but the vocabulary's ids are 0 to %d",
                         entry->key.data, vocabulary - 1);
        } else if (!json_is_number(entry) || isnan(entry->number)) {
            field_refuse(body, "logit_bias", "must give a number for the token %s", entry->key.data);
        } else {
            float bias = (float)fmax(-MAX_BIAS, fmin(entry->number, MAX_BIAS));
            list[request->bias_count++] = (TokenBias){(int32_t)id, bias};
        }
    }
}

// The request's own bias for a token prevails.
static void add_suppressed_tokens(const Service *service, Request *request) {
    const GenerationConfig *defaults = &service->defaults;
    if (!defaults->suppressed_count) return;
    int vocabulary = service->limits.vocabulary;
    TokenBias *list =
        ARENA_NEW(&request->arena, TokenBias, (size_t)request->bias_count + defaults->suppressed_count);
    bool *is_biased = NEW(bool, vocabulary);
    for (int i = 0; i < request->bias_count; i++) {
        list[i] = request->biases[i];
        is_biased[list[i].token] = true;
    }
    for (int i = 0; i < defaults->suppressed_count; i++) {
        int32_t token = defaults->suppressed[i];
        if (token < vocabulary && !is_biased[token])
            list[request->bias_count++] = (TokenBias){token, SUPPRESSING_BIAS};
    }
    request->biases = list;
    free(is_biased);
}

static void read_allowed_tokens(const Fields *body, int vocabulary, Request *request) {
    const Json *list = field_of_type(body, "allowed_token_ids", JSON_ARRAY);
    if (!list) return;
    if (!list->count) field_refuse(body, "allowed_token_ids", "must hold at least one id");
    if (request->shape_source) // together they could ban every token
        field_refuse(body, "allowed_token_ids", "cannot be given together with %s", request->shape_source);
    int32_t *ids = ARENA_NEW(&request->arena, int32_t, list->count);
    field_token_ids(body, "allowed_token_ids", list, vocabulary, ids);
    request->allowed_tokens = ids;
    request->allowed_token_count = (int)list->count;
}

void token_rules_read(const Service *service, const Fields *body, Request *request) {
    read_biases(body, service->limits.vocabulary, request);
    add_suppressed_tokens(service, request);
    read_allowed_tokens(body, service->limits.vocabulary, request);
    request->min_tokens = field_int(body, "min_tokens", 0, INT_MAX, 0);
    for (int i = 0; i < request->prompt_count; i++) {
        int most = request->prompts[i].max_tokens;
        if (request->min_tokens > most)
            field_refuse(body, "min_tokens", "must be at most max_tokens, which is %d here, not %d", most,
                         request->min_tokens);
    }
}
