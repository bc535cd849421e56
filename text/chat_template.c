// Finds a model's chat templates, and does what transformers does around rendering.
#include "text/chat_template.h"

#include "base/file.h"
#include "base/json_values.h"
#include "base/numbers.h"
#include "text/jinja/jinja.h"
#include "text/jinja/text.h"
#include "text/tokenizer/config.h"

// Put after the final message to find where it ends in the prompt. Templates can see it, so it is the
// same as transformers'. The space shows whether the template trims.
#define END_MARK "CONTINUE_FINAL_MESSAGE_TAG"

enum { DEFAULT, TOOL_USE, VARIANT_COUNT };
static const char *const variant_names[] = {[DEFAULT] = "default", [TOOL_USE] = "tool_use"};

typedef struct {
    Jinja *jinja;     // or NULL
    bool wants_parts; // it reads content only as a list of parts
} Variant;

struct ChatTemplate {
    Arena arena;
    const Json *special_tokens; // an object of strings
    Variant variants[VARIANT_COUNT];
};

static Json or_null(const Json *value) {
    return value ? *value : (Json){.type = JSON_NULL};
}

static Json with_parts(Arena *arena, const Json *message) {
    const Json *content = json_get(message, "content");
    if (!json_is(content, JSON_STRING)) return *message;
    Json part =
        JSON_OF(arena, JSON_OBJECT, json_named("type", json_of_text("text")), json_named("text", *content));
    return *json_with(arena, message, "content", JSON_OF(arena, JSON_ARRAY, part));
}

static Str final_text(const Conversation *conversation) {
    const Json *messages = conversation->messages;
    return json_string(json_get(&messages->items[messages->count - 1], "content"));
}

static Json prepare_messages(Arena *arena, const Conversation *conversation, bool wants_parts) {
    size_t count = conversation->messages->count;
    Json *messages = ARENA_COPY(arena, conversation->messages->items, count);
    if (conversation->continue_final_message) {
        Buffer marked = {0};
        buffer_append(&marked, final_text(conversation));
        buffer_append(&marked, STR(END_MARK " "));
        messages[count - 1] =
            *json_with(arena, &messages[count - 1], "content", json_of_string(buffer_keep(&marked, arena)));
    }
    for (size_t i = 0; wants_parts && i < count; i++) messages[i] = with_parts(arena, &messages[i]);
    return json_of_items(JSON_ARRAY, messages, count);
}

static bool render_variant(const ChatTemplate *template, Variant variant, const Conversation *conversation,
                           Buffer *out, Error *error) {
    Arena arena = {0};
    Json own =
        JSON_OF(&arena, JSON_OBJECT,
                json_named("messages", prepare_messages(&arena, conversation, variant.wants_parts)),
                json_named("tools", or_null(conversation->tools)),
                json_named("documents", or_null(json_get(conversation->variables, "documents"))),
                json_named("add_generation_prompt", json_of_bool(conversation->add_generation_prompt)));
    const Json *variables = json_merge(&arena, template->special_tokens, conversation->variables);
    bool ok = jinja_render(variant.jinja, json_merge(&arena, variables, &own), conversation->now, out, error);
    arena_free(&arena);
    return ok;
}

// Cuts the prompt, which begins at `start`, at the last END_MARK.
static bool cut_after_final_message(Str message, Buffer *out, size_t start, Error *error) {
    Str prompt = str_after(buffer_str(out), start), kept = prompt;
    while (kept.size > 0 && !str_ends_with(kept, STR(END_MARK))) kept.size--;
    if (kept.size == 0 || str_find(prompt, text_strip(message, SIDE_BOTH, NULL)) < 0) {
        buffer_truncate(out, start);
        return error_set(
            error, "continue_final_message is set, but the chat template changes or drops the final message");
    }
    bool trimmed = !str_starts_with(str_after(prompt, kept.size), STR(" "));
    kept.size -= STR(END_MARK).size;
    buffer_truncate(out, start + (trimmed ? text_strip(kept, SIDE_RIGHT, NULL) : kept).size);
    return true;
}

static bool check_conversation(const Conversation *conversation, Error *error) {
    static const char *const own_fields[] = {"messages", "tools", "add_generation_prompt",
                                             "continue_final_message", "chat_template"};
    for (size_t i = 0; i < COUNT_OF(own_fields); i++) {
        if (json_get(conversation->variables, own_fields[i])) {
            return error_set(error, "%s cannot be given as a chat template variable; remove it there",
                             own_fields[i]);
        }
    }
    size_t count = json_count(conversation->messages);
    if (count == 0) return error_set(error, "the conversation is empty; give at least one message");
    if (!conversation->continue_final_message) return true;
    if (conversation->add_generation_prompt)
        return error_set(error, "continue_final_message needs add_generation_prompt to be false");
    if (!json_is(json_get(&conversation->messages->items[count - 1], "content"), JSON_STRING)) {
        return error_set(error,
                         "continue_final_message is set, but the final message has no text to continue");
    }
    return true;
}

bool chat_template_render(const ChatTemplate *template, const Conversation *conversation, Buffer *out,
                          Error *error) {
    Variant variant =
        template->variants[conversation->tools && template->variants[TOOL_USE].jinja ? TOOL_USE : DEFAULT];
    if (!variant.jinja)
        return error_set(
            error, "the model's only chat template is for tools; give tools, or start with --chat-template");
    size_t start = out->size;
    return check_conversation(conversation, error) &&
           render_variant(template, variant, conversation, out, error) &&
           (!conversation->continue_final_message ||
            cut_after_final_message(final_text(conversation), out, start, error));
}

bool chat_template_mentions(const ChatTemplate *template, const char *word) {
    for (int i = 0; i < VARIANT_COUNT; i++) {
        const Jinja *jinja = template->variants[i].jinja;
        if (jinja && jinja_has_literal(jinja, str_from(word))) return true;
    }
    return false;
}

// Whether a user's text reaches the prompt. Trying is surer than reading the template's loops.
static bool shows_text(const ChatTemplate *template, int index, bool as_parts) {
    Str text = STR("7391046285");
    Json members[] = {json_named("role", json_of_text("user")), json_named("content", json_of_string(text))};
    Json message = {JSON_OBJECT, .items = members, .count = 2}, no_tools = {.type = JSON_ARRAY};
    Conversation conversation = {.messages = &(Json){JSON_ARRAY, .items = &message, .count = 1},
                                 .tools = index == TOOL_USE ? &no_tools : NULL,
                                 .add_generation_prompt = true};
    Buffer prompt = {0};
    Error ignored;
    render_variant(template, (Variant){template->variants[index].jinja, as_parts}, &conversation, &prompt,
                   &ignored);
    bool shows_raw_list = str_find(buffer_str(&prompt), STR("{'type': 'text'")) >= 0;
    bool shown = str_find(buffer_str(&prompt), text) >= 0 && !shows_raw_list;
    buffer_free(&prompt);
    return shown;
}

typedef struct {
    const char *origin; // for messages; NULL if there is no such template
    Str text;
} Source;

static bool read_source(Arena *arena, const char *path, Source *source, Error *error) {
    source->origin = path;
    if (!file_read(arena, path, &source->text, error)) return false;
    source->text = utf8_skip_mark(source->text);
    return true;
}

// The config has one template, or a list of objects with `name` and `template`, or an object by name.
static const Json *configured_template(const Json *templates, const char *name) {
    if (json_is(templates, JSON_OBJECT)) return json_get(templates, name);
    if (!json_is(templates, JSON_ARRAY)) return strcmp(name, variant_names[DEFAULT]) == 0 ? templates : NULL;
    const Json *found = NULL;
    JSON_FOR_EACH (entry, templates) {
        if (str_is(json_string(json_get(entry, "name")), name)) found = json_get(entry, "template");
    }
    return found;
}

// Template files, if there are any, hide all of the config's templates.
static bool find_source(Arena *arena, const char *folder, const Json *config, const char *name,
                        Source *source, Error *error) {
    const char *main_file = str_format(arena, "%s/chat_template.jinja", folder);
    const char *others = str_format(arena, "%s/additional_chat_templates", folder);
    const char *path = strcmp(name, variant_names[DEFAULT]) == 0
                           ? main_file
                           : str_format(arena, "%s/%s.jinja", others, name);
    if (file_exists(path)) return read_source(arena, path, source, error);
    const Json *text = configured_template(json_get(config, "chat_template"), name);
    if (!text || file_exists(main_file) || file_is_folder(others)) return true;
    *source =
        (Source){str_format(arena, "%s/tokenizer_config.json: chat_template", folder), json_string(text)};
    return text->type == JSON_STRING || error_set(error, "%s must be a string", source->origin);
}

static bool choose_source(Arena *arena, const char *folder, const Json *config, const char *replacement,
                          int variant, Source *source, Error *error) {
    if (!replacement) return find_source(arena, folder, config, variant_names[variant], source, error);
    if (file_exists(replacement)) return read_source(arena, replacement, source, error);
    if (strpbrk(replacement, "{}\n")) {
        *source = (Source){"--chat-template", str_from(replacement)};
        return true;
    }
    return find_source(arena, folder, config, replacement, source, error) &&
           (source->origin ||
            error_set(
                error,
                "--chat-template %s is not a file, Jinja text or the name of one of the model's templates",
                replacement));
}

const Json *chat_template_settings(Arena *arena, const char *folder, const char *replacement, Error *error) {
    const Json *config = tokenizer_config_read(arena, folder, error);
    Source source = {0};
    if (!config || !choose_source(arena, folder, config, replacement, DEFAULT, &source, error)) return NULL;
    return json_with(arena, json_merge(arena, config, tokenizer_config_named_tokens(arena, config)),
                     "chat_template", source.origin ? json_of_string(source.text) : or_null(NULL));
}

static bool load(ChatTemplate *template, const char *folder, const char *replacement, Error *error) {
    Arena *arena = &template->arena;
    const Json *config = tokenizer_config_read(arena, folder, error);
    if (!config) return false;
    template->special_tokens = tokenizer_config_named_tokens(arena, config);
    for (int i = 0; i < (replacement ? 1 : VARIANT_COUNT); i++) {
        Source source = {0};
        if (!choose_source(arena, folder, config, replacement, i, &source, error)) return false;
        if (!source.origin) continue;
        Variant *variant = &template->variants[i];
        variant->jinja = jinja_parse(source.text, error);
        if (!variant->jinja) return error_prefix(error, "%s", source.origin);
        variant->wants_parts = !shows_text(template, i, false) && shows_text(template, i, true);
    }
    return true;
}

bool chat_template_load(const char *folder, const char *replacement, ChatTemplate **template, Error *error) {
    *template = NEW(ChatTemplate, 1);
    bool ok = load(*template, folder, replacement, error);
    if (!ok || !((*template)->variants[DEFAULT].jinja || (*template)->variants[TOOL_USE].jinja)) {
        chat_template_free(*template);
        *template = NULL;
    }
    return ok;
}

void chat_template_free(ChatTemplate *template) {
    if (!template) return;
    for (int i = 0; i < VARIANT_COUNT; i++) jinja_free(template->variants[i].jinja);
    arena_free(&template->arena);
    free(template);
}
