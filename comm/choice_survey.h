// What the steps of the choice share: a summary of the ranks' GPUs, and the findings so far.
#pragma once

#include "comm/choice.h"

#define BIT(path) (1U << (path))
enum {
    PEER_PATHS = BIT(PATH_CUSTOM) | BIT(PATH_NCCL),
    NCCL_PATHS = BIT(PATH_NCCL) | BIT(PATH_NCCL_SHM),
    ALL_PATHS = BIT(PATH_COUNT) - 1,
};

typedef struct {
    Arena *arena;
    const MachineFacts *facts;
    CommWishes wishes;
    PathChoice *choice;
    int tensor_size; // the ranks of a stage

    // Each is true if it is known of any rank's GPU.
    bool shared_gpu, vgpu, mig, no_memory_pools, no_host_register;
    int newest_capability; // as version_number gives it
    int nccl_shm_mib;      // what NCCL needs of /dev/shm on the machine with the most ranks
    bool spans_machines, stage_spans_machines;
    // Pairs of ranks that talk, on different GPUs of one machine: all of them, and by their peer access.
    // Unknown access counts as PCIe.
    int pairs, nvlink_pairs, pcie_pairs;
    int nearest_pcie, farthest_pcie; // TOPOLOGY_
    bool translated;                 // an IOMMU translates the addresses of a PCIe pair

    bool nvlink_only; // a finding allows NCCL peer access over NVLink alone
} Survey;

// "2.26.2" gives 2026, and an unknown version gives 0.
int version_number(const char *version);
void add_finding(Survey *survey, unsigned rules_out, const char *fix, const char *problem, ...)
    __attribute__((format(printf, 4, 5)));

unsigned paths_ruled_out(const Survey *survey);

static inline bool lacks_shm(const Survey *survey) {
    int free_mib = survey->facts->dev_shm_free_mib;
    return free_mib != UNKNOWN && free_mib < survey->nccl_shm_mib;
}

// For a trial that has failed.
static inline const char *what_went_wrong(const TrialFacts *trial) {
    return *trial->detail ? trial->detail : TRIAL_NAMES[trial->result];
}

// Adds the one finding that keeps the ranks from running at all, if there is one.
void find_refusal(Survey *survey);
// Adds what rules out or slows some paths.
void find_limits(Survey *survey);
