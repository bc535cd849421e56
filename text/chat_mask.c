#include "text/chat_mask.h"

#include "base/json_values.h"
#include "base/utf8.h"

enum { BLOT = '~' }; // no template trims it or escapes it

typedef struct {
    Arena *arena;
    const Tokenizer *tokenizer;
    bool (*is_markup)(Str token);
    Str first; // the first spelling that was blotted out
} Masker;

// Each function below returns its argument, the very same memory, if it changes nothing.

static Str mask_text(Masker *masker, Str text, bool keeps_markup) {
    char *masked = NULL;
    for (Str rest = text, token; (token = tokenizer_find_control(masker->tokenizer, rest)).size;) {
        int32_t character;
        size_t at = (size_t)(token.data - text.data), size = utf8_decode(token, &character);
        rest = str_after(text, at + size);
        if (keeps_markup && masker->is_markup(token)) continue;
        if (!masked) masked = memcpy(ARENA_NEW(masker->arena, char, text.size + 1), text.data, text.size);
        memset(masked + at, BLOT, size);
        if (!masker->first.size) masker->first = token;
    }
    return masked ? (Str){masked, text.size} : text;
}

typedef Json ItemMasker(Masker *masker, const Json *parent, Json item);

static Json mask_items(Masker *masker, Json parent, ItemMasker *mask_item) {
    Json *copy = NULL;
    for (size_t i = 0; i < json_count(&parent); i++) {
        const Json *old = &parent.items[i];
        Json item = mask_item(masker, &parent, *old);
        if (parent.type == JSON_OBJECT) item.key = mask_text(masker, old->key, false);
        bool same = item.key.data == old->key.data && json_string(&item).data == json_string(old).data &&
                    (!json_count(old) || item.items == old->items);
        if (same) continue;
        if (!copy) copy = ARENA_COPY(masker->arena, parent.items, parent.count);
        copy[i] = item;
    }
    if (copy) parent.items = copy;
    return parent;
}

static Json mask_value(Masker *masker, const Json *parent, Json value) {
    if (value.type != JSON_STRING) return mask_items(masker, value, mask_value);
    bool is_reply =
        str_is(value.key, "content") && str_is(json_string(json_get(parent, "role")), "assistant");
    value.string = mask_text(masker, value.string, is_reply);
    return value;
}

// Whoever sets the likes of bos_token means the token.
static Json mask_variable(Masker *masker, const Json *parent, Json value) {
    return str_ends_with(value.key, STR("_token")) ? value : mask_value(masker, parent, value);
}

// Accepts NULL.
static const Json *mask_part(Masker *masker, const Json *part, ItemMasker *mask_item) {
    if (!part) return NULL;
    Json masked = mask_items(masker, *part, mask_item);
    return ARENA_COPY(masker->arena, &masked, 1);
}

static bool differs_only_by_blots(Str mask, Str prompt) {
    for (size_t i = 0; i < mask.size && mask.size == prompt.size; i++)
        if (mask.data[i] != prompt.data[i] && mask.data[i] != BLOT) return false;
    return mask.size == prompt.size;
}

bool chat_mask(Arena *arena, const ChatTemplate *template, const Tokenizer *tokenizer,
               Conversation conversation, bool (*is_markup)(Str token), Str prompt, Str *mask, Error *error) {
    Masker masker = {arena, tokenizer, .is_markup = is_markup};
    conversation.messages = mask_part(&masker, conversation.messages, mask_value);
    conversation.tools = mask_part(&masker, conversation.tools, mask_value);
    conversation.variables = mask_part(&masker, conversation.variables, mask_variable);
    *mask = prompt;
    if (!masker.first.size) return true;
    Buffer rendered = {0};
    bool ok = chat_template_render(template, &conversation, &rendered, error);
    *mask = buffer_keep(&rendered, arena);
    return (ok && differs_only_by_blots(*mask, prompt)) ||
           error_set(error, "the chat template acts on a control token in the text, such as %.*s; remove it",
                     STR_ARGS(masker.first));
}
