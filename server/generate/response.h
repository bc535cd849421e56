// Sends choices in the request's protocol, streamed or whole, and only as fast as the client reads. Until
// then they stay in the choices, where they take less memory.
#pragma once

#include "server/generate/choice.h"

// How far parts_write has come.
typedef struct {
    size_t next;    // of the message's parts
    size_t written; // how many of those before it were shown
    size_t sent;    // of its text
    bool is_open;
    bool is_held; // the protocol wants none of its text before it closes
} PartProgress;

typedef struct {
    const Service *service;
    const Request *request;
    HttpConnection *connection; // NULL once the response has ended, or the client has left
    Choice *choices;
    int choice_count;

    // The indices of the choices that have something to write: a ring, in which each is at most once.
    int *queue, first_queued, queued_count;
    bool *is_queued;
    Choice *unfinished; // which is partly written, or NULL
    bool complete;      // no choice will grow any more

    Buffer opening, closing; // for text that the protocol makes before it needs it
    PartProgress parts;
    size_t event_count; // for a protocol that numbers them
} Response;

// In tokens.
typedef struct {
    size_t prompt, cached;        // the second is part of the first
    size_t completion, reasoning; // likewise
} Usage;

void response_begin(Response *response, const Service *service, const Request *request, Choice *choices,
                    HttpConnection *connection);
// The choice has advanced. A stream writes it for that, even with no new text; one that is behind writes it
// once for all that it has missed. A whole reply waits for response_complete.
void response_update(Response *response, const Choice *choice);
void response_complete(Response *response);
// Call it after either. It writes what there is room for, and ends the response once that is everything.
// False if it needs another call, when there is room again.
bool response_write(Response *response);
// Ends the response.
void response_fail(Response *response, const Refusal *refusal);
void response_free(Response *response);

// Of all choices so far. A prompt counts once.
Usage response_usage(const Response *response);
// In place of a response.
void response_refuse(const Protocol *protocol, const Refusal *refusal, HttpConnection *connection);
