// Where this node stands among the others: from the flags, or else from a launcher's variables.
#include "server/options/nodes.h"

#include "base/environment.h"
#include "base/numbers.h"
#include "server/flags/values.h"

enum { USUAL_PORT = 29501 };

// The innermost first: srun often starts torchrun or mpirun. An sbatch script itself is no step.
static const struct {
    const char *count, *rank;
} LAUNCHERS[] = {
    {"WORLD_SIZE", "RANK"},
    {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"},
    {"PMI_SIZE", "PMI_RANK"},
    {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"},
};

static bool read_integer(const char *name, const char *text, int low, int high, int *value, Error *error) {
    Flag flag = {.kind = FLAG_INTEGER, .low = low, .high = high};
    return flag_store(&flag, text, NULL, value, error) ||
           error_prefix(error, "%s cannot be '%.80s'", name, text);
}

static bool settle_count_and_rank(NodeOptions *nodes, Error *error) {
    for (size_t i = 0; i < COUNT_OF(LAUNCHERS) && nodes->count != 1; i++) {
        const char *count = environment_or(LAUNCHERS[i].count, NULL),
                   *rank = environment_or(LAUNCHERS[i].rank, NULL);
        if (!count || !rank) continue;
        if ((!nodes->count && !read_integer(LAUNCHERS[i].count, count, 1, MAX_GPUS, &nodes->count, error)) ||
            (nodes->rank < 0 && !read_integer(LAUNCHERS[i].rank, rank, 0, MAX_GPUS - 1, &nodes->rank, error)))
            return false;
        break;
    }
    nodes->count = MAX(nodes->count, 1);
    nodes->rank = MAX(nodes->rank, 0);
    return nodes->rank < nodes->count ||
           error_set(error, "--node-rank is %d, but --nnodes is %d: nodes count from 0", nodes->rank,
                     nodes->count);
}

// Of a list such as gpu[07-09,12],cpu1 or rack[1-2]-gpu[3-4].
static const char *first_host(Arena *arena, const char *list) {
    char *host = str_format(arena, "%s", list), *end = host;
    while (*list && *list != ',') {
        bool is_range = *list == '[';
        size_t size = is_range ? strcspn(++list, "-,]") : 1;
        end = (char *)memcpy(end, list, size) + size;
        list += is_range ? strcspn(list, "]") : 0;
        list += *list != '\0';
    }
    *end = '\0';
    return host;
}

static bool split_address(Arena *arena, const char *text, NodeOptions *nodes, Error *error) {
    const char *colon = strrchr(text, ':');
    if (!colon || colon == text)
        return error_set(error, "--dist-init-addr cannot be '%.80s': give ADDRESS:PORT", text);
    bool bracketed = *text == '[' && colon[-1] == ']';
    nodes->address = str_format(arena, "%.*s", (int)(colon - text) - 2 * bracketed, text + bracketed);
    return read_integer("the port of --dist-init-addr", colon + 1, 1, UINT16_MAX, &nodes->port, error);
}

static bool settle_address(Arena *arena, NodeFlags *flags, Error *error) {
    NodeOptions *nodes = &flags->options;
    if (flags->address_and_port && !split_address(arena, flags->address_and_port, nodes, error)) return false;
    const char *hosts = environment_or("SLURM_STEP_NODELIST", NULL),
               *port = environment_or("MASTER_PORT", NULL);
    if (!nodes->address) nodes->address = environment_or("MASTER_ADDR", NULL);
    if (!nodes->address) nodes->address = hosts ? first_host(arena, hosts) : "127.0.0.1";
    int given = USUAL_PORT;
    if (port && !read_integer("MASTER_PORT", port, 1, UINT16_MAX, &given, error)) return false;
    if (!nodes->port) nodes->port = given;
    if (port && nodes->port == given && environment_or("TORCHELASTIC_RUN_ID", NULL))
        nodes->port += given < UINT16_MAX ? 1 : -1;
    return true;
}

bool nodes_settle(Arena *arena, NodeFlags *flags, Error *error) {
    return settle_count_and_rank(&flags->options, error) &&
           (flags->options.count == 1 || settle_address(arena, flags, error));
}

bool nodes_share_ranks(Arena *arena, const NodeOptions *nodes, EngineOptions *engine, Error *error) {
    Layout *layout = &engine->layout;
    MachineFacts *listed = ARENA_NEW(arena, MachineFacts, 1);
    if (!facts_set_ranks(listed, 0, engine->devices, error)) return false;
    if (!layout->tensor_size)
        layout->tensor_size = MAX(listed->ranks / (layout->stages * layout->engines), 1);
    int ranks = ranks_in_all(*layout), share = ranks / nodes->count;
    const char *product = str_format(arena, "-tp %d, -pp %d and -dp %d make %d", layout->tensor_size,
                                     layout->stages, layout->engines, ranks);
    if (ranks > MAX_GPUS) return error_set(error, "%s ranks, and the limit is %d", product, MAX_GPUS);
    if (ranks % nodes->count) {
        return error_set(error,
                         "%d nodes cannot share the ranks evenly, since %s: change those, or pass --nnodes 1 "
                         "for servers that are independent",
                         nodes->count, product);
    }
    if (!engine->devices || listed->ranks == share) return true;
    if (listed->ranks != ranks)
        return error_set(error, "--devices %s places %d ranks, but %s: list one GPU a rank", engine->devices,
                         listed->ranks, product);
    const int *own = listed->devices + nodes->rank * share;
    engine->devices = str_format(arena, "%d", own[0]);
    for (int i = 1; i < share; i++) engine->devices = str_format(arena, "%s,%d", engine->devices, own[i]);
    return true;
}
