// The one table of the facts' fields, and all that walks it: clearing, merging, writing and reading.
#include <limits.h>
#include <math.h>

#include "base/log.h"
#include "base/numbers.h"
#include "comm/facts.h"

const char *const VIRTUALIZATION_NAMES[] = {"none", "passthrough", "vgpu", NULL};
const char *const FABRIC_NAMES[] = {"none", "not_started", "in_progress", "completed", "failed", NULL};
const char *const IOMMU_NAMES[] = {"off", "passthrough", "translating", NULL};
const char *const TOPOLOGY_NAMES[] = {"PIX", "PXB", "PHB", "NODE", "SYS", NULL};
const char *const TRIAL_NAMES[] = {"passed", "hung", "crashed", "wrong_sums", "setup_failed", NULL};

// The last four are the lists of MachineFacts itself.
typedef enum { INTEGER, ANSWER, WORD, REAL, TEXT, RECORD, DEVICES, GPUS, LINKS, ENVIRONMENT } FieldKind;

// A table ends in a field with no name.
typedef struct Field {
    const char *name;
    FieldKind kind;
    size_t offset, size;
    const char *const *words;   // of a WORD
    const struct Field *fields; // of a RECORD
} Field;

#define FIELD_AS(key, type, member, how)                                                                     \
    .name = (key), .kind = (how), .offset = offsetof(type, member), .size = sizeof(((type *)0)->member)
#define FIELD(type, member, how) FIELD_AS(#member, type, member, how)

static const Field GPU_FIELDS[] = {
    {FIELD(GpuFacts, name, TEXT)},
    {FIELD(GpuFacts, uuid, TEXT)},
    {FIELD(GpuFacts, bus_id, TEXT)},
    {FIELD(GpuFacts, compute_capability, TEXT)},
    {FIELD(GpuFacts, memory_mib, INTEGER)},
    {FIELD(GpuFacts, virtualization, WORD), .words = VIRTUALIZATION_NAMES},
    {FIELD(GpuFacts, mig, ANSWER)},
    {FIELD(GpuFacts, memory_pools, ANSWER)},
    {FIELD(GpuFacts, host_register, ANSWER)},
    {FIELD(GpuFacts, multicast, ANSWER)},
    {FIELD(GpuFacts, fabric, WORD), .words = FABRIC_NAMES},
    {FIELD(GpuFacts, iommu, WORD), .words = IOMMU_NAMES},
    {FIELD(GpuFacts, numa_node, INTEGER)},
    {FIELD(GpuFacts, machine, INTEGER)},
    {0},
};

static const Field LINK_FIELDS[] = {
    {FIELD(LinkFacts, peer_access, ANSWER)},
    {FIELD(LinkFacts, nvlink, ANSWER)},
    {FIELD(LinkFacts, topology, WORD), .words = TOPOLOGY_NAMES},
    {0},
};

static const Field PROBE_FIELDS[] = {
    {FIELD(TrialFacts, result, WORD), .words = TRIAL_NAMES},
    {FIELD(TrialFacts, detail, TEXT)},
    {0},
};

static const Field SELF_TEST_FIELDS[] = {
    {FIELD(TrialFacts, result, WORD), .words = TRIAL_NAMES},
    {FIELD(TrialFacts, detail, TEXT)},
    {FIELD_AS("microseconds_8kib", TrialFacts, microseconds[0], REAL)},
    {FIELD_AS("microseconds_128kib", TrialFacts, microseconds[1], REAL)},
    {FIELD_AS("microseconds_1mib", TrialFacts, microseconds[2], REAL)},
    {FIELD_AS("microseconds_16mib", TrialFacts, microseconds[3], REAL)},
    {0},
};

static const Field PATH_FIELDS[] = {
    {"single", RECORD, PATH_SINGLE * sizeof(TrialFacts), .fields = SELF_TEST_FIELDS},
    {"custom", RECORD, PATH_CUSTOM * sizeof(TrialFacts), .fields = SELF_TEST_FIELDS},
    {"nccl", RECORD, PATH_NCCL * sizeof(TrialFacts), .fields = SELF_TEST_FIELDS},
    {"nccl-shm", RECORD, PATH_NCCL_SHM * sizeof(TrialFacts), .fields = SELF_TEST_FIELDS},
    {"host", RECORD, PATH_HOST * sizeof(TrialFacts), .fields = SELF_TEST_FIELDS},
    {0},
};

static const Field MACHINE_FIELDS[] = {
    {FIELD(MachineFacts, ranks, INTEGER)},
    {FIELD(MachineFacts, stages, INTEGER)},
    {FIELD(MachineFacts, nodes, INTEGER)},
    {.name = "devices", .kind = DEVICES},
    {.name = "gpus", .kind = GPUS},
    {.name = "links", .kind = LINKS},
    {FIELD(MachineFacts, nvidia_pci_gpus, INTEGER)},
    {FIELD(MachineFacts, amd_gpus, INTEGER)},
    {FIELD(MachineFacts, wsl, ANSWER)},
    {FIELD(MachineFacts, dev_shm_free_mib, INTEGER)},
    {FIELD(MachineFacts, kernel_driver_version, TEXT)},
    {FIELD(MachineFacts, libcuda_found, ANSWER)},
    {FIELD(MachineFacts, libcuda_path, TEXT)},
    {FIELD(MachineFacts, libcuda_version, TEXT)},
    {FIELD(MachineFacts, driver_cuda_version, TEXT)},
    {FIELD(MachineFacts, build_cuda_version, TEXT)},
    {FIELD(MachineFacts, cuda_error, INTEGER)},
    {FIELD(MachineFacts, nvml_error, INTEGER)},
    {FIELD(MachineFacts, nvlink_disabled, ANSWER)},
    {FIELD(MachineFacts, confidential_computing, ANSWER)},
    {FIELD(MachineFacts, confidential_computing_ready, ANSWER)},
    {FIELD(MachineFacts, multicast_error, INTEGER)},
    {FIELD(MachineFacts, nccl_found, ANSWER)},
    {FIELD(MachineFacts, nccl_path, TEXT)},
    {FIELD(MachineFacts, nccl_version, TEXT)},
    {.name = "environment", .kind = ENVIRONMENT},
    {FIELD(MachineFacts, system_probe, RECORD), .fields = PROBE_FIELDS},
    {FIELD(MachineFacts, nvml_probe, RECORD), .fields = PROBE_FIELDS},
    {FIELD(MachineFacts, cuda_probe, RECORD), .fields = PROBE_FIELDS},
    {FIELD(MachineFacts, nccl_probe, RECORD), .fields = PROBE_FIELDS},
    {FIELD(MachineFacts, self_tests, RECORD), .fields = PATH_FIELDS},
    {0},
};

static bool is_unknown(const Field *field, const void *value) {
    if (field->kind == TEXT) return !*(const char *)value;
    if (field->kind == REAL) return *(const double *)value == UNKNOWN;
    return field->kind < REAL && *(const int *)value == UNKNOWN;
}

// The record is already zero.
static void clear_record(const Field *fields, void *record) {
    for (const Field *field = fields; field->name; field++) {
        void *value = (char *)record + field->offset;
        if (field->kind < REAL) *(int *)value = UNKNOWN;
        if (field->kind == REAL) *(double *)value = UNKNOWN;
        if (field->kind == RECORD) clear_record(field->fields, value);
    }
}

void facts_clear(MachineFacts *facts) {
    memset(facts, 0, sizeof *facts);
    clear_record(MACHINE_FIELDS, facts);
    for (int a = 0; a < MAX_GPUS; a++) {
        clear_record(GPU_FIELDS, &facts->gpus[a]);
        for (int b = 0; b < MAX_GPUS; b++) clear_record(LINK_FIELDS, &facts->links[a][b]);
    }
}

static void learn_record(const Field *fields, void *record, const void *other) {
    for (const Field *field = fields; field->name; field++) {
        void *value = (char *)record + field->offset;
        const void *news = (const char *)other + field->offset;
        if (field->kind == RECORD) learn_record(field->fields, value, news);
        if (is_unknown(field, value)) memcpy(value, news, field->size);
    }
}

void facts_learn(MachineFacts *facts, const MachineFacts *other) {
    learn_record(MACHINE_FIELDS, facts, other);
}

void facts_learn_gpu(GpuFacts *gpu, const GpuFacts *other) {
    learn_record(GPU_FIELDS, gpu, other);
}

void facts_learn_link(LinkFacts *link, const LinkFacts *other) {
    learn_record(LINK_FIELDS, link, other);
}

// Writing. The facts become a tree, with null for what is unknown.

static Json integers_json(Arena *arena, const int *values, int count) {
    Json *items = ARENA_NEW(arena, Json, count);
    for (int i = 0; i < count; i++) items[i] = json_of_integer(values[i]);
    return json_of_items(JSON_ARRAY, items, count);
}

static Json record_json(Arena *arena, const Field *fields, const void *record);

static Json gpus_json(Arena *arena, const MachineFacts *facts) {
    Json *items = ARENA_NEW(arena, Json, facts->gpu_count);
    for (int i = 0; i < facts->gpu_count; i++) items[i] = record_json(arena, GPU_FIELDS, &facts->gpus[i]);
    return json_of_items(JSON_ARRAY, items, facts->gpu_count);
}

static Json link_json(Arena *arena, Json between, const LinkFacts *link) {
    Json rest = record_json(arena, LINK_FIELDS, link);
    return *json_merge(arena, json_with(arena, NULL, "between", between), &rest);
}

// One entry for all pairs where they are alike, or else one a pair.
static Json links_json(Arena *arena, const MachineFacts *facts) {
    Json *items = ARENA_NEW(arena, Json, facts->gpu_count * facts->gpu_count);
    int count = 0;
    bool alike = true;
    for (int a = 0; a < facts->gpu_count; a++) {
        for (int b = a + 1; b < facts->gpu_count; b++) {
            items[count++] = link_json(arena, integers_json(arena, (int[]){a, b}, 2), &facts->links[a][b]);
            alike = alike && memcmp(&facts->links[a][b], &facts->links[0][1], sizeof(LinkFacts)) == 0;
        }
    }
    if (count && alike) items[0] = link_json(arena, json_of_text("all"), &facts->links[0][1]);
    return json_of_items(JSON_ARRAY, items, alike ? MIN(count, 1) : count);
}

static Json environment_json(Arena *arena, const MachineFacts *facts) {
    Json *items = ARENA_NEW(arena, Json, facts->variable_count);
    for (int i = 0; i < facts->variable_count; i++)
        items[i] = json_named(facts->environment[i].name, json_of_text(facts->environment[i].value));
    return json_of_items(JSON_OBJECT, items, facts->variable_count);
}

static Json value_json(Arena *arena, const Field *field, const void *value) {
    const MachineFacts *facts = value;
    if (is_unknown(field, value)) return (Json){.type = JSON_NULL};
    switch (field->kind) {
    case INTEGER:
        return json_of_integer(*(const int *)value);
    case ANSWER:
        return json_of_bool(*(const int *)value);
    case WORD:
        return json_of_text(field->words[*(const int *)value]);
    case REAL:
        return (Json){.type = JSON_FLOAT, .number = *(const double *)value};
    case TEXT:
        return json_of_text(value);
    case RECORD:
        return record_json(arena, field->fields, value);
    case DEVICES:
        return integers_json(arena, facts->devices, facts->device_count);
    case GPUS:
        return gpus_json(arena, facts);
    case LINKS:
        return links_json(arena, facts);
    default:
        return environment_json(arena, facts);
    }
}

static Json record_json(Arena *arena, const Field *fields, const void *record) {
    int count = 0;
    while (fields[count].name) count++;
    Json *items = ARENA_NEW(arena, Json, count);
    for (int i = 0; i < count; i++)
        items[i] = json_named(fields[i].name,
                              value_json(arena, &fields[i], (const char *)record + fields[i].offset));
    return json_of_items(JSON_OBJECT, items, count);
}

Json facts_json(Arena *arena, const MachineFacts *facts) {
    return record_json(arena, MACHINE_FIELDS, facts);
}

// Reading.

static bool read_record(const Field *fields, void *record, const Json *object, Error *error);

static bool is_integer_up_to(const Json *json, int highest) {
    return json->type == JSON_INTEGER && json->integer >= 0 && json->integer <= highest;
}

static bool is_list(const Json *json, int longest, Error *error) {
    return (json_is(json, JSON_ARRAY) && json->count <= (size_t)longest) ||
           error_set(error, "expected a list of at most %d entries", longest);
}

static bool read_gpu_numbers(int *numbers, int *count, const Json *list, Error *error) {
    if (!is_list(list, MAX_GPUS, error)) return false;
    *count = 0;
    JSON_FOR_EACH (item, list) {
        if (!is_integer_up_to(item, MAX_GPUS - 1))
            return error_set(error, "expected GPU numbers below %d", MAX_GPUS);
        numbers[(*count)++] = (int)item->integer;
    }
    return true;
}

static bool read_word(const char *const *words, int *value, const Json *json, Error *error) {
    Error choices = {""};
    for (*value = 0; words[*value]; ++*value) {
        if (str_is(json_string(json), words[*value])) return true;
        error_set(&choices, "%s\"%s\", ", choices.message, words[*value]);
    }
    return error_set(error, "expected one of %sor null", choices.message);
}

static bool read_gpus(MachineFacts *facts, const Json *list, Error *error) {
    if (!is_list(list, MAX_GPUS, error)) return false;
    facts->gpu_count = 0;
    JSON_FOR_EACH (item, list) {
        if (!read_record(GPU_FIELDS, &facts->gpus[facts->gpu_count], item, error)) {
            return error_prefix(error, "entry %d", facts->gpu_count);
        }
        facts->gpu_count++;
    }
    return true;
}

// It speaks of every pair among the GPUs in "between", and stands over earlier entries.
static bool read_link(MachineFacts *facts, const Json *entry, Error *error) {
    LinkFacts link;
    clear_record(LINK_FIELDS, &link);
    if (!read_record(LINK_FIELDS, &link, entry, error)) return false;
    int gpus[MAX_GPUS], count = MAX_GPUS;
    for (int i = 0; i < count; i++) gpus[i] = i;
    const Json *between = json_get(entry, "between");
    if (between && !str_is(json_string(between), "all") && !read_gpu_numbers(gpus, &count, between, error)) {
        return error_prefix(error, "between");
    }
    for (int a = 0; a < count; a++) {
        for (int b = 0; b < count; b++) {
            LinkFacts merged = link;
            facts_learn_link(&merged, &facts->links[gpus[a]][gpus[b]]);
            facts->links[gpus[a]][gpus[b]] = merged;
        }
    }
    return true;
}

static bool read_links(MachineFacts *facts, const Json *list, Error *error) {
    if (!is_list(list, MAX_GPUS * MAX_GPUS, error)) return false;
    JSON_FOR_EACH (entry, list) {
        if (!read_link(facts, entry, error)) return error_prefix(error, "entry %td", entry - list->items);
    }
    return true;
}

static bool read_environment(MachineFacts *facts, const Json *object, Error *error) {
    bool ok = object->type == JSON_OBJECT;
    JSON_FOR_EACH (item, object) {
        ok = ok && item->type == JSON_STRING && facts_add_variable(facts, item->key, item->string);
    }
    return ok || error_set(error, "expected an object of at most %d strings", MAX_VARIABLES);
}

static bool read_value(const Field *field, void *value, const Json *json, Error *error) {
    MachineFacts *facts = value;
    switch (field->kind) {
    case INTEGER:
        if (!is_integer_up_to(json, INT_MAX))
            return error_set(error, "expected a whole number from 0, or null");
        *(int *)value = (int)json->integer;
        return true;
    case ANSWER:
        *(int *)value = json_is_true(json);
        return json->type == JSON_BOOL || error_set(error, "expected true, false or null");
    case WORD:
        return read_word(field->words, value, json, error);
    case REAL:
        if (!json_is_number(json) || !isfinite(json->number) || json->number < 0) {
            return error_set(error, "expected a number from 0, or null");
        }
        *(double *)value = json->number;
        return true;
    case TEXT:
        facts_set_text(value, field->size, json_string(json));
        return json->type == JSON_STRING || error_set(error, "expected a string or null");
    case RECORD:
        return read_record(field->fields, value, json, error);
    case DEVICES:
        return read_gpu_numbers(facts->devices, &facts->device_count, json, error);
    case GPUS:
        return read_gpus(facts, json, error);
    case LINKS:
        return read_links(facts, json, error);
    default:
        return read_environment(facts, json, error);
    }
}

static bool read_record(const Field *fields, void *record, const Json *object, Error *error) {
    if (!json_is(object, JSON_OBJECT)) return error_set(error, "expected an object");
    JSON_FOR_EACH (member, object) {
        if (member->type == JSON_NULL || (fields == LINK_FIELDS && str_is(member->key, "between"))) continue;
        const Field *field = fields;
        while (field->name && !str_is(member->key, field->name)) field++;
        if (!field->name) { // perhaps from a newer version, whose reports should stay readable
            error_set(error, "\"%.*s\"", STR_ARGS(member->key));
            log_warning("the fact %s is unknown here and plays no part", error->message);
        } else if (!read_value(field, (char *)record + field->offset, member, error)) {
            return error_prefix(error, "%s", field->name);
        }
    }
    return true;
}

bool facts_read(MachineFacts *facts, const Json *object, Error *error) {
    facts_clear(facts);
    if (!read_record(MACHINE_FIELDS, facts, object, error)) return false;
    if (facts->ranks == UNKNOWN)
        facts->ranks = facts->device_count ? facts->device_count : MAX(facts->gpu_count, 1);
    if (facts->ranks < 1 || facts->ranks > MAX_GPUS)
        return error_set(error, "ranks: expected 1 to %d", MAX_GPUS);
    if (facts->stages == 0 || facts->ranks % facts->stages)
        return error_set(error, "stages: expected a number that divides the %d ranks", facts->ranks);
    return !facts->device_count || facts->device_count == facts->ranks ||
           error_set(error, "devices: expected one entry for each of the %d ranks, or none", facts->ranks);
}
