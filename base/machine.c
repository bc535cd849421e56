#include "base/machine.h"

#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/numbers.h"

// By default an OpenMP thread spins for milliseconds while it waits for the others. When another process
// holds one of the cores, that keeps the late thread off the rest, and decoding slows tenfold. libgomp has
// read its variables by now, so this takes effect in the worker processes, which inherit it.
__attribute__((constructor)) static void make_workers_spin_briefly(void) {
    if (!getenv("OMP_WAIT_POLICY")) setenv("GOMP_SPINCOUNT", "1000", 0);
}

// The number that follows `skipped` words on the first line that starts with `prefix`; 0 if there is none.
static double read_number(const char *path, const char *prefix, int skipped) {
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    double number = 0;
    for (char line[256]; fgets(line, sizeof line, file);) {
        if (strncmp(line, prefix, strlen(prefix)) != 0) continue;
        const char *word = line;
        for (int i = 0; i < skipped; i++) word += strcspn(word + 1, " \n") + 1;
        number = strtod(word, NULL);
        break;
    }
    fclose(file);
    return number;
}

// A control group's setting, wherever the machine's version of them keeps it; 0 or less is no limit.
static double group_setting(const char *version_2_path, int skipped, const char *version_1_path) {
    double setting = read_number(version_2_path, "", skipped);
    return setting > 0 ? setting : read_number(version_1_path, "", 0);
}

int machine_cores(void) {
    int cores = omp_get_max_threads(); // follows the affinity mask and OMP_NUM_THREADS
    if (getenv("OMP_NUM_THREADS")) return cores;
    double quota = group_setting("/sys/fs/cgroup/cpu.max", 0, "/sys/fs/cgroup/cpu/cpu.cfs_quota_us");
    double period = group_setting("/sys/fs/cgroup/cpu.max", 1, "/sys/fs/cgroup/cpu/cpu.cfs_period_us");
    if (quota > 0 && period > 0) cores = (int)MIN(cores, MAX(1, quota / period));
    // Every op waits for its slowest thread, so a core is left to the front process where one can be spared.
    return cores > 4 ? cores - 1 : cores;
}

void machine_memory(size_t *available, size_t *total) {
    double all = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    double limit =
        group_setting("/sys/fs/cgroup/memory.max", 0, "/sys/fs/cgroup/memory/memory.limit_in_bytes");
    if (limit > 0) all = MIN(all, limit);
    double unused = 1024 * read_number("/proc/meminfo", "MemAvailable:", 1);
    *total = (size_t)all;
    *available = (size_t)(unused > 0 ? MIN(unused, all) : all);
}

void machine_stay_on_node(int node, int fewest) {
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) return;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        char path[64];
        snprintf(path, sizeof path, "/sys/devices/system/node/node%d/cpu%d", node, cpu);
        if (CPU_ISSET(cpu, &cpus) && !file_exists(path)) CPU_CLR(cpu, &cpus);
    }
    if (CPU_COUNT(&cpus) >= fewest) sched_setaffinity(0, sizeof cpus, &cpus);
}
