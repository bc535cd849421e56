#include "server/openai/lookups.h"

#include "base/numbers.h"
#include "server/generate/chat.h"
#include "server/generate/prompts.h"
#include "server/openai/completions.h"

void lookup_health(const Service *service, Buffer *reply, Refusal *refusal) {
    (void)reply;
    const char *failure = engine_failure(service->engine);
    if (failure) refuse(refusal, 503, NULL, "The engine has failed: %s.", failure);
    if (engine_is_restarting(service->engine))
        refuse(refusal, 503, NULL, "The workers are restarting; requests wait for them.");
}

void lookup_version(const Service *service, Buffer *reply, Refusal *refusal) {
    (void)service;
    (void)refusal;
    buffer_append(reply, STR("{\"version\":\"" LOCKSTEP_VERSION "\"}"));
}

void lookup_models(const Service *service, Buffer *reply, Refusal *refusal) {
    (void)refusal;
    FlagList names = service->options->served_names;
    buffer_append(reply, STR("{\"object\":\"list\",\"data\":["));
    for (size_t i = 0; i < names.count; i++) {
        buffer_printf(reply, "%s{\"id\":", i ? "," : "");
        json_write_string(reply, str_from(names.items[i]));
        buffer_printf(reply, ",\"object\":\"model\",\"created\":%jd,\"owned_by\":\"lockstep\",\"root\":",
                      (intmax_t)service->started);
        json_write_string(reply, str_from(service->options->model));
        buffer_printf(reply, ",\"parent\":null,\"max_model_len\":%d,\"vocab_size\":%d,\"permission\":[]}",
                      service->limits.max_model_len, service->limits.vocabulary);
    }
    buffer_append(reply, STR("]}"));
}

void lookup_tokenizer(const Service *service, Buffer *reply, Refusal *refusal) {
    if (!service->tokenizer_info)
        refuse(refusal, 404, NULL, "/tokenizer_info needs a tokenizer and --enable-tokenizer-info-endpoint.");
    json_write(reply, service->tokenizer_info);
}

// In the reply's buffer and then in the connection's, which both grow by halves.
static bool reserve_reply(size_t size) {
    return meter_reserve(3 * size);
}

void lookup_tokens(const Service *service, const Fields *body, Buffer *reply) {
    bool chat = json_get(body->object, "messages");
    bool add_special = field_bool(body, "add_special_tokens", !chat);
    if (field_bool(body, "return_token_strs", false))
        field_refuse(body, "return_token_strs", "is not supported; use /detokenize");
    ChatPrompt prompt = {.text = chat ? STR("") : json_string(field_required(body, "prompt", JSON_STRING))};
    if (body->refusal->status || (chat && !chat_render(service, body, &prompt))) return;

    Tokens tokens = {0};
    if (prompt_encode(service, body, chat ? "messages" : "prompt", prompt.text,
                      chat ? prompt.mask : prompt.text, add_special, &tokens) &&
        reserve_reply(tokens.count * sizeof "100000")) {
        buffer_printf(reply, "{\"count\":%zu,\"max_model_len\":%d", tokens.count,
                      service->limits.max_model_len);
        openai_write_ids(reply, "tokens", &tokens);
        buffer_append_char(reply, '}');
    }
    free(tokens.items);
}

void lookup_text(const Service *service, const Fields *body, Buffer *reply) {
    if (!service->tokenizer) {
        field_refuse(body, "tokens",
                     "cannot be decoded without a tokenizer; start the server with --tokenizer");
        return;
    }
    // Whatever the model or /tokenize can produce is accepted.
    int vocabulary = MAX(service->limits.vocabulary, tokenizer_size(service->tokenizer));
    const Json *list = field_required(body, "tokens", JSON_ARRAY);
    int32_t *ids = ARENA_NEW(body->arena, int32_t, json_count(list));
    if (!list || !field_token_ids(body, "tokens", list, vocabulary, ids)) return;
    size_t size = 0;
    for (size_t i = 0; i < list->count; i++) size += tokenizer_piece(service->tokenizer, ids[i]).size;
    if (size > MAX_RETURNED_TEXT) {
        field_refuse(body, "tokens", "make %zu bytes of text; the most is %d", size, MAX_RETURNED_TEXT);
        return;
    }
    Str text = prompt_decode(service, body->arena, ids, list->count);
    if (!reserve_reply(json_string_size_bound(text))) return;
    buffer_append(reply, STR("{\"prompt\":"));
    json_write_string(reply, text);
    buffer_append_char(reply, '}');
}
