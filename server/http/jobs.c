#include "server/http/jobs.h"

// Few for large bodies, whose trees can take many times their size.
static const int thread_counts[JOB_KIND_COUNT] = {
    [JOB_SMALL_BODY] = 4, [JOB_LARGE_BODY] = 2, [JOB_SHAPE] = 4};

void jobs_init(Jobs *jobs) {
    int total = 0;
    for (JobKind kind = 0; kind < JOB_KIND_COUNT; kind++) {
        jobs->queues[kind] = (JobQueue){.free_threads = thread_counts[kind]};
        TAILQ_INIT(&jobs->queues[kind].waiting);
        total += thread_counts[kind];
    }
    char text[16];
    snprintf(text, sizeof text, "%d", total);
    setenv("UV_THREADPOOL_SIZE", text, true);
}

static void do_nothing(uv_work_t *request) {
    (void)request;
}

void jobs_start_threads(Jobs *jobs, uv_loop_t *loop) {
    uv_queue_work(loop, &jobs->first, do_nothing, NULL);
}

static void work(uv_work_t *request) {
    const Job *job = request->data;
    job->work(job->context);
}

static void finish(Job *job) {
    job->queue->count--;
    job->finish(job->context);
}

static void start_next(JobQueue *queue);

static void on_worked(uv_work_t *request, int status) {
    (void)status; // a job that has started is never cancelled
    Job *job = request->data;
    job->queue->free_threads++;
    start_next(job->queue);
    finish(job);
}

static void start_next(JobQueue *queue) {
    Job *job = TAILQ_FIRST(&queue->waiting);
    if (!job || !queue->free_threads) return;
    TAILQ_REMOVE(&queue->waiting, job, link);
    queue->free_threads--;
    job->started = true;
    job->request.data = job;
    uv_queue_work(http_loop(job->connection), &job->request, work, on_worked);
}

static void on_leave(void *context) {
    Job *job = context;
    job->connection = NULL;
    if (job->started) return;
    TAILQ_REMOVE(&job->queue->waiting, job, link);
    finish(job);
}

void jobs_add(Jobs *jobs, JobKind kind, Job *job) {
    job->queue = &jobs->queues[kind];
    job->queue->count++;
    TAILQ_INSERT_TAIL(&job->queue->waiting, job, link);
    http_on_leave(job->connection, on_leave, job);
    start_next(job->queue);
}

int jobs_count(const Jobs *jobs) {
    int count = 0;
    for (JobKind kind = 0; kind < JOB_KIND_COUNT; kind++) count += jobs->queues[kind].count;
    return count;
}
