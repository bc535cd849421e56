// Sorts the vocabulary into two tries.
#include "text/constraint/token_index.h"

#include "base/numbers.h"
#include "base/utf8.h"

typedef struct {
    Str text;
    int32_t token;
} Entry;

typedef ARRAY(Entry) Entries;

bool token_index_is_end(const TokenIndex *index, int32_t token) {
    for (size_t i = 0; i < index->end_tokens.count; i++) {
        if (index->end_tokens.items[i] == token) return true;
    }
    return false;
}

Str token_index_text(const TokenIndex *index, int32_t token) {
    Str text = tokenizer_piece(index->tokenizer, token);
    bool banned = token >= index->size || text.size > LONGEST_TOKEN ||
                  tokenizer_is_special(index->tokenizer, token) || token_index_is_end(index, token);
    return banned ? STR("") : text;
}

// Some vocabularies lack a few bytes. A matcher must never wait for one of those.
static void find_writable(TokenIndex *index) {
    static const struct {
        int first_lead, last_lead, marker, later_bits;
        int32_t least;
    } lengths[] = {{0x00, 0x7f, 0x00, 0, 0},
                   {0xc2, 0xdf, 0xc0, 6, 0x80},
                   {0xe0, 0xef, 0xe0, 12, 0x800},
                   {0xf0, 0xf4, 0xf0, 18, 0x10000}};
    bool has_byte[256] = {0};
    for (int32_t token = 0; token < index->size; token++) {
        Str text = token_index_text(index, token);
        if (text.size == 1) has_byte[(uint8_t)text.data[0]] = true;
    }
    bool has_continuations = !memchr(has_byte + 0x80, false, 0x40);
    for (size_t i = 0; i < (has_continuations ? COUNT_OF(lengths) : 1); i++) {
        for (int lead = lengths[i].first_lead; lead <= lengths[i].last_lead; lead++) {
            int32_t first = (lead - lengths[i].marker) << lengths[i].later_bits;
            SymbolRange range = {MAX(first, lengths[i].least), first + (1 << lengths[i].later_bits) - 1};
            range.last = MIN(range.last, LAST_CODE_POINT);
            if (has_byte[lead]) ARRAY_PUSH(&index->writable, range);
        }
    }
    ranges_intersect(&index->writable, unicode_scalars);
}

static bool is_plain(const TokenIndex *index, Str text) {
    while (text.size) {
        int32_t character;
        text = str_after(text, utf8_decode(text, &character));
        if (!is_plain_character(character)) return false;
        if (!set_covers(token_index_writable(index), (SymbolRange){character, character})) return false;
    }
    return true;
}

// At least as many characters as the text adds to a JSON string that is open. A control character before
// any quote bans it.
static int quoted_length(Str text) {
    for (size_t i = 0; i < text.size; i++) {
        if (text.data[i] == '"') break;
        if ((uint8_t)text.data[i] < ' ') return 0;
    }
    return (int)text.size;
}

static int by_text(const void *a, const void *b) {
    Str first = ((const Entry *)a)->text, second = ((const Entry *)b)->text;
    int order = memcmp(first.data, second.data, MIN(first.size, second.size));
    return order ? order : (int)first.size - (int)second.size;
}

// Releases the entries. Two tokens with one text end in sibling nodes.
static TokenTrie build_trie(Entries *entries) {
    if (entries->count) qsort(entries->items, entries->count, sizeof(Entry), by_text);
    TokenTrie trie = {0};
    int32_t path[LONGEST_TOKEN] = {0}; // the nodes of the previous text
    Str previous = STR("");
    for (size_t i = 0; i < entries->count; i++) {
        Str text = entries->items[i].text;
        size_t depth = 0;
        while (depth < MIN(previous.size, text.size - 1) && previous.data[depth] == text.data[depth]) depth++;
        for (; depth < text.size; depth++) {
            path[depth] = (int32_t)trie.count;
            int32_t token = depth + 1 == text.size ? entries->items[i].token : -1;
            ARRAY_PUSH(&trie, (TokenTrieNode){token, 0, (uint16_t)depth, (uint8_t)text.data[depth]});
        }
        for (depth = 0; depth < text.size; depth++) trie.items[path[depth]].after = (int32_t)trie.count;
        previous = text;
    }
    free(entries->items);
    return trie;
}

void token_index_build(TokenIndex *index) {
    find_writable(index);
    Entries plain = {0}, others = {0};
    for (int32_t token = 0; token < index->size; token++) {
        // A special token counts too, since a shape may take it as text.
        size_t size = tokenizer_piece(index->tokenizer, token).size;
        if (size <= LONGEST_TOKEN) index->longest = MAX(index->longest, (int)size);
        Str text = token_index_text(index, token);
        if (!text.size) continue;
        Entries *entries = is_plain(index, text) ? &plain : &others;
        ARRAY_PUSH(entries, (Entry){text, token});
        if (entries == &others) index->longest_quoted = MAX(index->longest_quoted, quoted_length(text));
    }

    size_t words = index->word_count = CEIL_DIV(index->size, 32), total = (index->longest + 1) * words;
    index->by_length = NEW(uint32_t, total);
    for (size_t i = 0; i < plain.count; i++) {
        mask_allow(index->by_length + utf8_length(plain.items[i].text) * words, plain.items[i].token);
    }
    for (size_t i = words; i < total; i++) index->by_length[i] |= index->by_length[i - words];
    index->plain = build_trie(&plain);
    index->others = build_trie(&others);
}

void token_index_free(TokenIndex *index) {
    free(index->end_tokens.items);
    free(index->plain.items);
    free(index->others.items);
    free(index->by_length);
    free(index->writable.items);
}
