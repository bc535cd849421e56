// A probe's process: starting and ending it, and its life as the subcommand `facts`.
#include "comm/gather/probe.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "kernels/library.h"

static const struct {
    const char *name;
    void (*run)(MachineFacts *facts);
} PROBES[PROBE_COUNT] = {
    {"system", probe_system}, {"nvml", probe_nvml}, {"cuda", probe_cuda}, {"nccl", probe_nccl}};

// A process that is stuck in the driver outlives SIGKILL, and is left behind after this long.
static const double DYING_SECONDS = 0.3;

static ProbeReport *map_report(int file) {
    void *memory = mmap(NULL, sizeof(ProbeReport), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) die("cannot map memory for the hardware facts: %s", strerror(errno));
    return memory;
}

Probe probe_start(ProbeKind kind) {
    int file = memfd_create("lockstep-facts", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, sizeof(ProbeReport)) != 0) {
        die("cannot make memory for the hardware facts: %s", strerror(errno));
    }
    Probe probe = {.started = clock_seconds(), .report = map_report(file)};
    facts_clear(&probe.report->facts);
    SET_FACT_TEXT(probe.report->step, STR("starting"));

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, file, STDIN_FILENO);
    // Libraries may print.
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    char *arguments[] = {program_invocation_name, "facts", (char *)PROBES[kind].name, NULL};
    probe.start_failure = posix_spawn(&probe.pid, "/proc/self/exe", &actions, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(file);
    return probe;
}

static bool ends_by(pid_t pid, double deadline, int *status) {
    while (waitpid(pid, status, WNOHANG) == 0) {
        if (clock_seconds() > deadline) return false;
        usleep(500);
    }
    return true;
}

void probe_finish(Probe *probe, double deadline, TrialFacts *trial) {
    Error detail;
    if (probe->start_failure) {
        error_set(&detail, "cannot run /proc/self/exe: %s", strerror(probe->start_failure));
        facts_record(trial, TRIAL_SETUP_FAILED, detail.message);
        return;
    }
    int status = 0;
    bool ended = ends_by(probe->pid, deadline, &status);
    if (!ended) {
        kill(probe->pid, SIGKILL);
        ends_by(probe->pid, clock_seconds() + DYING_SECONDS, &status);
    }
    const ProbeReport *report = probe->report;
    if (report->finished) {
        facts_record(trial, TRIAL_PASSED, report->remark);
    } else if (ended) {
        error_set(&detail, "%s crashed (%s)", report->step,
                  WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "exit");
        facts_record(trial, TRIAL_CRASHED, detail.message);
    } else {
        error_set(&detail, "%s still hung after %.1f s", report->step, deadline - probe->started);
        facts_record(trial, TRIAL_HUNG, detail.message);
    }
}

void probe_free(Probe *probe) {
    munmap(probe->report, sizeof(ProbeReport));
}

// The child's state.
static ProbeReport *own_report;
static void *library;

void probe_step(const char *step) {
    SET_FACT_TEXT(own_report->step, str_from(step));
}

bool probe_load(const char *name, char *path, size_t path_size) {
    probe_step(name);
    library = library_open(name);
    if (!library) {
        SET_FACT_TEXT(own_report->remark, str_from(dlerror()));
        return false;
    }
    struct link_map *loaded;
    char real[PATH_MAX];
    if (path && dlinfo(library, RTLD_DI_LINKMAP, &loaded) == 0 && realpath(loaded->l_name, real)) {
        facts_set_text(path, path_size, str_from(real));
    }
    return true;
}

void *probe_find(const char *function) {
    probe_step(function);
    return dlsym(library, function);
}

int facts_main(int argc, char **argv) {
    struct stat input;
    bool has_report = fstat(STDIN_FILENO, &input) == 0 && input.st_size == sizeof(ProbeReport);
    for (int kind = 0; kind < PROBE_COUNT && has_report && argc == 2; kind++) {
        if (strcmp(argv[1], PROBES[kind].name) != 0) continue;
        prctl(PR_SET_NAME, "lockstep-facts");
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        own_report = map_report(STDIN_FILENO);
        PROBES[kind].run(&own_report->facts);
        own_report->finished = true;
        _exit(0); // a driver's exit handlers can hang too
    }
    die("`facts` is for lockstep's own use: run `lockstep doctor --json`");
}
