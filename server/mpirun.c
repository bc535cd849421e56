#include "server/mpirun.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/error.h"
#include "base/str.h"

enum { SIGNALLED_STATUS = 128 }; // plus the signal's number, as in a shell

// It passes on SIGHUP, which never counts as a second signal, since a service manager signals the child too.
static int stand_in_for(pid_t child, const sigset_t *signals) {
    int status;
    while (waitpid(child, &status, WNOHANG) != child) {
        int number = sigwaitinfo(signals, NULL);
        if (number > 0 && number != SIGCHLD) kill(child, SIGHUP);
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : SIGNALLED_STATUS + WTERMSIG(status);
}

void shield_from_mpirun(void) {
    if (!environment_or("OMPI_COMM_WORLD_RANK", NULL)) return;
    sigset_t signals, before;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    if (signal(SIGHUP, SIG_DFL) != SIG_IGN) sigaddset(&signals, SIGHUP);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals, &before);
    pid_t parent = getpid(), child = fork();
    if (child < 0) die("cannot start a process: %s", strerror(errno));
    if (child > 0) {
        if (!sigismember(&signals, SIGHUP)) signal(SIGHUP, SIG_IGN); // as under nohup
        _exit(stand_in_for(child, &signals));
    }
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGHUP);
    if (getppid() != parent) raise(SIGHUP);
    sigprocmask(SIG_SETMASK, &before, NULL);
}
