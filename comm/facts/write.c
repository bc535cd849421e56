// The facts as a JSON tree, with null for what is unknown.
#include "base/json_values.h"
#include "base/numbers.h"
#include "comm/facts/fields.h"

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
