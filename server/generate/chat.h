// From a request's messages to the text of its prompt.
#pragma once

#include "server/generate/fields.h"
#include "server/generate/service.h"

// The texts live in the body's arena.
typedef struct {
    Str text;
    Str mask;         // of the text, for tokenizer_encode_masked
    Str last_reply;   // the final message's content, if that is the assistant's
    bool continues;   // the reply goes on from the final message
    bool drops_tools; // there are tools, but the text is the same without them
} ChatPrompt;

// Gives the text of one part in the list `name`.
typedef Str PartReader(const Fields *holder, const char *name, const Json *part);
// Refuses a part that is not text.
PartReader chat_text_of_part;
// The text of a field that is a string or a list of parts, which are joined with line breaks.
Str chat_join_parts(const Fields *fields, const char *name, PartReader *read_part);
// The same, where all parts must be text.
Str chat_text_of(const Fields *fields, const char *name);
// Refuses a message that has its content under another name.
void chat_check_content_name(const Fields *message);
// False if refused.
bool chat_render(const Service *service, const Fields *body, ChatPrompt *prompt);
