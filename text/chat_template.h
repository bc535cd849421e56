// A model's chat template, rendered as transformers renders it. Once loaded it is safe from any thread.
#pragma once

#include <time.h>

#include "base/json.h"

typedef struct ChatTemplate ChatTemplate;

// Takes the template from `replacement` (a file's path, Jinja text or a template's name) unless that is
// NULL, else from the folder's chat_template.jinja or tokenizer_config.json, which also names the special
// tokens. A model with no template is no error: *template is then NULL.
bool chat_template_load(const char *folder, const char *replacement, ChatTemplate **template, Error *error);
void chat_template_free(ChatTemplate *template);
// tokenizer_config.json, with its special tokens as text and the default template that the above would take.
const Json *chat_template_settings(Arena *arena, const char *folder, const char *replacement, Error *error);

typedef struct {
    const Json *messages;
    const Json *tools;     // or NULL
    const Json *variables; // an object of further variables, or NULL
    bool add_generation_prompt;
    bool continue_final_message;
    time_t now; // for strftime_now
} Conversation;

// Appends the prompt. The error is the client's: the template's own exception, or a limit.
bool chat_template_render(const ChatTemplate *template, const Conversation *conversation, Buffer *out,
                          Error *error);
// Whether the template has a string literal that equals `word`, such as a role's name.
bool chat_template_mentions(const ChatTemplate *template, const char *word);
