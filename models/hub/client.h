// Requests to the hub. Errors name servers by their origin alone, as a whole URL may hold a signature.
#pragma once

#include <curl/curl.h>

#include "base/json.h"
#include "models/hub/repo.h"

// For one thread. It keeps its connections between requests.
typedef struct {
    const HubRepo *repo;
    CURL *curl;
    Arena arena;
    bool may_retry;     // the last failure may pass by itself
    long retry_seconds; // for which the server has then asked to be left alone, or 0
    Error error;
} HubClient;

HubClient hub_client_open(const HubRepo *repo);
void hub_client_close(HubClient *client);

// Fills in what the hub knows about the file. One that does not exist is HUB_FILE_ABSENT, and no error.
bool hub_client_look_up(HubClient *client, const char *revision, HubFile *file, int attempts);

// The `siblings` of a commit, each an object whose `rfilename` is a file's name. They live in the client's
// arena. NULL if the server does not give them.
const Json *hub_client_list_files(HubClient *client, const char *commit);

// Takes bytes and their place in the file. False, with the client's error set, ends the request.
typedef bool HubSink(void *context, int64_t offset, Str bytes);

typedef enum {
    HUB_BODY_WHOLE,
    HUB_BODY_CUT,  // what the sink got is good
    HUB_BODY_WRONG // it was not this file
} HubBody;

// One try for the bytes from `offset` on. A server that ignores ranges starts at 0.
HubBody hub_client_read(HubClient *client, const HubFile *file, int64_t offset, HubSink *sink, void *context);

// After a failure: whether to try again, having paused as the server asks, or else for longer the more
// failures there were.
bool hub_client_back_off(HubClient *client, int failures, int attempts);
