// Where a library that the loader lacks is found. The C library stands in for it, under other names.
#include <dlfcn.h>
#include <fcntl.h>
#include <ftw.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/numbers.h"
#include "kernels/library.h"
#include "tests/unit/check.h"

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

// Runs a copy of this program from a virtual environment that no variable names.
static void check_own_environment(Arena *arena, const char *libc) {
    char program[] = "own venv/bin/program";
    char library[] = "own venv/lib/python3.11/site-packages/nvidia/cu13/lib/libown.so";
    CHECK(file_make_folders(program) && file_make_folders(library) && symlink(libc, library) == 0);
    Str self;
    Error error;
    CHECK(file_read(arena, "/proc/self/exe", &self, &error), "%s", error.message);
    int copy = open(program, O_WRONLY | O_CREAT | O_CLOEXEC, 0700);
    CHECK(write(copy, self.data, self.size) == (ssize_t)self.size && close(copy) == 0);
    CHECK(symlink(program, "link") == 0); // as pipx and uv make
    pid_t child;
    int status = -1;
    CHECK(posix_spawn(&child, "link", NULL, NULL, (char *[]){"link", "libown.so", NULL}, environ) == 0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(int argc, char **argv) {
    if (argc > 1) return !library_open(argv[1]);
    static const struct {
        const char *variable, *value, *folder;
    } PLACES[] = {
        {"PATH", "venv/bin", "venv/lib/python3.12/site-packages/nvidia/nccl/lib"},
        {"PATH", "usr/bin", "usr/lib/python3/dist-packages/nvidia/cu13/lib"},
        {"PATH", "conda/bin", "conda/lib"},
        {"CUDA_HOME", "toolkit", "toolkit/lib64"},
        {"HOME", "home", "home/.local/lib/python3.10/site-packages/nvidia/cublas/lib"},
    };
    char root[] = "/tmp/lockstep-XXXXXX";
    Dl_info libc;
    CHECK(mkdtemp(root) && chdir(root) == 0 && dladdr(stdin, &libc));
    Arena arena = {0};
    for (size_t i = 0; i < COUNT_OF(PLACES); i++) {
        const char *name = str_format(&arena, "libmade-up.so.%zu", i);
        char *path = str_format(&arena, "%s/%s", PLACES[i].folder, name);
        CHECK(file_make_folders(str_format(&arena, "%s/", PLACES[i].value)) && file_make_folders(path));
        CHECK(symlink(libc.dli_fname, path) == 0);
        setenv(PLACES[i].variable, PLACES[i].value, true);
        CHECK(!library_open(name) && strstr(dlerror(), name), "a relative folder was searched");
        setenv(
            PLACES[i].variable,
            str_format(&arena, "%s%s/%s", *PLACES[i].variable == 'P' ? "/bin::" : "", root, PLACES[i].value),
            true);
        CHECK(library_open(name), "%s", dlerror());
    }
    check_own_environment(&arena, libc.dli_fname);
    arena_free(&arena);
    return nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}
