#include "text/chat_roles.h"

#include "base/json_values.h"

// Whether the text of every message reaches the prompt. The roles end with NULL.
static bool shows_all(const ChatTemplate *template, const char *const *roles) {
    Arena arena = {0};
    size_t count = 0;
    while (roles[count]) count++;
    Json *messages = ARENA_NEW(&arena, Json, count);
    for (size_t i = 0; i < count; i++)
        messages[i] = JSON_OF(&arena, JSON_OBJECT, json_named("role", json_of_text(roles[i])),
                              json_named("content", json_of_text(str_format(&arena, "7391046285%zu", i))));
    Json list = json_of_items(JSON_ARRAY, messages, count);
    Buffer prompt = {0};
    Error ignored;
    bool shown = chat_template_render(template, &(Conversation){&list, .add_generation_prompt = true},
                                      &prompt, &ignored);
    JSON_FOR_EACH (message, &list)
        shown = shown && str_find(buffer_str(&prompt), json_string(json_get(message, "content"))) >= 0;
    buffer_free(&prompt);
    arena_free(&arena);
    return shown;
}

#define SHOWS_ALL(template, ...) shows_all(template, (const char *const[]){__VA_ARGS__, NULL})

RoleStyle role_style_of(const ChatTemplate *template) {
    RoleStyle style = {.knows_developer = chat_template_mentions(template, "developer")};
    if (!SHOWS_ALL(template, "user", "assistant", "user")) return style; // so the others would tell nothing
    const char *other = style.knows_developer ? "developer" : "system";
    style.lacks_system = !SHOWS_ALL(template, "system", "user");
    style.lacks_second = !SHOWS_ALL(template, "system", other, "user");
    style.lacks_later = !SHOWS_ALL(template, "user", "assistant", "system", "user") ||
                        !SHOWS_ALL(template, "user", "assistant", other, "user");
    style.lacks_others = !SHOWS_ALL(template, "user", "unheard_of", "user") &&
                         !SHOWS_ALL(template, "user", "assistant", "unheard_of");
    return style;
}

bool role_is_lost(const ChatTemplate *template, const RoleStyle *style, Str role) {
    bool is_usual = str_is(role, "system") || str_is(role, "developer") || str_is(role, "user") ||
                    str_is(role, "assistant");
    return style->lacks_others && !is_usual && !chat_template_mentions(template, role.data);
}

static bool has_role(const Json *message, const char *role) {
    return str_is(json_string(json_get(message, "role")), role);
}

static bool is_instruction(const Json *message) {
    return has_role(message, "system") || has_role(message, "developer");
}

static void add_paragraph(Buffer *text, const Json *message) {
    Str content = json_string(json_get(message, "content"));
    if (text->size && content.size) buffer_append(text, STR("\n\n"));
    buffer_append(text, content);
}

// Instructions that cannot stay where they are join the first message, as in vLLM.
Json roles_fit(Arena *arena, const RoleStyle *style, Json messages) {
    Json *slots = ARENA_NEW(arena, Json, messages.count + 1), *kept = slots + 1;
    size_t count = 0;
    Buffer joined = {0};
    const Json *first_moved = NULL;
    JSON_FOR_EACH (given, &messages) {
        const Json *message = given;
        if (has_role(message, "developer") && !style->knows_developer)
            message = json_with(arena, message, "role", json_of_text("system"));
        bool is_first = given == messages.items;
        bool moves = is_first || style->lacks_system || (count ? style->lacks_later : style->lacks_second);
        if (is_instruction(message) && moves) {
            add_paragraph(&joined, message);
            if (!first_moved) first_moved = message;
        } else {
            kept[count++] = *message;
        }
    }
    if (!first_moved) return json_of_items(JSON_ARRAY, kept, count);

    // A template with no system role gets them at the start of the user's first turn.
    if (style->lacks_system && count && has_role(kept, "user")) {
        add_paragraph(&joined, kept);
        first_moved = kept++;
        count--;
    } else if (style->lacks_system) {
        first_moved = json_with(arena, first_moved, "role", json_of_text("user"));
    }
    kept[-1] = *json_with(arena, first_moved, "content", json_of_string(buffer_keep(&joined, arena)));
    return json_of_items(JSON_ARRAY, kept - 1, count + 1);
}
