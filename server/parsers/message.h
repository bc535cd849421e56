// What a reply says, as parts in the order in which the model wrote them.
#pragma once

#include "base/str.h"

typedef enum { PART_REASONING, PART_TEXT, PART_CALL } PartKind;

typedef struct {
    PartKind kind;
    Buffer name; // of a call's function
    Buffer text; // a call's is its arguments
} Part;

// Zero is empty. Only the last part grows, and only calls have a neighbour of their own kind.
typedef struct {
    ARRAY(Part) parts;
    size_t call_count;
    size_t size;       // of the texts that it holds
    bool ends_in_call; // the reply ended in the middle of one
} Message;

// Adds to the last part, or begins a part of reasoning or text if the last is of another kind.
void message_append(Message *message, PartKind kind, Str text);
// Its arguments follow as PART_CALL.
void message_begin_call(Message *message, Str name);
// For a stream that has sent the part's text so far, and needs it no more.
void message_drop_text(Message *message, Part *part);
// Appends the texts of all parts of this kind.
void message_join(const Message *message, PartKind kind, Buffer *out);
void message_free(Message *message);
