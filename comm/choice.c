// Sums up the ranks' GPUs, orders the paths that no finding rules out, and gives each its settings.
#include <stdio.h>

#include "base/numbers.h"
#include "comm/choice_survey.h"

// NCCL takes about 10 MB of /dev/shm a connection, and a rank has several.
enum { NCCL_SHM_MIB_A_RANK = 48 };

int version_number(const char *version) {
    char *end;
    long major = strtol(version, &end, 10), minor = *end == '.' ? strtol(end + 1, NULL, 10) : 0;
    return major > 0 && major < 1000 && minor >= 0 && minor < 1000 ? (int)(1000 * major + minor) : 0;
}

void add_finding(Survey *survey, unsigned rules_out, const char *fix, const char *problem, ...) {
    char text[640];
    FORMAT_INTO(text, problem);
    PathChoice *choice = survey->choice;
    INVARIANT(choice->finding_count < MAX_FINDINGS);
    choice->findings[choice->finding_count++] =
        (Finding){str_copy(survey->arena, str_from(text)).data, fix, rules_out};
}

unsigned paths_ruled_out(const Survey *survey) {
    unsigned paths = 0;
    for (int i = 0; i < survey->choice->finding_count; i++) paths |= survey->choice->findings[i].rules_out;
    return paths;
}

static void survey_pair(Survey *survey, int a, int b) {
    const MachineFacts *facts = survey->facts;
    const GpuFacts *first = &facts->gpus[a], *second = &facts->gpus[b];
    const LinkFacts *link = &facts->links[a][b];
    survey->pairs++;
    bool on_fabric = first->fabric == FABRIC_COMPLETED && second->fabric == FABRIC_COMPLETED;
    bool nvlink = (link->nvlink == YES || (link->nvlink == UNKNOWN && on_fabric)) &&
                  facts->nvlink_disabled != YES && !facts_fabric_is_down(facts);
    if (link->peer_access == NO || first->mig == YES || second->mig == YES) return;
    if (nvlink) {
        survey->nvlink_pairs++;
        return;
    }
    // A vGPU has P2P over NVLink or not at all, but its NVML may be silent about NVLink.
    if (survey->vgpu && (link->nvlink == NO || link->peer_access != YES)) return;
    survey->nearest_pcie = survey->pcie_pairs++ ? MIN(survey->nearest_pcie, link->topology) : link->topology;
    survey->farthest_pcie = MAX(survey->farthest_pcie, link->topology);
    survey->translated |= first->iommu == IOMMU_TRANSLATING || second->iommu == IOMMU_TRANSLATING;
}

// Ranks talk within their stage, and each to the one in the same place of the next stage.
static void survey_ranks(Survey *survey) {
    const MachineFacts *facts = survey->facts;
    for (int rank = 0; rank < facts->ranks; rank++) {
        int index = facts_gpu_of_rank(facts, rank);
        const GpuFacts *gpu = &facts->gpus[index];
        survey->vgpu |= gpu->virtualization == VIRTUALIZATION_VGPU;
        survey->mig |= gpu->mig == YES;
        survey->no_memory_pools |= gpu->memory_pools == NO;
        survey->no_host_register |= gpu->host_register == NO || facts->confidential_computing == YES;
        survey->newest_capability = MAX(survey->newest_capability, version_number(gpu->compute_capability));
        int on_machine = 1;
        for (int earlier = 0; earlier < rank; earlier++) {
            int other = facts_gpu_of_rank(facts, earlier);
            bool is_near = facts->gpus[other].machine == gpu->machine;
            on_machine += is_near;
            if (other == index) survey->shared_gpu = true;
            bool in_one_stage = earlier / survey->tensor_size == rank / survey->tensor_size;
            if (other == index || (!in_one_stage && earlier != rank - survey->tensor_size)) continue;
            if (is_near) {
                survey_pair(survey, other, index);
            } else {
                survey->spans_machines = true;
                survey->stage_spans_machines |= in_one_stage;
            }
        }
        survey->nccl_shm_mib = MAX(survey->nccl_shm_mib, NCCL_SHM_MIB_A_RANK * on_machine);
    }
}

// Writing to every peer at once collapses on PCIe beyond two GPUs, where NCCL's rings do not.
static bool prefers_nccl(const Survey *survey) {
    return survey->tensor_size > 2 && survey->pcie_pairs;
}

// Fills in the paths that may be chosen, best first, and returns their count.
static int order_paths(const Survey *survey, CommPath *order) {
    static const CommPath CUSTOM_FIRST[] = {PATH_CUSTOM, PATH_NCCL, PATH_NCCL_SHM, PATH_HOST};
    static const CommPath NCCL_FIRST[] = {PATH_NCCL, PATH_NCCL_SHM, PATH_CUSTOM, PATH_HOST};
    if (survey->facts->ranks == 1 || survey->wishes.comm != COMM_AUTO) {
        order[0] = survey->facts->ranks == 1 ? PATH_SINGLE : (CommPath)survey->wishes.comm;
        return 1;
    }
    int skipped = survey->tensor_size == 1; // stages of one rank have nothing for `custom` to all-reduce
    int count = (int)COUNT_OF(CUSTOM_FIRST) - skipped;
    memcpy(order, (prefers_nccl(survey) ? NCCL_FIRST : CUSTOM_FIRST) + skipped, count * sizeof *order);
    return count;
}

static void set_default(const Survey *survey, PathSettings *settings, const char *name, const char *value) {
    if (facts_variable(survey->facts, name)) return;
    INVARIANT(settings->nccl_variable_count < MAX_NCCL_VARIABLES);
    EnvironmentVariable *variable = &settings->nccl_variables[settings->nccl_variable_count++];
    SET_FACT_TEXT(variable->name, str_from(name));
    SET_FACT_TEXT(variable->value, str_from(value));
}

static void set_nccl_variables(const Survey *survey, PathSettings *settings) {
    const MachineFacts *facts = survey->facts;
    bool peers = settings->path != PATH_NCCL_SHM;
    if (!peers) set_default(survey, settings, "NCCL_P2P_DISABLE", "1");
    if (peers && survey->nvlink_only) set_default(survey, settings, "NCCL_P2P_LEVEL", "NVL");
    if (!peers || !settings->nvlink || facts->multicast_error > 0 || facts->confidential_computing == YES) {
        set_default(survey, settings, "NCCL_NVLS_ENABLE", "0");
    }
    // These buffers fail without P2P and in many containers. Their stand-in, /dev/shm, only needs room.
    if (!lacks_shm(survey)) set_default(survey, settings, "NCCL_CUMEM_HOST_ENABLE", "0");
    if (facts->wsl == YES) set_default(survey, settings, "NCCL_CUMEM_ENABLE", "0");

    set_default(survey, settings, "NCCL_RAS_ENABLE", "0");
    set_default(survey, settings, "NCCL_MNNVL_ENABLE", "0");
    if (survey->spans_machines) {
        // Graphs that mix small messages with large ones in registered buffers are reported to hang.
        set_default(survey, settings, "NCCL_GRAPH_REGISTER", "0");
        return;
    }
    // All ranks are on one host, so NCCL needs no network and should open no port to one.
    set_default(survey, settings, "NCCL_SOCKET_IFNAME", "lo");
    if (facts_variable(facts, "NCCL_NET")) return; // NCCL fails without the network that the user names
    set_default(survey, settings, "NCCL_IB_DISABLE", "1");
    set_default(survey, settings, "NCCL_NET_PLUGIN", "none");
}

static PathSettings settle(const Survey *survey, CommPath path, unsigned ruled_out) {
    PathSettings settings = {
        .path = path,
        .uses_nccl = BIT(path) & NCCL_PATHS || (path == PATH_CUSTOM && !(ruled_out & BIT(PATH_NCCL))),
        .nvlink = survey->pairs && survey->nvlink_pairs == survey->pairs,
        .shared_gpu = survey->shared_gpu,
        .register_host = !survey->no_host_register,
        .spans_machines = survey->spans_machines,
    };
    if (settings.uses_nccl) set_nccl_variables(survey, &settings);
    return settings;
}

static const char *describe_path(const Survey *survey, const PathSettings *settings) {
    const char *link = "over PCIe";
    if (survey->nvlink_pairs) link = settings->nvlink ? "over NVLink" : "partly over NVLink";
    if (!survey->pairs) link = "within one GPU";
    if (survey->spans_machines && settings->path != PATH_CUSTOM && !survey->pairs)
        return "NCCL between machines";
    if (survey->tensor_size == 1 && settings->path != PATH_SINGLE && !settings->uses_nccl)
        return "copies through host memory";
    if (survey->tensor_size == 1 && settings->path == PATH_CUSTOM)
        return "NCCL, as the stages have nothing to sum";
    switch (settings->path) {
    case PATH_CUSTOM:
        return str_format(survey->arena, "lockstep's own all-reduce %s, %s", link,
                          settings->uses_nccl ? "with NCCL for large messages" : "without NCCL");
    case PATH_NCCL:
        return str_format(survey->arena, "NCCL with P2P %s%s", link,
                          prefers_nccl(survey) ? ", which suits more than two such GPUs best" : "");
    case PATH_NCCL_SHM:
        return "NCCL with P2P off";
    case PATH_HOST:
        return "lockstep's own all-reduce through host memory";
    default:
        return "nothing to communicate";
    }
}

static void append_sentence(Buffer *text, const char *sentence) {
    if (str_find(buffer_str(text), str_from(sentence)) >= 0) return;
    buffer_printf(text, "%s%s", text->size ? " " : "", sentence);
}

// The reason and the fix take in the findings that rule out any of the `missed` paths, or none at all.
static void explain(Survey *survey, const char *verdict, unsigned missed, const char *last_fix) {
    PathChoice *choice = survey->choice;
    Buffer reason = {0}, fix = {0};
    append_sentence(&reason, verdict);
    for (int i = 0; i < choice->finding_count; i++) {
        const Finding *finding = &choice->findings[i];
        if (finding->rules_out && !(finding->rules_out & missed)) continue;
        append_sentence(&reason, finding->problem);
        if (*finding->fix) append_sentence(&fix, finding->fix);
    }
    if (*last_fix) append_sentence(&fix, last_fix);
    if (!fix.size && reason.size > strlen(verdict)) append_sentence(&fix, "Nothing needs changing.");
    choice->reason = buffer_keep(&reason, survey->arena).data;
    choice->fix = buffer_keep(&fix, survey->arena).data;
}

static void explain_choice(Survey *survey, unsigned missed) {
    const PathChoice *choice = survey->choice;
    const PathSettings *best = &choice->paths[0];
    int ranks = survey->facts->ranks;
    bool forced = ranks > 1 && survey->wishes.comm != COMM_AUTO;
    if (!choice->path_count && forced) {
        explain(survey,
                str_format(survey->arena, "--comm %s cannot be used here.", path_name(survey->wishes.comm)),
                missed, "Without --comm, lockstep takes the best path that works.");
    } else if (!choice->path_count) {
        explain(survey, "No path works.", missed,
                "Look for Xid errors in `dmesg` and check the limits on memory, or serve with -tp 1.");
    } else {
        if (best->path == PATH_SINGLE || best->path == PATH_CUSTOM) missed |= BIT(PATH_NCCL);
        if (best->path == PATH_HOST) missed |= NCCL_PATHS;
        explain(survey,
                str_format(survey->arena, "Path %s for %d rank%s%s: %s.", path_name(best->path), ranks,
                           ranks > 1 ? "s" : "", forced ? ", as --comm asks" : "",
                           describe_path(survey, best)),
                missed, "");
    }
}

void choose_paths(Arena *arena, const MachineFacts *facts, CommWishes wishes, PathChoice *choice) {
    INVARIANT(facts->ranks >= 1 && facts->ranks <= MAX_GPUS);
    *choice = (PathChoice){0};
    Survey survey = {arena, facts, wishes, choice, .tensor_size = facts->ranks / MAX(facts->stages, 1)};
    find_refusal(&survey);
    if (choice->finding_count) {
        choice->reason = choice->findings[0].problem;
        choice->fix = choice->findings[0].fix;
        return;
    }
    survey_ranks(&survey);
    find_limits(&survey);

    unsigned ruled_out = paths_ruled_out(&survey), missed = 0;
    CommPath order[PATH_COUNT];
    for (int i = 0, count = order_paths(&survey, order); i < count; i++) {
        if (!(ruled_out & BIT(order[i])))
            choice->paths[choice->path_count++] = settle(&survey, order[i], ruled_out);
        if (!choice->path_count) missed |= BIT(order[i]);
    }
    explain_choice(&survey, missed);
}

CommPath path_last_trial(const PathSettings *settings) {
    return settings->path == PATH_CUSTOM && settings->uses_nccl ? PATH_NCCL : settings->path;
}

int path_trials(const PathSettings *settings, CommPath trials[2]) {
    trials[0] = settings->path;
    trials[1] = path_last_trial(settings);
    return settings->path == PATH_SINGLE ? 0 : 1 + (trials[1] != trials[0]);
}

RankPlacement place_rank(const MachineFacts *facts, int rank) {
    int index = facts_gpu_of_rank(facts, rank);
    const GpuFacts *gpu = &facts->gpus[index];
    RankPlacement placement = {.ordinal = index, .numa_node = gpu->numa_node};
    if (gpu->mig == YES && *gpu->uuid) { // a process sees only one instance
        SET_FACT_TEXT(placement.visible_devices, str_from(gpu->uuid));
        placement.ordinal = 0;
    }
    for (int other = 0; other < facts->ranks; other++) {
        placement.ranks_on_gpu += facts_gpu_of_rank(facts, other) == index;
    }
    placement.all_ranks_on_gpu = placement.ranks_on_gpu;
    placement.ranks_on_cores = facts->ranks;
    // NCCL rejects two ranks on one GPU, unless it takes them for different hosts.
    if (placement.ranks_on_gpu > 1 && !facts_variable(facts, "NCCL_HOSTID")) {
        snprintf(placement.nccl_host_id, sizeof placement.nccl_host_id, "lockstep-rank-%d", rank);
    }
    return placement;
}
