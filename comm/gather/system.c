// What /sys, /proc and /dev say, and what the user has set. Reading the driver's files can hang as well.
#include <ctype.h>
#include <dirent.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/file.h"
#include "base/numbers.h"
#include "comm/gather/probe.h"

enum { VENDOR_NVIDIA = 0x10de, VENDOR_AMD = 0x1002, CLASS_DISPLAY = 0x03, CLASS_ACCELERATOR = 0x12 };

// An absolute path, under $LOCKSTEP_SYSTEM_ROOT if that is set.
static const char *system_path(Arena *arena, const char *path) {
    return str_format(arena, "%s%s", environment_or("LOCKSTEP_SYSTEM_ROOT", ""), path);
}

// Empty if it cannot be read. Files of /proc claim a size of 0, so file_read would give nothing.
static const char *read_text(Arena *arena, const char *folder, const char *name) {
    const char *path = str_format(arena, "%s/%s", folder, name);
    probe_step(path);
    char text[8192];
    FILE *file = fopen(path, "re");
    if (!file) return "";
    size_t size = fread(text, 1, sizeof text, file);
    fclose(file);
    return str_copy(arena, (Str){text, size}).data;
}

static int read_number(Arena *arena, const char *folder, const char *name) {
    const char *text = read_text(arena, folder, name);
    return isdigit((unsigned char)*text) ? (int)strtol(text, NULL, 0) : UNKNOWN;
}

static int iommu_mode(Arena *arena, const char *device) {
    if (!file_exists(str_format(arena, "%s/iommu_group", device))) return IOMMU_OFF;
    Str type = str_from(read_text(arena, device, "iommu_group/type"));
    if (str_starts_with(type, STR("DMA"))) return IOMMU_TRANSLATING; // or DMA-FQ
    return str_starts_with(type, STR("identity")) ? IOMMU_PASSTHROUGH : UNKNOWN;
}

static void scan_bus(Arena *arena, MachineFacts *facts) {
    const char *folder = system_path(arena, "/sys/bus/pci/devices");
    DIR *listing = opendir(folder);
    if (!listing) return;
    bool has_rocm = file_exists(system_path(arena, "/dev/kfd")); // or else it is only a display adapter
    facts->nvidia_pci_gpus = facts->amd_gpus = 0;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const char *device = str_format(arena, "%s/%s", folder, entry->d_name);
        int vendor = read_number(arena, device, "vendor");
        if (vendor != VENDOR_NVIDIA && vendor != VENDOR_AMD) continue;
        int class = read_number(arena, device, "class") / 0x10000;
        if (class != CLASS_DISPLAY && class != CLASS_ACCELERATOR) continue;
        if (vendor == VENDOR_AMD) {
            facts->amd_gpus += has_rocm;
        } else if (facts->nvidia_pci_gpus++ < MAX_GPUS) {
            GpuFacts *gpu = &facts->gpus[facts->gpu_count++];
            set_bus_id(gpu, entry->d_name);
            gpu->numa_node = read_number(arena, device, "numa_node");
            gpu->iommu = iommu_mode(arena, device);
        }
    }
    closedir(listing);
}

static void read_driver(Arena *arena, MachineFacts *facts) {
    const char *folder = system_path(arena, "/proc/driver/nvidia");
    // The first word that starts with a digit, in "NVRM version: NVIDIA UNIX x86_64 Kernel Module
    // 570.124.06".
    const char *word = strchr(read_text(arena, folder, "version"), ' ');
    while (word && !isdigit((unsigned char)word[1])) word = strchr(word + 1, ' ');
    if (word) SET_FACT_TEXT(facts->kernel_driver_version, ((Str){word + 1, strspn(word + 1, "0123456789.")}));
    const char *option = strstr(read_text(arena, folder, "params"), "NvLinkDisable:");
    if (option) facts->nvlink_disabled = strtol(option + strlen("NvLinkDisable:"), NULL, 0) != 0;
}

void probe_system(MachineFacts *facts) {
    Arena arena = {0};
    const char *kernel = read_text(&arena, system_path(&arena, "/proc/sys/kernel"), "osrelease");
    if (*kernel) facts->wsl = strcasestr(kernel, "microsoft") != NULL;
    struct statvfs shm;
    if (statvfs(system_path(&arena, "/dev/shm"), &shm) != 0) {
        facts->dev_shm_free_mib = 0;
    } else if (shm.f_blocks) { // or else it has no limit
        facts->dev_shm_free_mib = (int)MIN((double)shm.f_bavail * shm.f_frsize / MIB, INT_MAX);
    }
    scan_bus(&arena, facts);
    read_driver(&arena, facts);
    arena_free(&arena);
}

static void add_setting(MachineFacts *facts, Str setting) {
    ptrdiff_t equals = str_find(setting, STR("="));
    if (equals < 0) return;
    Str name = str_slice(setting, 0, equals);
    if (str_starts_with(name, STR("NCCL_")) || str_is(name, "CUDA_VISIBLE_DEVICES")) {
        facts_add_variable(facts, name, str_after(setting, equals + 1));
    }
}

static void add_settings_file(Arena *arena, MachineFacts *facts, const char *path) {
    Str text;
    Error absent;
    if (!file_read(arena, path, &text, &absent)) return;
    for (const char *line = text.data; *line; line += strspn(line, "\r\n")) {
        size_t size = strcspn(line, "\r\n");
        if (*line == 'N') add_setting(facts, (Str){line, size});
        line += size;
    }
}

// In NCCL's own order of precedence.
void gather_environment(MachineFacts *facts) {
    for (char **setting = environ; *setting; setting++) add_setting(facts, str_from(*setting));
    Arena arena = {0};
    const char *named = environment_or("NCCL_CONF_FILE", NULL);
    const struct passwd *user = getpwuid(getuid());
    if (named) {
        add_settings_file(&arena, facts, named);
    } else if (user) {
        add_settings_file(&arena, facts,
                          system_path(&arena, str_format(&arena, "%s/.nccl.conf", user->pw_dir)));
    }
    add_settings_file(&arena, facts, system_path(&arena, "/etc/nccl.conf"));
    arena_free(&arena);
}
