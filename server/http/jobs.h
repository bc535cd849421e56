// Work that would hold up the streams, done on libuv's threads. Each kind has threads of its own, so that a
// run of slow jobs delays only its like. These functions are for the loop's thread.
#pragma once

#include <sys/queue.h>

#include "server/http/server.h"

typedef enum { JOB_SMALL_BODY, JOB_LARGE_BODY, JOB_SHAPE, JOB_KIND_COUNT } JobKind;

typedef struct Job {
    HttpConnection *connection; // NULL once the client has left
    void *context;
    void (*work)(void *context);   // on another thread; skipped if the client leaves before its turn
    void (*finish)(void *context); // always; it may free the job

    struct JobQueue *queue;
    bool started;
    uv_work_t request;
    TAILQ_ENTRY(Job) link;
} Job;

typedef struct JobQueue {
    TAILQ_HEAD(, Job) waiting;
    int count; // with those that have started
    int free_threads;
} JobQueue;

typedef struct {
    JobQueue queues[JOB_KIND_COUNT];
    uv_work_t first;
} Jobs;

// Call it before any thread starts, since it sets a variable of the environment.
void jobs_init(Jobs *jobs);
// Now rather than for the first job, so that their stacks are part of the idle server's memory.
void jobs_start_threads(Jobs *jobs, uv_loop_t *loop);
// The caller has set the job's first four fields.
void jobs_add(Jobs *jobs, JobKind kind, Job *job);
// How many are unfinished.
int jobs_count(const Jobs *jobs);
