// A worker as the operating system sees it.
#pragma once

#include <sys/types.h>

#include "engine/link/channel.h"
#include "engine/link/messages.h"

// How long one may take to end.
enum { EXIT_SECONDS = 3 };

typedef struct {
    pid_t pid;  // 0 once it has been reaped
    int status; // from then on
} Process;

// Starts `lockstep worker` in the assignment's environment, and sends it that over a new channel.
bool process_start(Process *process, const Assignment *assignment, Channel *channel, Error *error);
// False if it still lives at the deadline.
bool process_reap(Process *process, double deadline);
void process_kill(const Process *process);
// By a signal such as SIGSTOP.
bool process_is_frozen(const Process *process);

// For one that has been reaped.

// Its exit status, or -1 if a signal ended it.
int process_exit_status(const Process *process);
void process_explain_exit(const Process *process, const char *name, Error *error);
