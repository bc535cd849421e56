// The reader of a protocol such as Responses or Messages writes down what its body asks for as the body of a
// chat completion. That is then read as any other, so a field that the reader leaves alone, such as `top_k`
// or `chat_template_kwargs`, means the same in every protocol.
#pragma once

#include "server/generate/chat.h"
#include "server/generate/request.h"

typedef enum { ROLE_NONE, ROLE_SYSTEM, ROLE_DEVELOPER, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL } Role;

// Set the first two fields; zero the rest. It copies the texts of turns, and borrows all else.
typedef struct {
    const Service *service;
    const Fields *body;
    ARRAY(Json) changes, own_names; // members for the chat's body, and for its Fields
    ARRAY(Json) tools, messages;
    bool has_begun; // something has come that is no instruction

    // The turn that is still open.
    Role role;
    Buffer text, reasoning;
    ARRAY(Json) calls;
    Str answered_call;
} Translation;

#define STORES_NOTHING "is not supported, since this server stores nothing; "

// Refuses a field of the body that is one of these misspelt. They end with NULL.
void translation_check_spelling(const Translation *translation, const char *const *own_names);
// Gives the chat's field `name` a value that came from the field `own_name`, unless the value is NULL. The
// body may have `name` as well only if that agrees.
void translation_set(Translation *translation, const char *name, const char *own_name, const Json *value);
// For a field that the reader has dealt with, and that a chat would refuse.
void translation_drop(Translation *translation, const char *own_name);
// For a field that only changes its name.
void translation_rename(Translation *translation, const char *name, const char *own_name);
// `name` is what the model is shown. The tool has perhaps `strict`. The last two may be NULL.
void translation_add_tool(Translation *translation, const Fields *tool, Str name, const Json *description,
                          const Json *parameters);
// Makes the model call this tool.
void translation_choose_tool(Translation *translation, Str name);

// The role of a message, which is not ROLE_TOOL. ROLE_NONE if refused.
Role translation_read_role(const Fields *message);
// As chat_text_of_part, for a tool's result: an image or a file becomes a note that it was left out. A
// refusal would end an agent's session, since the result is in every later request.
PartReader translation_text_of_result_part;
// These add to the conversation. Neighbours from the user, or from the assistant, make one turn.
void translation_add_text(Translation *translation, Role role, Str text);
void translation_add_reasoning(Translation *translation, Str text);
void translation_add_call(Translation *translation, Str id, Str name, Str arguments);
void translation_add_result(Translation *translation, Str call_id, Str text);

// Frees it, and returns the chat's body. `source` is the field that held the conversation.
Fields translation_finish(Translation *translation, const char *source);
