// The program's entry: picks the subcommand.
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/str.h"
#include "engine/worker/worker.h"
#include "server/bench/bench.h"
#include "server/doctor/doctor.h"
#include "server/options/version.h"
#include "server/serve.h"

static const char usage[] = "Usage: lockstep COMMAND [FLAGS]\n"
                            "\n"
                            "  serve MODEL   Serve a model behind the OpenAI API.\n"
                            "  doctor        Check the GPUs and the links between them.\n"
                            "  bench         Measure an OpenAI server under load.\n"
                            "  --version     Print the version.\n"
                            "\n"
                            "`lockstep COMMAND --help` lists a command's flags.\n";

// Each connection takes a descriptor, and the usual soft limit is only 1,024.
static void allow_many_connections(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

// Or a socket would take the place of one that is closed: the log would go to it, and libuv would abort.
static void fill_standard_descriptors(void) {
    int descriptor;
    do {
        descriptor = open("/dev/null", O_RDWR);
    } while (descriptor >= 0 && descriptor <= STDERR_FILENO);
    if (descriptor >= 0) close(descriptor);
}

int main(int argc, char **argv) {
    fill_standard_descriptors();
    signal(SIGPIPE, SIG_IGN); // a peer that has left is an error to handle, not a reason to die
    allow_many_connections();
    Str command = str_from(argc > 1 ? argv[1] : "");
    if (str_is(command, "serve")) return serve_main(argc - 1, argv + 1);
    if (str_is(command, "doctor")) return doctor_main(argc - 1, argv + 1);
    if (str_is(command, "bench")) return bench_main(argc - 1, argv + 1);
    if (str_is(command, "worker")) return worker_main();
    if (str_is(command, "facts")) return facts_main(argc - 1, argv + 1);
    if (str_is(command, "--version") || str_is(command, "-v")) {
        printf(BUILD_FORMAT "\n", SOURCE_DIGEST);
        return 0;
    }
    if (str_is(command, "--help") || str_is(command, "-h")) {
        fputs(usage, stdout);
        return 0;
    }
    if (command.size) fprintf(stderr, "lockstep: unknown command '%s'\n\n", command.data);
    fputs(usage, stderr);
    return 2;
}
