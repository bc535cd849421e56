// How a worker finds the other ranks of its engine, and tries the path to them.
#pragma once

#include "engine/link/channel.h"
#include "engine/link/messages.h"
#include "engine/worker/runner.h"

// One of a rank's meetings, which the front arranges.
typedef struct {
    Courier courier;
    Channel *channel;
    Circle circle;
    Meeting meeting;
} Company;

// Zero it, and leave it where it is.
typedef struct {
    Company companies[3]; // of the engine, the stage and the pipeline, where those differ
    int company_count;
    Meeting *pipeline; // with the rank in the same place of each stage
    Peers peers;
} Ties;

bool ties_open(Ties *ties, Channel *channel, const Assignment *assignment, Device *device, Error *error);
// Runs one of the path's trials. After a failure, the process is to end.
bool ties_try(Ties *ties, const Assignment *assignment, Device *device, CommPath trial, Report *report);
// Once the device is closed.
void ties_close(Ties *ties);
