// Writes a reply of one choice as its parts, in the order in which the model wrote them: for the protocols
// whose replies are lists of items or blocks.
#pragma once

#include "server/generate/response.h"

// While one of these runs, `response->parts.written` is the part's index in the reply's list.
typedef struct {
    // A stream's part begins, grows by some text, and ends.
    void (*open)(Response *response, const Part *part, Buffer *out);
    void (*grow)(Response *response, Str text, Buffer *out);
    void (*close)(Response *response, const Part *part, Buffer *out);
    // A part of a whole reply.
    void (*write)(Response *response, const Part *part, Buffer *out);
    bool keeps_text; // which is otherwise dropped once a stream has sent it
} PartWriter;

// As a protocol's write_choice. The parts of a whole reply have commas between them.
bool parts_write(const PartWriter *writer, Response *response, Buffer *out, size_t end);
// False for reasoning that the request leaves out.
bool part_is_shown(const Response *response, const Part *part);
// A number for the part's ids, which no other part of any reply has.
uint64_t part_id(const Response *response, const Part *part);
// Whether the reply has ended in the middle of it.
bool part_is_cut_off(const Response *response, const Part *part);
// A call's arguments, in the arena. NULL if the model has not written a JSON object.
const Json *part_arguments(const Part *call, Arena *arena);

// Begins a server-sent event, and its object up to the end of the member `type`.
void event_open(const char *type, Buffer *out);
void event_close(Buffer *out);
