#include "server/generate/translation.h"

#include <limits.h>

#include "base/json_values.h"
#include "base/map.h"
#include "base/numbers.h"
#include "server/generate/foreign_fields.h"
#include "server/generate/tools.h"

static const char *const role_names[] = {[ROLE_SYSTEM] = "system",
                                         [ROLE_DEVELOPER] = "developer",
                                         [ROLE_USER] = "user",
                                         [ROLE_ASSISTANT] = "assistant",
                                         [ROLE_TOOL] = "tool"};

// Fields and tools.

void translation_check_spelling(const Translation *translation, const char *const *own_names) {
    for (; *own_names; own_names++) foreign_member_check(translation->body, *own_names, NULL);
}

void translation_drop(Translation *translation, const char *own_name) {
    ARRAY_PUSH(&translation->changes, json_named(own_name, (Json){.type = JSON_NULL}));
}

void translation_set(Translation *translation, const char *name, const char *own_name, const Json *value) {
    if (!value) return;
    const Fields *body = translation->body;
    const Json *rival = strcmp(name, own_name) != 0 ? json_get(body->object, name) : NULL;
    if (rival && !str_equal(json_text(body->arena, rival), json_text(body->arena, value)))
        field_refuse(body, name, "cannot be given together with %s; keep one", own_name);
    translation_drop(translation, own_name);
    ARRAY_PUSH(&translation->changes, json_named(name, *value));
    ARRAY_PUSH(&translation->own_names, json_named(name, json_of_text(own_name)));
}

void translation_rename(Translation *translation, const char *name, const char *own_name) {
    translation_set(translation, name, own_name, json_get(translation->body->object, own_name));
}

static Json as_function(Arena *arena, Json function) {
    return JSON_OF(arena, JSON_OBJECT, json_named("type", json_of_text("function")),
                   json_named("function", function));
}

void translation_add_tool(Translation *translation, const Fields *tool, Str name, const Json *description,
                          const Json *parameters) {
    tool_check_name(tool, name);
    Json members[4] = {json_named("name", json_of_string(name))};
    size_t count = 1;
    if (description) members[count++] = json_named("description", *description);
    if (parameters) members[count++] = json_named("parameters", *parameters);
    if (json_get(tool->object, "strict"))
        members[count++] = json_named("strict", json_of_bool(field_bool(tool, "strict", false)));
    ARRAY_PUSH(&translation->tools,
               as_function(tool->arena, json_keep_items(tool->arena, JSON_OBJECT, members, count)));
}

void translation_choose_tool(Translation *translation, Str name) {
    Arena *arena = translation->body->arena;
    Json choice = as_function(arena, JSON_OF(arena, JSON_OBJECT, json_named("name", json_of_string(name))));
    translation_set(translation, "tool_choice", "tool_choice", &choice);
    ARRAY_PUSH(&translation->own_names, json_named("tool_choice.function", json_of_text("tool_choice")));
}

// The conversation.

Role translation_read_role(const Fields *message) {
    chat_check_content_name(message);
    if (json_count(json_get(message->object, "tool_calls")))
        field_refuse(message, "tool_calls",
                     "is not a field of this route; send each call as its replies have it");
    Str name = json_string(field_required(message, "role", JSON_STRING));
    for (Role role = ROLE_SYSTEM; role < ROLE_TOOL; role++)
        if (str_is(name, role_names[role])) return role;
    field_refuse(message, "role", "must be user, assistant, system or developer, not '%.40s'", name.data);
    return ROLE_NONE;
}

Str translation_text_of_result_part(const Fields *result, const char *name, const Json *part) {
    Str type = json_string(json_get(part, "type"));
    if (str_is(type, "image") || str_is(type, "input_image"))
        return STR("[An image was left out: you can read only text.]");
    if (str_is(type, "document") || str_is(type, "input_file"))
        return STR("[A file was left out: you can read only text.]");
    return chat_text_of_part(result, name, part);
}

static void close_turn(Translation *translation) {
    if (!translation->role) return;
    Arena *arena = translation->body->arena;
    Json members[4] = {json_named("role", json_of_text(role_names[translation->role])),
                       json_named("content", json_of_string(buffer_keep(&translation->text, arena)))};
    size_t count = 2;
    if (translation->role == ROLE_TOOL)
        members[count++] = json_named("tool_call_id", json_of_string(translation->answered_call));
    if (translation->reasoning.size)
        members[count++] =
            json_named("reasoning", json_of_string(buffer_keep(&translation->reasoning, arena)));
    if (translation->calls.count)
        members[count++] =
            json_named("tool_calls", json_keep_items(arena, JSON_ARRAY, translation->calls.items,
                                                     translation->calls.count));
    ARRAY_PUSH(&translation->messages, json_keep_items(arena, JSON_OBJECT, members, count));
    translation->calls.count = 0;
}

static bool is_instruction(Role role) {
    return role == ROLE_SYSTEM || role == ROLE_DEVELOPER;
}

static void enter_turn(Translation *translation, Role role) {
    if (role == translation->role && (role == ROLE_USER || role == ROLE_ASSISTANT)) return;
    close_turn(translation);
    translation->role = role;
    translation->has_begun |= !is_instruction(role);
}

static void add_line(Buffer *lines, Str text) {
    if (lines->size && text.size) buffer_append_char(lines, '\n');
    buffer_append(lines, text);
}

// Where the template takes no instruction this late, a chat's would move to the start, and so change all of
// the prompt that is cached. Here it stays, as the user's words. After a tool's result it joins that, since
// templates take a new turn of the user's as the moment to drop all earlier reasoning.
void translation_add_text(Translation *translation, Role role, Str text) {
    bool is_late =
        is_instruction(role) && translation->has_begun && translation->service->role_style.lacks_later;
    if (!is_late || translation->role != ROLE_TOOL) enter_turn(translation, is_late ? ROLE_USER : role);
    add_line(&translation->text, text);
}

void translation_add_reasoning(Translation *translation, Str text) {
    if (!text.size) return;
    enter_turn(translation, ROLE_ASSISTANT);
    add_line(&translation->reasoning, text);
}

void translation_add_call(Translation *translation, Str id, Str name, Str arguments) {
    Arena *arena = translation->body->arena;
    enter_turn(translation, ROLE_ASSISTANT);
    Json function = JSON_OF(arena, JSON_OBJECT, json_named("name", json_of_string(name)),
                            json_named("arguments", json_of_string(arguments)));
    ARRAY_PUSH(&translation->calls,
               JSON_OF(arena, JSON_OBJECT, json_named("id", json_of_string(id)),
                       json_named("type", json_of_text("function")), json_named("function", function)));
}

void translation_add_result(Translation *translation, Str call_id, Str text) {
    enter_turn(translation, ROLE_TOOL);
    translation->answered_call = call_id;
    buffer_append(&translation->text, text);
}

// Finishing.

// These protocols match a result to its call by the id, but most templates show no ids, and so the model goes
// by the order. Nothing moves unless `results`, as many as the calls, answer each of them once.
static void order_results(const Json *calls, Json *results) {
    Map places = {0};
    for (size_t i = 0; i < calls->count; i++)
        *map_entry(&places, json_string(json_get(&calls->items[i], "id"))) = (int32_t)i;
    Json *ordered = NEW(Json, calls->count);
    size_t placed = 0;
    for (; placed < calls->count; placed++) {
        const Json *id = json_get(&results[placed], "tool_call_id");
        int32_t place = id ? map_get(&places, id->string) : MAP_ABSENT;
        if (place == MAP_ABSENT || ordered[place].type != JSON_NULL) break;
        ordered[place] = results[placed];
    }
    if (placed == calls->count) memcpy(results, ordered, placed * sizeof *results);
    deallocate(ordered);
    map_free(&places);
}

static void order_all_results(Json *messages, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const Json *calls = json_get(&messages[i], "tool_calls");
        if (json_count(calls) > 1 && calls->count < count - i) order_results(calls, &messages[i + 1]);
    }
}

// Those that only a completion's reply has a place for.
static void refuse_completion_fields(const Fields *body) {
    static const char *const switches[] = {"logprobs", "echo", "return_token_ids"};
    const char *found = NULL;
    for (size_t i = 0; i < COUNT_OF(switches); i++)
        if (field_bool(body, switches[i], false)) found = switches[i];
    if (field_int(body, "top_logprobs", 0, INT_MAX, 0)) found = "top_logprobs";
    if (field_int(body, "n", 1, INT_MAX, 1) > 1) found = "n";
    if (found) field_refuse(body, found, "is not supported on this route; use /v1/chat/completions");
}

Fields translation_finish(Translation *translation, const char *source) {
    Fields chat = *translation->body;
    Arena *arena = chat.arena;
    refuse_completion_fields(&chat);
    close_turn(translation);
    order_all_results(translation->messages.items, translation->messages.count);
    Json messages =
        json_keep_items(arena, JSON_ARRAY, translation->messages.items, translation->messages.count);
    Json tools = json_keep_items(arena, JSON_ARRAY, translation->tools.items, translation->tools.count);
    translation_set(translation, "messages", source, &messages);
    translation_set(translation, "tools", "tools", &tools);

    Json changes = json_of_items(JSON_OBJECT, translation->changes.items, translation->changes.count);
    Json names = json_of_items(JSON_OBJECT, translation->own_names.items, translation->own_names.count);
    chat.object = json_merge(arena, chat.object, &changes);
    chat.own_names = json_merge(arena, NULL, &names);
    deallocate(translation->changes.items);
    deallocate(translation->own_names.items);
    deallocate(translation->tools.items);
    deallocate(translation->messages.items);
    deallocate(translation->calls.items);
    buffer_free(&translation->text);
    return chat;
}
