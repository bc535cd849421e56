// What the server has done, under vLLM's Prometheus names. The loop's thread only. As in vLLM, each choice
// of a reply counts as a request.
#pragma once

#include "base/str.h"
#include "engine/engine.h"

typedef struct Metrics Metrics;

// One choice's progress, in clock_seconds. Its owner sets the first three fields and zeroes the rest.
typedef struct {
    double arrived_at; // the Request's field of this name, which the route sets
    int prompt_count, max_tokens;

    double scheduled_at, first_token_at, last_token_at;
    int token_count;
} Timeline;

Metrics *metrics_new(const char *model_name, const EngineLimits *limits, const EngineOptions *options);
// Accepts NULL.
void metrics_free(Metrics *metrics);

// For each of the engine's events, until the choice has ended.
void metrics_record_event(Metrics *metrics, Timeline *timeline, const EngineEvent *event);
// Once for each choice, after its last metrics_record_event. FINISH_CANCELLED if the client left.
void metrics_record_choice(Metrics *metrics, const Timeline *timeline, Finish finish);
// Once for each reply, after its choices: its `n`, and the token_count of the longest.
void metrics_record_reply(Metrics *metrics, int n, int most_tokens);

// Appends Prometheus's text format.
void metrics_write(const Metrics *metrics, const EngineLoad *load, Buffer *out);
// Logs the rates since the last call, unless nothing has happened.
void metrics_log_status(Metrics *metrics, const EngineLoad *load);
