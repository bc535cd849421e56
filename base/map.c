#include "base/map.h"

#include "base/numbers.h"
#include "base/random.h"

typedef struct MapSlot {
    Str key;
    uint32_t hash; // 0 in an empty slot
    int32_t value;
} MapSlot;

uint64_t digest_bytes(uint64_t seed, Str bytes) {
    uint64_t hash = random_at(seed, bytes.size);
    size_t at = 0;
    for (uint64_t word; at + sizeof word <= bytes.size; at += sizeof word) {
        memcpy(&word, bytes.data + at, sizeof word);
        hash = random_at(hash, word);
    }
    uint64_t tail = 0;
    for (; at < bytes.size; at++) tail = tail << 8 | (uint8_t)bytes.data[at];
    return random_at(hash, tail);
}

uint64_t hash_bytes(uint64_t seed, Str bytes) {
    static const char placed_at_random = 0; // by address-space randomisation
    return digest_bytes(seed ^ (uintptr_t)&placed_at_random, bytes);
}

static uint32_t slot_hash(Str key) {
    return (uint32_t)hash_bytes(0, key) | 0x80000000U;
}

static MapSlot *find_slot(const Map *map, Str key, uint32_t hash) {
    for (size_t i = hash;; i++) {
        MapSlot *slot = &map->slots[i & (map->capacity - 1)];
        if (!slot->hash || (slot->hash == hash && str_equal(slot->key, key))) return slot;
    }
}

static void grow(Map *map) {
    Map old = *map;
    map->capacity = MAX(2 * old.capacity, 16);
    map->slots = NEW(MapSlot, map->capacity);
    for (size_t i = 0; i < old.capacity; i++) {
        if (old.slots[i].hash) *find_slot(map, old.slots[i].key, old.slots[i].hash) = old.slots[i];
    }
    deallocate(old.slots);
}

int32_t map_get(const Map *map, Str key) {
    if (!map->count) return MAP_ABSENT;
    const MapSlot *slot = find_slot(map, key, slot_hash(key));
    return slot->hash ? slot->value : MAP_ABSENT;
}

int32_t *map_entry(Map *map, Str key) {
    if (3 * map->count >= 2 * map->capacity) grow(map);
    uint32_t hash = slot_hash(key);
    MapSlot *slot = find_slot(map, key, hash);
    if (!slot->hash) {
        *slot = (MapSlot){key, hash, MAP_ABSENT};
        map->count++;
    }
    return &slot->value;
}

void map_free(Map *map) {
    deallocate(map->slots);
    *map = (Map){0};
}
