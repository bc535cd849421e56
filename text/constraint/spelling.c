// Writes characters as bytes: in UTF-8, and within JSON strings also as escapes.
#include "base/numbers.h"
#include "base/utf8.h"
#include "text/constraint/compiler.h"

// Some bits of a code point, written as the byte `base + bits`, or as that hexadecimal digit.
typedef struct {
    int bits, base;
    bool starts_escape; // \u comes before it
} Digit;

typedef struct {
    SymbolRange range;
    int32_t origin; // the code point whose digits are all zero
    bool hexadecimal;
    int count;
    Digit digits[8];
} Encoding;

// clang-format off
static const Encoding encodings[] = {
    {{0, 0x7f}, 0, false, 1, {{7, 0, false}}},
    {{0x80, 0x7ff}, 0, false, 2, {{5, 0xc0, false}, {6, 0x80, false}}},
    {{0x800, 0xffff}, 0, false, 3, {{4, 0xe0, false}, {6, 0x80, false}, {6, 0x80, false}}},
    {{0x10000, LAST_CODE_POINT}, 0, false, 4,
     {{3, 0xf0, false}, {6, 0x80, false}, {6, 0x80, false}, {6, 0x80, false}}},
    {{0, 0xffff}, 0, true, 4, {{4, 0, true}, {4, 0, false}, {4, 0, false}, {4, 0, false}}},
    {{0x10000, LAST_CODE_POINT}, 0x10000, true, 8, // a pair of surrogates
     {{0, 0xd, true}, {2, 0x8, false}, {4, 0, false}, {4, 0, false},
      {0, 0xd, true}, {2, 0xc, false}, {4, 0, false}, {4, 0, false}}},
};
// clang-format on

static Term spell_digit(Terms *terms, const Encoding *encoding, int first, int last) {
    if (!encoding->hexadecimal) return term_range(terms, first, last);
    SymbolRange ranges[3];
    size_t count = 0;
    if (first < 10) ranges[count++] = (SymbolRange){'0' + first, '0' + MIN(last, 9)};
    if (last >= 10) {
        ranges[count++] = (SymbolRange){'A' + MAX(first - 10, 0), 'A' + last - 10};
        ranges[count++] = (SymbolRange){'a' + MAX(first - 10, 0), 'a' + last - 10};
    }
    return term_set(terms, (Set){ranges, count});
}

// The digits from `place` on, for the set's members in the block of code points that begins at `start`.
static Term spell_block(Terms *terms, const Encoding *encoding, Set set, int place, int32_t start) {
    int later_bits = 0;
    for (int i = place + 1; i < encoding->count; i++) later_bits += encoding->digits[i].bits;
    Digit digit = encoding->digits[place];
    int32_t size = 1 << later_bits;
    Term term = TERM_NOTHING;
    for (int value = 0; value < 1 << digit.bits;) {
        const SymbolRange *range = set_seek(set, MAX(start + value * size, encoding->range.first));
        if (!range) break;
        int32_t first = MAX(range->first, encoding->range.first),
                last = MIN(range->last, encoding->range.last);
        value = MAX(value, (first - start) / size);
        if (first > last || value >= 1 << digit.bits) break;
        // The values whose blocks lie wholly in the range all go on alike.
        int whole_end = first <= start + value * size ? MIN((last + 1 - start) / size, 1 << digit.bits) : 0;
        int end = MAX(whole_end, value + 1);
        bool is_last = place + 1 == encoding->count;
        Term rest = is_last ? TERM_EMPTY : spell_block(terms, encoding, set, place + 1, start + value * size);
        Term digits = spell_digit(terms, encoding, digit.base + value, digit.base + end - 1);
        term = term_either(terms, term_then(terms, digits, rest), term);
        value = end;
    }
    return digit.starts_escape
               ? SEQUENCE(terms, term_bytes(terms, STR("\\")), term_bytes(terms, STR("u")), term)
               : term;
}

// Releases the ranges.
static Term spell_ranges(Terms *terms, Ranges *ranges, bool hexadecimal) {
    Set set = ranges_set(ranges);
    Term term = TERM_NOTHING;
    for (const Encoding *encoding = encodings + COUNT_OF(encodings); encoding-- > encodings;) {
        if (encoding->hexadecimal != hexadecimal) continue;
        term = term_either(terms, spell_block(terms, encoding, set, 0, encoding->origin), term);
    }
    deallocate(ranges->items);
    return term;
}

// Printable ASCII may be escaped needlessly only where any character will do, so that names and
// enumerations have their usual spelling.
static Term spell_escapes(Terms *terms, Set set) {
    static const SymbolRange unprintable[] = {{0, 0x1f}, {0x7f, LAST_CODE_POINT}};
    static const char meanings[] = "\"\\\b\f\n\r\t/", letters[] = "\"\\bfnrt/";
    bool is_free = set_covers(set, (SymbolRange){0, 0xd7ff});
    Ranges numbered = {0}, lettered = {0};
    ranges_add(&numbered, set);
    if (!is_free) ranges_intersect(&numbered, (Set){unprintable, COUNT_OF(unprintable)});
    for (size_t i = 0; meanings[i] && (is_free || meanings[i] != '/'); i++) {
        if (set_covers(set, (SymbolRange){meanings[i], meanings[i]}))
            ARRAY_PUSH(&lettered, (SymbolRange){letters[i], letters[i]});
    }
    Term short_form = term_then(terms, term_bytes(terms, STR("\\")), spell_ranges(terms, &lettered, false));
    return term_either(terms, short_form, spell_ranges(terms, &numbered, true));
}

Term spell_character(Compiler *compiler, Term set, Quoting quoting) {
    static const SymbolRange unescaped[] = {{' ', '!'}, {'#', '['}, {']', LAST_CODE_POINT}};
    int32_t key[] = {set, quoting};
    Term *known = compiler_entry(compiler, &compiler->spellings, key, sizeof key);
    if (*known != MAP_ABSENT) return *known;
    Set members = term_node(compiler->characters, set)->set;
    compiler_spend(compiler, 100 * members.count);
    Ranges raw = {0};
    ranges_add(&raw, members);
    ranges_intersect(&raw, token_index_writable(compiler->grammar->index));
    if (quoting == QUOTED) ranges_intersect(&raw, (Set){unescaped, COUNT_OF(unescaped)});
    Term escapes = quoting == QUOTED ? spell_escapes(compiler->bytes, members) : TERM_NOTHING;
    return *known = term_either(compiler->bytes, spell_ranges(compiler->bytes, &raw, false), escapes);
}

Term spell_text(Compiler *compiler, Str text, Quoting quoting) {
    Term quote = quoting == QUOTED ? term_bytes(compiler->bytes, STR("\"")) : TERM_EMPTY;
    ARRAY(Term) parts = {0};
    ARRAY_PUSH(&parts, quote);
    while (text.size && compiler_spend(compiler, 50)) {
        int32_t character;
        text = str_after(text, utf8_decode(text, &character));
        INVARIANT(character >= 0);
        ARRAY_PUSH(&parts, spell_character(compiler, term_range(compiler->characters, character, character),
                                           quoting));
    }
    ARRAY_PUSH(&parts, quote);
    Term term = term_sequence(compiler->bytes, parts.items, parts.count);
    deallocate(parts.items);
    return term;
}
