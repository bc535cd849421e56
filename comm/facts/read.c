// Reads and checks the facts of a report.
#include <limits.h>
#include <math.h>

#include "base/log.h"
#include "base/numbers.h"
#include "comm/facts/fields.h"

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
