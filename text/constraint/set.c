// Sets of symbols, and those that Unicode defines.
#include "text/constraint/set.h"

#include <pthread.h>
#include <utf8proc.h>

#include "base/numbers.h"
#include "base/utf8.h"
#include "text/tokenizer/pattern.h"

const Set unicode_scalars = {(const SymbolRange[]){{0, 0xd7ff}, {0xe000, LAST_CODE_POINT}}, 2};

const SymbolRange *set_seek(Set set, int32_t symbol) {
    size_t low = 0, high = set.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (set.items[middle].last < symbol) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low < set.count ? &set.items[low] : NULL;
}

bool set_covers(Set set, SymbolRange range) {
    const SymbolRange *found = set_seek(set, range.last);
    return found && found->first <= range.first;
}

void ranges_add(Ranges *ranges, Set set) {
    ARRAY_APPEND(ranges, set.items, set.count);
}

static int by_start(const void *a, const void *b) {
    return ((const SymbolRange *)a)->first - ((const SymbolRange *)b)->first;
}

Set ranges_set(Ranges *ranges) {
    if (ranges->count > 1) qsort(ranges->items, ranges->count, sizeof(SymbolRange), by_start);
    size_t kept = 0;
    for (size_t i = 0; i < ranges->count; i++) {
        SymbolRange range = ranges->items[i];
        if (kept && range.first <= ranges->items[kept - 1].last + 1) {
            ranges->items[kept - 1].last = MAX(ranges->items[kept - 1].last, range.last);
        } else {
            ranges->items[kept++] = range;
        }
    }
    ranges->count = kept;
    return (Set){ranges->items, kept};
}

void ranges_invert(Ranges *ranges) {
    Set set = ranges_set(ranges);
    Ranges gaps = {0};
    int32_t next = 0;
    for (size_t i = 0; i < set.count; i++) {
        if (next < set.items[i].first) ARRAY_PUSH(&gaps, (SymbolRange){next, set.items[i].first - 1});
        next = set.items[i].last + 1;
    }
    if (next <= LAST_CODE_POINT) ARRAY_PUSH(&gaps, (SymbolRange){next, LAST_CODE_POINT});
    deallocate(ranges->items);
    *ranges = gaps;
}

void ranges_intersect(Ranges *ranges, Set set) {
    Ranges outside = {0};
    ranges_add(&outside, set);
    ranges_invert(&outside);
    ranges_invert(ranges);
    ranges_add(ranges, ranges_set(&outside));
    ranges_invert(ranges);
    deallocate(outside.items);
}

// The code points cut into runs of one general category. They last as long as the process.
static Ranges category_runs;

static void find_category_runs(void) {
    int32_t first = 0;
    for (int32_t last = 0; last <= LAST_CODE_POINT; last++) {
        if (last < LAST_CODE_POINT && utf8proc_category(last + 1) == utf8proc_category(first)) continue;
        ARRAY_PUSH(&category_runs, (SymbolRange){first, last});
        first = last + 1;
    }
}

bool ranges_add_category(Ranges *ranges, Str name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_category_runs);
    size_t before = ranges->count;
    for (size_t i = 0; name.size && i < category_runs.count; i++) {
        SymbolRange run = category_runs.items[i];
        if (str_starts_with(str_from(utf8proc_category_string(run.first)), name)) ARRAY_PUSH(ranges, run);
    }
    return ranges->count > before;
}

// NULL if there is no such property.
static Pattern *compile_run(const char *prefix, Str name) {
    Buffer source = {0};
    buffer_printf(&source, "\\p{%s%.*s}+", prefix, STR_ARGS(name));
    Pattern *run =
        pcre2_compile((PCRE2_SPTR)source.data, source.size, PCRE2_UTF, &(int){0}, &(size_t){0}, NULL);
    buffer_free(&source);
    return run;
}

// Finds the property's runs in a text of all the code points.
bool ranges_add_property(Ranges *ranges, Str name) {
    Pattern *run = compile_run("sc=", name); // without it, PCRE2 adds the signs that a script shares
    if (!run) run = compile_run("", name);
    if (!run) return false;
    pcre2_jit_compile(run, PCRE2_JIT_COMPLETE);
    Buffer all = {0};
    for (int32_t member = 0; member <= LAST_CODE_POINT; member = member == 0xd7ff ? 0xe000 : member + 1)
        utf8_append(&all, member);
    Str text = buffer_str(&all);
    Matcher matcher = matcher_start(text.size);
    for (TextRange found = {0}; matcher_find(&matcher, run, text, found.end, &found);) {
        SymbolRange range = {0, LAST_CODE_POINT + 1};
        utf8_decode(str_after(text, found.begin), &range.first);
        if (found.end < text.size) utf8_decode(str_after(text, found.end), &range.last);
        ARRAY_PUSH(ranges, (SymbolRange){range.first, range.last - 1});
    }
    buffer_free(&all);
    pcre2_code_free(run);
    return matcher_finish(&matcher, &(Error){0});
}

size_t ranges_add_cases(Ranges *ranges) {
    enum { LAST_CASED = 0x1e943 };
    size_t count = ranges_set(ranges).count, looked_at = 0;
    for (size_t i = 0; i < count; i++) {
        SymbolRange range = ranges->items[i];
        for (int32_t member = range.first; member <= MIN(range.last, LAST_CASED); member++, looked_at++) {
            int32_t upper = utf8proc_toupper(member), lower = utf8proc_tolower(member);
            if (upper != member) ARRAY_PUSH(ranges, (SymbolRange){upper, upper});
            if (lower != member) ARRAY_PUSH(ranges, (SymbolRange){lower, lower});
        }
    }
    return looked_at;
}
