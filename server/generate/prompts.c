#include "server/generate/prompts.h"

#include <limits.h>

#include "base/json_values.h"
#include "base/numbers.h"

enum {
    MAX_CHOICES = 2048,
    // Echoed tokens, and the log-probabilities listed for them, over all choices of a request.
    MAX_ECHOED_ITEMS = 8 << 20,
    COMPLETION_DEFAULT_MAX_TOKENS = 16,
    USUAL_ROOM_FOR_REPLY = 8192, // after a truncated prompt
};

// Clients match this sentence to know that they must shorten their history.
#define CONTEXT_LIMIT "This model's maximum context length is %d tokens. However, "

typedef struct {
    const Service *service;
    const Fields *body;
    Request *request;
    const char *name;       // of the field that holds the prompts
    const ChatPrompt *chat; // or NULL
    Str chat_echo;
    bool add_special;
    int most_tokens;  // a longer prompt is cut; 0 for no such limit
    bool keeps_start; // rather than its end
} Reader;

bool prompt_encode(const Service *service, const Fields *body, const char *name, Str text, Str mask,
                   bool add_special, Tokens *out) {
    if (!service->tokenizer)
        return field_refuse(
            body, name,
            "is text, but this server has no tokenizer; send token ids, or start it with --tokenizer");
    Error error;
    return tokenizer_encode_masked(service->tokenizer, text, mask, add_special, out, &error) ||
           field_refuse(body, name, "cannot be tokenized: %s", error.message);
}

Str prompt_decode(const Service *service, Arena *arena, const int32_t *ids, size_t count) {
    if (!service->tokenizer) return STR("");
    Detokenizer detokenizer = {.tokenizer = service->tokenizer};
    Buffer decoded = {0};
    // The buffer may grow, and is then copied.
    for (size_t i = 0; i < count && meter_reserve(2 * decoded.size); i++)
        detokenizer_push(&detokenizer, ids[i], &decoded);
    detokenizer_finish(&detokenizer, &decoded);
    return buffer_keep(&decoded, arena);
}

// Completes a refusal that was just made. Returns false.
static bool mark_overflow(const Reader *reader, size_t count, int reply_tokens) {
    Refusal *refusal = reader->body->refusal;
    refusal->prompt_tokens = count;
    refusal->most_prompt_tokens = (size_t)MAX(0, reader->service->limits.max_model_len - reply_tokens);
    return false;
}

// Tries growing beginnings of a very long text, so that refusing it takes time in line with the context
// and not with the text. A cut changes only the tokens near it, which the margin covers many times over.
static bool check_not_hopeless(const Reader *reader, Str text, Str mask, Tokens *scratch) {
    int context = reader->service->limits.max_model_len;
    size_t hopeless = (size_t)context + (size_t)context / 4 + 1024;
    for (size_t size = 6 * hopeless; size < text.size / 2; size *= 4) {
        while ((text.data[size] & 0xc0) == 0x80) size++;
        if (!prompt_encode(reader->service, reader->body, reader->name, str_slice(text, 0, size),
                           str_slice(mask, 0, size), false, scratch))
            return false;
        if (scratch->count > hopeless) {
            refuse(reader->body->refusal, 400, field_path(reader->body, reader->name),
                   CONTEXT_LIMIT
                   "the first %zu of the prompt's %zu bytes already make %zu tokens. Shorten it.",
                   context, size, text.size, scratch->count);
            return mark_overflow(reader, scratch->count, 1);
        }
        scratch->count = 0;
    }
    return true;
}

// How many tokens the tokenizer has added on the side that is cut: a BOS before the text, or an EOS after it.
static size_t count_added(const Reader *reader, const Tokens *tokens) {
    Tokens added = {0};
    size_t count = 0;
    if (reader->add_special)
        prompt_encode(reader->service, reader->body, reader->name, STR(""), STR(""), true, &added);
    while (count < MIN(added.count, tokens->count) && added.items[count] == tokens->items[count]) count++;
    free(added.items);
    return reader->keeps_start ? added.count - count : count;
}

// On the side that is cut, the outermost `kept` tokens stay too, if that leaves room for any others.
static void cut(const Reader *reader, Tokens *tokens, size_t kept) {
    size_t most = (size_t)reader->most_tokens;
    if (!most || tokens->count <= most) return;
    if (kept >= most) kept = 0;
    size_t head = reader->keeps_start ? most - kept : kept, tail = most - head;
    memmove(tokens->items + head, tokens->items + tokens->count - tail, tail * sizeof *tokens->items);
    tokens->count = most;
}

// The reply's length where the request gives none; 0 for the rest of the context.
static int usual_max_tokens(const Reader *reader) {
    return reader->chat ? reader->service->defaults.max_new_tokens : COMPLETION_DEFAULT_MAX_TOKENS;
}

// Decides how many tokens may follow the prompt.
static bool fit_context(const Reader *reader, Prompt *prompt) {
    const Service *service = reader->service;
    size_t count = prompt->tokens.count;
    if (count == 0)
        return field_refuse(reader->body, reader->name, "makes no tokens; a prompt needs at least one");
    int context = service->limits.max_model_len, asked = reader->request->max_tokens;
    int needed = asked < 0 ? 1 : MIN(asked, service->max_tokens_cap);
    if (reader->request->max_tokens_shrinks)
        needed = count < (size_t)context ? MIN(needed, context - (int)count) : 1;
    if (count + (size_t)needed > (size_t)context) {
        const char *name = field_path(reader->body, reader->name);
        refuse(reader->body->refusal, 400, count < (size_t)context ? "max_tokens" : name,
               CONTEXT_LIMIT "you requested %zu tokens (%zu in the %s, %d in the completion). Reduce either.",
               context, count + (size_t)needed, count, name, needed);
        return mark_overflow(reader, count, needed);
    }

    int usual = usual_max_tokens(reader);
    int room = MIN(context - (int)count, service->max_tokens_cap);
    prompt->max_tokens = asked >= 0 ? needed : MIN(room, usual ? usual : INT_MAX);
    return true;
}

static bool read_text(const Reader *reader, Str text, Prompt *prompt) {
    Tokens *tokens = &prompt->tokens;
    Str mask = reader->chat ? reader->chat->mask : text;
    if ((!reader->most_tokens && !check_not_hopeless(reader, text, mask, tokens)) ||
        !prompt_encode(reader->service, reader->body, reader->name, text, mask, reader->add_special, tokens))
        return false;
    int vocabulary = reader->service->limits.vocabulary;
    for (size_t i = 0; i < tokens->count; i++) {
        if (tokens->items[i] < vocabulary) continue;
        return field_refuse(
            reader->body, reader->name,
            "makes the token id %d, but the model's ids are 0 to %d; the tokenizer does not match it",
            tokens->items[i], vocabulary - 1);
    }
    prompt->echo = str_copy(&reader->request->arena, reader->request->echo ? text : reader->chat_echo);
    if (reader->most_tokens) cut(reader, tokens, count_added(reader, tokens));
    return fit_context(reader, prompt);
}

static bool read_ids(const Reader *reader, const Json *ids, Prompt *prompt) {
    Tokens *tokens = &prompt->tokens;
    ARRAY_RESERVE(tokens, ids->count);
    tokens->count = ids->count;
    if (!field_token_ids(reader->body, reader->name, ids, reader->service->limits.vocabulary, tokens->items))
        return false;
    cut(reader, tokens, 0);
    if (!fit_context(reader, prompt)) return false;
    if (reader->request->echo)
        prompt->echo = prompt_decode(reader->service, &reader->request->arena, tokens->items, tokens->count);
    return true;
}

static bool read_prompt(const Reader *reader, const Json *value, Prompt *prompt) {
    if (json_is(value, JSON_STRING)) return read_text(reader, value->string, prompt);
    if (json_is(value, JSON_ARRAY)) return read_ids(reader, value, prompt);
    return field_refuse(reader->body, reader->name,
                        "must be a string, a list of token ids, or a list of either");
}

static bool read_prompts(const Reader *reader, const Json *value) {
    Request *request = reader->request;
    bool several = json_is(value, JSON_ARRAY) && value->count && !json_is_number(&value->items[0]);
    size_t count = several ? value->count : 1, n = (size_t)request->n;
    if (count > MAX_CHOICES && request->embedding.dimensions)
        return field_refuse(reader->body, reader->name, "has %zu entries; the most is %d", count,
                            MAX_CHOICES);
    if (count * n > MAX_CHOICES)
        return field_refuse(reader->body, reader->name, "and n ask for %zu choices; the most is %d",
                            count * n, MAX_CHOICES);
    request->prompts = ARENA_NEW(&request->arena, Prompt, count);
    request->prompt_count = (int)count;

    size_t items = 0, bytes = 0;
    for (size_t i = 0; i < count; i++) {
        Prompt *prompt = &request->prompts[i];
        if (!read_prompt(reader, several ? &value->items[i] : value, prompt)) return false;
        if (request->echo) items += prompt->tokens.count * n * (size_t)(request->top_logprobs + 2);
        bytes += prompt->echo.size * n;
        if (items > MAX_ECHOED_ITEMS || bytes > MAX_RETURNED_TEXT)
            return field_refuse(reader->body, "echo",
                                "would return more than %d tokens and log-probabilities, or %d bytes of "
                                "text; split the request",
                                MAX_ECHOED_ITEMS, MAX_RETURNED_TEXT);
    }
    return true;
}

// -1 keeps what leaves room for the reply.
static int read_truncation(const Reader *reader) {
    const Service *service = reader->service;
    const Fields *body = reader->body;
    const Request *request = reader->request;
    const char *name = "truncate_prompt_tokens";
    int context = service->limits.max_model_len, most = field_int(body, name, -1, context, 0);
    if (!most && json_get(body->object, name)) field_refuse(body, name, "must be -1 or at least 1");
    if (most && request->echo) field_refuse(body, name, "cannot be given together with echo");
    if (most >= 0) return most;
    if (request->embedding.dimensions) return context;
    int usual = usual_max_tokens(reader), room = request->max_tokens;
    if (room < 0) room = MIN(usual ? usual : USUAL_ROOM_FOR_REPLY, context / 4);
    if (request->max_tokens_shrinks) room = MIN(room, context / 4);
    return MAX(1, context - MAX(1, MIN(room, service->max_tokens_cap)));
}

void prompts_read(const Service *service, const Fields *body, const ChatPrompt *chat, Request *request) {
    Reader reader = {service, body, request, .name = chat ? "messages" : "prompt", .chat = chat};
    if (request->embedding.dimensions) {
        reader.name = "input";
        reader.keeps_start = !str_is(field_string(body, "truncation_side"), "left");
    }
    reader.add_special = field_bool(body, "add_special_tokens", !chat); // a chat template writes its own BOS
    reader.most_tokens = read_truncation(&reader);
    if (chat && field_bool(body, "echo", false)) reader.chat_echo = chat->last_reply;
    if (body->refusal->status) return;
    Json text = json_of_string(chat ? chat->text : STR(""));
    read_prompts(&reader, chat ? &text : json_get(body->object, reader.name));
}
