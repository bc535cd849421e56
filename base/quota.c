#include "base/quota.h"

#include <math.h>

#include "base/numbers.h"

enum {
    SMALL_HOLDING = 128 << 10,
    // Under a tiny limit the server must still be of use.
    LEAST_LARGEST = 16 << 20,
    LEAST_MARGIN = 4 << 20,
    LEAST_BACKGROUND = 32 << 10,
};

static _Thread_local Holding *metered;
static _Thread_local bool meter_limits;

size_t quota_largest(const Quota *quota) {
    return MAX(quota->limit, LEAST_LARGEST);
}

static size_t margin_of(const Quota *quota) {
    return MAX(quota->limit / 8, LEAST_MARGIN);
}

bool quota_has_spare(const Quota *quota) {
    return quota->used < quota_largest(quota) / 2;
}

bool quota_is_overdrawn(const Quota *quota) {
    return quota->used > quota_largest(quota) + 2 * margin_of(quota);
}

static size_t counted(const Holding *holding) {
    return MAX(holding->size, holding->reserved);
}

static void change(Holding *holding, size_t size, size_t reserved) {
    size_t before = counted(holding);
    holding->size = size;
    holding->reserved = reserved;
    if (counted(holding) != before) holding->quota->used += counted(holding) - before;
}

void holding_resize(Holding *holding, size_t size) {
    change(holding, size, holding->reserved);
}

// Idle connections and caches always hold a little, which must not keep the largest request out for ever.
static bool fits(const Quota *quota, size_t others, size_t size) {
    bool is_alone = others <= MAX(quota->limit / 8, LEAST_BACKGROUND);
    if (is_alone) return size <= quota_largest(quota);
    return others + size <= quota->limit + (size <= SMALL_HOLDING ? margin_of(quota) : 0);
}

bool holding_reserve(Holding *holding, size_t size) {
    if (holding->denied) return false;
    if (size <= holding->reserved) return true;
    size = MAX(size, holding->size);
    Quota *quota = holding->quota;
    size_t own = counted(holding), used = quota->used;
    do {
        if (!fits(quota, used - own, size)) {
            holding->denied = size;
            return false;
        }
    } while (!atomic_compare_exchange_weak(&quota->used, &used, used - own + size));
    holding->reserved = size;
    return true;
}

void holding_settle(Holding *holding) {
    change(holding, holding->size, 0);
}

void holding_release(Holding *holding) {
    change(holding, 0, 0);
    holding->denied = 0;
}

bool holding_explain(const Holding *holding, Error *error) {
    size_t largest = quota_largest(holding->quota);
    if (holding->denied > largest)
        return error_set(error,
                         "The request needs %.0f MiB of memory or more, and --max-queued-bytes allows %.1f "
                         "MiB. Send less, ask for fewer choices, tokens or log-probabilities, or raise it.",
                         ceil((double)holding->denied / MIB), (double)largest / MIB);
    error_set(error,
              "The unfinished requests hold all the memory that --max-queued-bytes allows; try again later.");
    return true;
}

// The meter.

void meter_start(Holding *holding) {
    meter_start_unlimited(holding);
    meter_limits = true;
}

void meter_start_unlimited(Holding *holding) {
    INVARIANT(!metered);
    metered = holding;
}

void meter_stop(void) {
    metered = NULL;
    meter_limits = false;
}

bool meter_runs(void) {
    return metered;
}

// What is freed may be from before the meter started.
void meter_record(size_t freed, size_t taken) {
    holding_resize(metered, metered->size - MIN(freed, metered->size) + taken);
}

bool meter_reserve(size_t more) {
    return !meter_limits || holding_reserve(metered, metered->size + more);
}
