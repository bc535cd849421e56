// Reference counts, a hash table of the cached blocks, and one list that gives the order of eviction.
#include "engine/schedule/blocks.h"

#include "base/map.h"
#include "base/numbers.h"

void blocks_open(BlockPool *pool, int block_size, int block_count, int state_count) {
    *pool = (BlockPool){
        .block_size = block_size,
        .block_count = block_count,
        .free_count = block_count,
        .blocks = NEW(Block, block_count),
        .tokens = NEW(int32_t, (size_t)block_count * block_size),
        .buckets = NEW(BlockBucket, block_count),
    };
    TAILQ_INIT(&pool->free);
    for (int id = 0; id < block_count; id++) TAILQ_INSERT_TAIL(&pool->free, &pool->blocks[id], in_free);
    states_open(&pool->states, state_count);
}

void blocks_close(BlockPool *pool) {
    free(pool->blocks);
    free(pool->tokens);
    free(pool->buckets);
    states_close(&pool->states);
}

static void hold(BlockPool *pool, int32_t id) {
    Block *block = &pool->blocks[id];
    if (block->references++ > 0) return;
    TAILQ_REMOVE(&pool->free, block, in_free);
    pool->free_count--;
}

static void drop(BlockPool *pool, int32_t id) {
    Block *block = &pool->blocks[id];
    if (--block->references > 0) return;
    if (block->cached) {
        TAILQ_INSERT_TAIL(&pool->free, block, in_free);
    } else {
        TAILQ_INSERT_HEAD(&pool->free, block, in_free);
        states_forget(&pool->states, &block->snapshot);
    }
    pool->free_count++;
}

static int32_t take_empty(BlockPool *pool) {
    Block *block = TAILQ_FIRST(&pool->free);
    if (block->cached) LIST_REMOVE(block, in_bucket);
    block->cached = false;
    states_forget(&pool->states, &block->snapshot);
    int32_t id = (int32_t)(block - pool->blocks);
    hold(pool, id);
    return id;
}

typedef struct {
    uint64_t scope;
    int32_t parent;
    Str tokens;
} Key;

static Key key_at(const BlockPool *pool, const BlockTable *table, const int32_t *tokens, int index,
                  int32_t parent) {
    Str bytes = {(const char *)(tokens + (size_t)index * pool->block_size),
                 pool->block_size * sizeof *tokens};
    return (Key){table->scope, parent, bytes};
}

static int32_t last_cached(const BlockTable *table) {
    return table->cached_count > 0 ? table->ids.items[table->cached_count - 1] : NO_BLOCK;
}

// The key of the block that follows the table's cached ones.
static Key next_key(const BlockPool *pool, const BlockTable *table, const int32_t *tokens) {
    return key_at(pool, table, tokens, table->cached_count, last_cached(table));
}

static bool keys_equal(Key a, Key b) {
    return a.scope == b.scope && a.parent == b.parent && str_equal(a.tokens, b.tokens);
}

static BlockBucket *bucket_of(const BlockPool *pool, Key key) {
    return &pool->buckets[hash_bytes(key.scope + key.parent, key.tokens) % pool->block_count];
}

static int32_t *tokens_of(const BlockPool *pool, int32_t id) {
    return pool->tokens + (size_t)id * pool->block_size;
}

static int32_t find(const BlockPool *pool, Key key) {
    for (const Block *block = LIST_FIRST(bucket_of(pool, key)); block; block = LIST_NEXT(block, in_bucket)) {
        int32_t id = (int32_t)(block - pool->blocks);
        Str tokens = {(const char *)tokens_of(pool, id), key.tokens.size};
        if (keys_equal((Key){block->scope, block->parent, tokens}, key)) return id;
    }
    return NO_BLOCK;
}

static void remember(BlockPool *pool, int32_t id, Key key) {
    Block *block = &pool->blocks[id];
    block->cached = true;
    block->scope = key.scope;
    block->parent = key.parent;
    memcpy(tokens_of(pool, id), key.tokens.data, key.tokens.size);
    LIST_INSERT_HEAD(bucket_of(pool, key), block, in_bucket);
}

// Puts the cached block after the table's other cached ones.
static void adopt(BlockPool *pool, BlockTable *table, int32_t id) {
    hold(pool, id);
    if ((size_t)table->cached_count == table->ids.count) {
        ARRAY_PUSH(&table->ids, id);
    } else {
        int32_t own = table->ids.items[table->cached_count];
        states_move(&pool->states, &pool->blocks[own].snapshot, &pool->blocks[id].snapshot);
        drop(pool, own);
        table->ids.items[table->cached_count] = id;
    }
}

// Holds the last snapshot in the first `most` blocks that is past the table's cached ones. Returns how many
// blocks lead up to it, or 0.
static int match_snapshot(BlockPool *pool, BlockTable *table, const int32_t *tokens, int most) {
    int32_t id = last_cached(table), snapshot = 0;
    int count = 0;
    for (table->known_count = table->cached_count; table->known_count < most; table->known_count++) {
        id = find(pool, key_at(pool, table, tokens, table->known_count, id));
        if (id == NO_BLOCK) break;
        if (!pool->blocks[id].snapshot) continue;
        snapshot = pool->blocks[id].snapshot;
        count = table->known_count + 1;
    }
    if (!snapshot) return 0;
    states_drop(&pool->states, &table->read_snapshot);
    states_hold(&pool->states, snapshot);
    table->read_snapshot = snapshot;
    return count;
}

int blocks_match(BlockPool *pool, BlockTable *table, const int32_t *tokens, int token_count) {
    int most = token_count / pool->block_size;
    if (pool->states.count) most = match_snapshot(pool, table, tokens, most);
    for (; table->cached_count < most; table->cached_count++) {
        int32_t id = find(pool, next_key(pool, table, tokens));
        if (id == NO_BLOCK) break;
        adopt(pool, table, id);
    }
    return table->cached_count * pool->block_size;
}

int blocks_count_cached(const BlockPool *pool, uint64_t scope, const int32_t *tokens, int token_count) {
    int32_t id = NO_BLOCK;
    int count = 0;
    for (int i = 0; i < token_count / pool->block_size; i++) {
        id = find(pool, key_at(pool, &(BlockTable){.scope = scope}, tokens, i, id));
        if (id == NO_BLOCK) break;
        if (!pool->states.count || pool->blocks[id].snapshot) count = i + 1;
    }
    return count * pool->block_size;
}

bool blocks_next_alike(const BlockPool *pool, const BlockTable *a, const int32_t *a_tokens,
                       const BlockTable *b, const int32_t *b_tokens) {
    return keys_equal(next_key(pool, a, a_tokens), next_key(pool, b, b_tokens));
}

bool blocks_reserve(BlockPool *pool, BlockTable *table, int token_count, int spare) {
    int missing = CEIL_DIV(token_count, pool->block_size) - (int)table->ids.count;
    if (missing + spare > pool->free_count) return false;
    if (pool->states.count && !table->state) {
        if (1 + table->keeps_last_state > pool->states.free_count) return false;
        table->state = states_take(&pool->states, NULL);
        if (table->keeps_last_state) table->last_state = states_take(&pool->states, NULL);
    }
    for (; missing > 0; missing--) ARRAY_PUSH(&table->ids, take_empty(pool));
    return true;
}

void blocks_settle(BlockPool *pool, BlockTable *table) {
    states_drop(&pool->states, &table->read_snapshot);
    states_drop(&pool->states, &table->written_snapshot);
}

void blocks_share(BlockPool *pool, BlockTable *table, const int32_t *tokens, int token_count) {
    for (; table->cached_count < token_count / pool->block_size; table->cached_count++) {
        Key key = next_key(pool, table, tokens);
        int32_t twin = find(pool, key);
        if (twin == NO_BLOCK) {
            remember(pool, table->ids.items[table->cached_count], key);
        } else {
            adopt(pool, table, twin);
        }
    }
}

void blocks_release(BlockPool *pool, BlockTable *table) {
    blocks_settle(pool, table);
    states_drop(&pool->states, &table->state);
    states_drop(&pool->states, &table->last_state);
    while (table->ids.count > 0) drop(pool, table->ids.items[--table->ids.count]);
    table->cached_count = 0;
}
