// Sends choices as a chat or a completion, streamed or whole, and only as fast as the client reads. Until
// then they stay in the choices, where they take less memory.
#pragma once

#include "server/generate/choice.h"

typedef struct {
    const Request *request;
    HttpConnection *connection; // NULL once the response has ended, or the client has left
    bool reports_cached_tokens;
    Buffer opening; // what the reply, or each chunk, starts with
    Choice *choices;
    int choice_count;

    // The indices of the choices that have something to write: a ring, in which each is at most once.
    int *queue, first_queued, queued_count;
    bool *is_queued;
    Choice *unfinished; // whose log-probabilities are partly written, or NULL,
    Buffer closing;     // and what follows them
    bool complete;      // no choice will grow any more
} Response;

void response_begin(Response *response, const Service *service, const Request *request, Choice *choices,
                    HttpConnection *connection);
// The choice has advanced. A stream gets a chunk for that, even with no text; one that is behind gets a
// single chunk for all that it has missed. A whole reply waits for response_complete.
void response_update(Response *response, const Choice *choice);
void response_complete(Response *response);
// Call it after either. It writes what there is room for, and ends the response once that is everything.
// False if it needs another call, when there is room again.
bool response_write(Response *response);
// Ends the response.
void response_fail(Response *response, const Refusal *refusal);
void response_free(Response *response);

// Appends one more member, a list of ids, to an open object.
void response_write_ids(Buffer *out, const char *name, const Tokens *ids);
