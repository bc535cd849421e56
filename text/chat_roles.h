// Fits system and developer messages to a chat template that would refuse or drop them where they stand.
#pragma once

#include "text/chat_template.h"

// Learnt by rendering. Zero is a template that shows a system message anywhere.
typedef struct {
    bool knows_developer;
    bool lacks_system; // even as the first message
    bool lacks_second; // after another at the start
    bool lacks_later;  // after the conversation has begun
    bool lacks_others; // it shows only the roles that it names
} RoleStyle;

RoleStyle role_style_of(const ChatTemplate *template);
// Whether the template would drop or refuse a message of this role, even after roles_fit. A NUL follows it.
bool role_is_lost(const ChatTemplate *template, const RoleStyle *style, Str role);
// The messages are objects whose `role` and `content` are strings. The result lives in the arena.
Json roles_fit(Arena *arena, const RoleStyle *style, Json messages);
