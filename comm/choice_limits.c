// What rules out or slows some paths on a machine whose GPUs work.
#include <strings.h>

#include "base/numbers.h"
#include "comm/choice_survey.h"

static const char PCIE_FIX[] =
    "For P2P, boot with `iommu=pt` and turn ACS off on the PCIe bridges above the GPUs. "
    "Both weaken the isolation of devices.";

static void find_missing_pools(Survey *survey) {
    if (!survey->no_memory_pools) return;
    const char *fix =
        "Nothing needs changing unless you want NCCL, which takes a driver with unified memory.";
    if (survey->vgpu) {
        fix = "Nothing needs changing unless you want NCCL. For that, the hypervisor's administrator can set "
              "`enable_uvm=1` for each vGPU (on vSphere `pciPassthru0.cfg.enable_uvm=1`, "
              "`pciPassthru1.cfg.enable_uvm=1` and so on), which takes a whole-GPU profile and turns live "
              "migration off.";
    }
    add_finding(survey, NCCL_PATHS, fix,
                "The %s has no CUDA memory pools, which NCCL needs, so NCCL is not used.",
                survey->vgpu ? "vGPU" : "GPU");
}

// NCCL's non-blocking calls came with 2.14, and its code for each kind of Blackwell GPU later.
static const char *oldest_nccl(int capability) {
    if (capability >= version_number("12.0")) return "2.26";
    return capability >= version_number("10.0") ? "2.25" : "2.14";
}

static void find_nccl_limits(Survey *survey) {
    const MachineFacts *facts = survey->facts;
    const char *oldest = oldest_nccl(survey->newest_capability);
    const char *install = str_format(survey->arena,
                                     "Install NCCL %s or newer, and put the folder of libnccl.so.2 in "
                                     "LD_LIBRARY_PATH.",
                                     oldest);
    int version = version_number(facts->nccl_version);
    if (facts->nccl_found == NO || trial_has_failed(&facts->nccl_probe)) {
        const char *detail = facts->nccl_probe.detail;
        add_finding(survey, NCCL_PATHS, install, "NCCL cannot be loaded%s%s.", *detail ? ": " : "", detail);
    } else if (version && version < version_number(oldest)) {
        add_finding(survey, NCCL_PATHS, install, "NCCL %s is too old for this GPU.", facts->nccl_version);
    }
    if (survey->shared_gpu || !lacks_shm(survey)) return; // on a shared GPU, NCCL talks through sockets
    add_finding(survey, BIT(PATH_NCCL_SHM),
                "Start the container with `--shm-size=1g`, or in Kubernetes mount an `emptyDir` with "
                "`medium: Memory` at /dev/shm.",
                "/dev/shm has %d MiB free, too little for NCCL, which needs about %d MiB.",
                facts->dev_shm_free_mib, survey->nccl_shm_mib);
}

static void find_unregistered_memory(Survey *survey) {
    if (!survey->no_host_register) return;
    add_finding(survey, survey->shared_gpu ? 0 : BIT(PATH_NCCL_SHM), "",
                "Host memory cannot be registered with the GPU%s, so it is reached only by plain copies.",
                survey->facts->confidential_computing == YES ? " under confidential computing" : "");
}

static void find_peer_limits(Survey *survey) {
    int with_access = survey->nvlink_pairs + survey->pcie_pairs;
    if (!survey->pairs) return;
    if (survey->mig) {
        add_finding(
            survey, PEER_PATHS | NCCL_PATHS,
            "One whole GPU is faster than several of its slices: use a larger instance, or turn MIG off.",
            "MIG instances cannot share GPU memory, so they talk through host memory.");
    } else if (!with_access) {
        add_finding(survey, PEER_PATHS, "", "These GPUs have no P2P, so they talk through host memory.");
    } else if (with_access < survey->pairs) {
        add_finding(survey, BIT(PATH_CUSTOM), "",
                    "Only some pairs of these GPUs have P2P, and the custom all-reduce needs all.");
    }
    if (survey->mig || !survey->translated) return;
    // Not even tried: a peer write that an IOMMU faults can leave a GPU in need of a reset.
    survey->nvlink_only = survey->nvlink_pairs && !facts_variable(survey->facts, "NCCL_P2P_LEVEL");
    add_finding(
        survey, survey->nvlink_only ? BIT(PATH_CUSTOM) : PEER_PATHS, PCIE_FIX,
        "The IOMMU translates these GPUs' addresses, which can lose or corrupt peer writes, so P2P over "
        "PCIe is off although it is advertised.");
}

static void find_nvlink_limits(Survey *survey) {
    const MachineFacts *facts = survey->facts;
    if (!survey->pairs) return;
    if (facts->nvlink_disabled == YES) {
        add_finding(
            survey, 0,
            "Once the fabric manager runs, remove `NVreg_NvLinkDisable=1` from /etc/modprobe.d and reboot.",
            "A module option has turned NVLink off, which leaves the slower PCIe.");
    } else if (facts_fabric_is_down(facts)) {
        add_finding(survey, 0, "Check the fabric manager: `systemctl status nvidia-fabricmanager`.",
                    "The NVSwitch fabric is not up, so NVLink is not counted on.");
    }
    if (facts->multicast_error > 0) {
        add_finding(survey, 0,
                    "To restore multicast, stop the fabric manager, reset the GPUs (`nvidia-smi -r`) and "
                    "start it again; or reboot.",
                    "NVSwitch multicast fails with CUDA error %d and is not used.", facts->multicast_error);
    }
}

// What NCCL_P2P_LEVEL, the greatest distance for P2P, rules out. To NCCL, PHB spans one NUMA node.
static unsigned paths_beyond_level(const Survey *survey, const char *level) {
    static const struct {
        const char *name, *number;
        int farthest;
    } LEVELS[] = {{"PIX", "1", TOPOLOGY_PIX}, {"PXB", "2", TOPOLOGY_PXB}, {"PHB", "3", TOPOLOGY_NODE}};
    if (strcasecmp(level, "LOC") == 0 || strcmp(level, "0") == 0) return PEER_PATHS;
    if (!survey->pcie_pairs) return 0;
    unsigned beyond = survey->nvlink_pairs ? BIT(PATH_CUSTOM) : PEER_PATHS;
    if (strncasecmp(level, "NV", 2) == 0) return beyond;
    for (size_t i = 0; i < COUNT_OF(LEVELS); i++) {
        if (strcasecmp(level, LEVELS[i].name) != 0 && strcmp(level, LEVELS[i].number) != 0) continue;
        if (survey->nearest_pcie > LEVELS[i].farthest) return beyond;
        if (survey->farthest_pcie > LEVELS[i].farthest) return BIT(PATH_CUSTOM);
    }
    return 0;
}

static void obey_variable(Survey *survey, unsigned rules_out, const char *name, const char *effect) {
    if (!rules_out) return;
    add_finding(survey, rules_out,
                str_format(survey->arena, "Unset %s to leave the choice to lockstep.", name), "%s=%s %s.",
                name, facts_variable(survey->facts, name), effect);
}

static void find_wishes(Survey *survey) {
    if (survey->wishes.disable_custom_all_reduce) {
        add_finding(survey, BIT(PATH_CUSTOM), "", "--disable-custom-all-reduce is set.");
    }
    const char *disable = facts_variable(survey->facts, "NCCL_P2P_DISABLE");
    const char *level = facts_variable(survey->facts, "NCCL_P2P_LEVEL");
    if (disable && strtol(disable, NULL, 0) == 1) {
        obey_variable(survey, PEER_PATHS, "NCCL_P2P_DISABLE", "turns P2P off for every path");
    } else if (level && paths_beyond_level(survey, level) == PEER_PATHS) {
        obey_variable(survey, PEER_PATHS, "NCCL_P2P_LEVEL", "leaves these GPUs no P2P");
    } else {
        if (level)
            obey_variable(survey, paths_beyond_level(survey, level), "NCCL_P2P_LEVEL",
                          "leaves some pairs no P2P");
        if (disable && survey->nvlink_pairs + survey->pcie_pairs) {
            obey_variable(survey, BIT(PATH_NCCL_SHM), "NCCL_P2P_DISABLE",
                          "keeps NCCL from running without P2P");
        }
    }
    if (survey->shared_gpu && facts_variable(survey->facts, "NCCL_HOSTID")) {
        obey_variable(survey, NCCL_PATHS, "NCCL_HOSTID", "makes NCCL reject ranks that share a GPU");
    }
}

static void find_failed_self_test(Survey *survey, CommPath path) {
    static const char *const FAILURES[] = {[TRIAL_HUNG] = "hung",
                                           [TRIAL_CRASHED] = "crashed",
                                           [TRIAL_WRONG_SUMS] = "gave wrong sums",
                                           [TRIAL_SETUP_FAILED] = "could not be set up"};
    const TrialFacts *tests = survey->facts->self_tests, *test = &tests[path];
    if (!trial_has_failed(test)) return;
    unsigned rules_out = BIT(path);
    const char *fix = BIT(path) & NCCL_PATHS ? "For NCCL's own account, run again with NCCL_DEBUG=INFO." : "";
    const char *consequence = "it is off";
    if (test->result == TRIAL_WRONG_SUMS && BIT(path) & PEER_PATHS && survey->pcie_pairs) {
        fix = "Nothing needs changing while another path passes. Suspect the driver's or the board's support "
              "for P2P.";
    }
    // A hang over PCIe means lost peer writes, and the other P2P path would lose them too.
    if (test->result == TRIAL_HUNG && BIT(path) & PEER_PATHS && survey->pcie_pairs) {
        fix = PCIE_FIX;
        if (tests[path == PATH_CUSTOM ? PATH_NCCL : PATH_CUSTOM].result == UNKNOWN) {
            rules_out = PEER_PATHS;
            consequence = "P2P is off although it is advertised";
        }
    }
    const char *detail = *test->detail ? str_format(survey->arena, " (%s)", test->detail) : "";
    add_finding(survey, rules_out, fix, "The %s path %s in its self-test%s, so %s.", path_name(path),
                FAILURES[test->result], detail, consequence);
}

static void find_failed_probe(Survey *survey, const TrialFacts *probe, const char *source) {
    if (!trial_has_failed(probe)) return;
    add_finding(survey, 0, "Check that `nvidia-smi` answers, and look for Xid errors in `dmesg`.",
                "Some facts are unknown because %s gave no answer: %s.", source, what_went_wrong(probe));
}

// It comes last, since `custom` depends on whether NCCL is left to join the stages.
static void find_other_machines(Survey *survey) {
    if (!survey->spans_machines) return;
    const TrialFacts *tests = survey->facts->self_tests;
    bool spares_custom = !survey->stage_spans_machines && !(paths_ruled_out(survey) & BIT(PATH_NCCL));
    bool has_failed = trial_has_failed(&tests[PATH_NCCL]) || trial_has_failed(&tests[PATH_NCCL_SHM]);
    add_finding(survey, BIT(PATH_HOST) | (spares_custom ? 0 : BIT(PATH_CUSTOM)),
                has_failed ? "Let the machines reach each other on every TCP port, and name their network in "
                             "NCCL_SOCKET_IFNAME. NCCL_IB_DISABLE=1 leaves out an InfiniBand that fails."
                           : "",
                "Ranks on different machines talk only through NCCL.");
}

void find_limits(Survey *survey) {
    find_failed_probe(survey, &survey->facts->system_probe, "/proc or /sys");
    find_failed_probe(survey, &survey->facts->nvml_probe, "NVML");
    find_missing_pools(survey);
    if (survey->facts->ranks == 1) return;
    find_wishes(survey);
    find_nvlink_limits(survey);
    find_peer_limits(survey);
    if (!survey->no_memory_pools) find_nccl_limits(survey);
    find_unregistered_memory(survey);
    for (CommPath path = PATH_CUSTOM; path < PATH_COUNT; path++) find_failed_self_test(survey, path);
    find_other_machines(survey);
}
