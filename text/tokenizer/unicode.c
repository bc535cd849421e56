// Bridges the Unicode versions of PCRE2 and utf8proc to those of the `tokenizers` library.
#include "text/tokenizer/unicode.h"

#include <utf8proc.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/utf8.h"

typedef struct {
    int32_t first, last;
} CodeRange;

// White_Space. PCRE2's own \s also takes U+180E.
static const CodeRange spaces[] = {{0x9, 0xd},       {0x20, 0x20},     {0x85, 0x85},     {0xa0, 0xa0},
                                   {0x1680, 0x1680}, {0x2000, 0x200a}, {0x2028, 0x2029}, {0x202f, 0x202f},
                                   {0x205f, 0x205f}, {0x3000, 0x3000}};

// What Unicode 15 and 16 added to the version 14 of PCRE2 10.40.
static const struct {
    char category[3];
    CodeRange range;
} additions[] = {{"Ll", {0x1c8a, 0x1c8a}},   {"Ll", {0xa7cd, 0xa7cd}},   {"Ll", {0xa7db, 0xa7db}},
                 {"Ll", {0x10d70, 0x10d85}}, {"Ll", {0x1df25, 0x1df2a}}, {"Lm", {0x10d4e, 0x10d4e}},
                 {"Lm", {0x10d6f, 0x10d6f}}, {"Lm", {0x16d40, 0x16d42}}, {"Lm", {0x16d6b, 0x16d6c}},
                 {"Lm", {0x1e030, 0x1e06d}}, {"Lm", {0x1e4eb, 0x1e4eb}}, {"Lo", {0x105c0, 0x105f3}},
                 {"Lo", {0x10d4a, 0x10d4d}}, {"Lo", {0x10d4f, 0x10d4f}}, {"Lo", {0x10ec2, 0x10ec4}},
                 {"Lo", {0x1123f, 0x11240}}, {"Lo", {0x11380, 0x11389}}, {"Lo", {0x1138b, 0x1138b}},
                 {"Lo", {0x1138e, 0x1138e}}, {"Lo", {0x11390, 0x113b5}}, {"Lo", {0x113b7, 0x113b7}},
                 {"Lo", {0x113d1, 0x113d1}}, {"Lo", {0x113d3, 0x113d3}}, {"Lo", {0x11bc0, 0x11be0}},
                 {"Lo", {0x11f02, 0x11f02}}, {"Lo", {0x11f04, 0x11f10}}, {"Lo", {0x11f12, 0x11f33}},
                 {"Lo", {0x1342f, 0x1342f}}, {"Lo", {0x13441, 0x13446}}, {"Lo", {0x13460, 0x143fa}},
                 {"Lo", {0x16100, 0x1611d}}, {"Lo", {0x16d43, 0x16d6a}}, {"Lo", {0x18cff, 0x18cff}},
                 {"Lo", {0x1b132, 0x1b132}}, {"Lo", {0x1b155, 0x1b155}}, {"Lo", {0x1e4d0, 0x1e4ea}},
                 {"Lo", {0x1e5d0, 0x1e5ed}}, {"Lo", {0x1e5f0, 0x1e5f0}}, {"Lo", {0x2b739, 0x2b739}},
                 {"Lo", {0x2ebf0, 0x2ee5d}}, {"Lo", {0x31350, 0x323af}}, {"Lu", {0x1c89, 0x1c89}},
                 {"Lu", {0xa7cb, 0xa7cc}},   {"Lu", {0xa7da, 0xa7da}},   {"Lu", {0xa7dc, 0xa7dc}},
                 {"Lu", {0x10d50, 0x10d65}}, {"Mc", {0xcf3, 0xcf3}},     {"Mc", {0x113b8, 0x113ba}},
                 {"Mc", {0x113c2, 0x113c2}}, {"Mc", {0x113c5, 0x113c5}}, {"Mc", {0x113c7, 0x113ca}},
                 {"Mc", {0x113cc, 0x113cd}}, {"Mc", {0x113cf, 0x113cf}}, {"Mc", {0x1171e, 0x1171e}},
                 {"Mc", {0x11f03, 0x11f03}}, {"Mc", {0x11f34, 0x11f35}}, {"Mc", {0x11f3e, 0x11f3f}},
                 {"Mc", {0x11f41, 0x11f41}}, {"Mc", {0x1612a, 0x1612c}}, {"Mn", {0x897, 0x897}},
                 {"Mn", {0xece, 0xece}},     {"Mn", {0x10d69, 0x10d6d}}, {"Mn", {0x10efc, 0x10eff}},
                 {"Mn", {0x11241, 0x11241}}, {"Mn", {0x113bb, 0x113c0}}, {"Mn", {0x113ce, 0x113ce}},
                 {"Mn", {0x113d0, 0x113d0}}, {"Mn", {0x113d2, 0x113d2}}, {"Mn", {0x113e1, 0x113e2}},
                 {"Mn", {0x11f00, 0x11f01}}, {"Mn", {0x11f36, 0x11f3a}}, {"Mn", {0x11f40, 0x11f40}},
                 {"Mn", {0x11f42, 0x11f42}}, {"Mn", {0x11f5a, 0x11f5a}}, {"Mn", {0x13440, 0x13440}},
                 {"Mn", {0x13447, 0x13455}}, {"Mn", {0x1611e, 0x16129}}, {"Mn", {0x1612d, 0x1612f}},
                 {"Mn", {0x1e08f, 0x1e08f}}, {"Mn", {0x1e4ec, 0x1e4ef}}, {"Mn", {0x1e5ee, 0x1e5ef}},
                 {"Nd", {0x10d40, 0x10d49}}, {"Nd", {0x116d0, 0x116e3}}, {"Nd", {0x11bf0, 0x11bf9}},
                 {"Nd", {0x11f50, 0x11f59}}, {"Nd", {0x16130, 0x16139}}, {"Nd", {0x16d70, 0x16d79}},
                 {"Nd", {0x1ccf0, 0x1ccf9}}, {"Nd", {0x1e4f0, 0x1e4f9}}, {"Nd", {0x1e5f1, 0x1e5fa}},
                 {"No", {0x1d2c0, 0x1d2d3}}, {"Pd", {0x10d6e, 0x10d6e}}, {"Po", {0x1b4e, 0x1b4f}},
                 {"Po", {0x1b7f, 0x1b7f}},   {"Po", {0x113d4, 0x113d5}}, {"Po", {0x113d7, 0x113d8}},
                 {"Po", {0x11b00, 0x11b09}}, {"Po", {0x11be1, 0x11be1}}, {"Po", {0x11f43, 0x11f4f}},
                 {"Po", {0x16d6d, 0x16d6f}}, {"Po", {0x1e5ff, 0x1e5ff}}, {"Sm", {0x10d8e, 0x10d8f}},
                 {"So", {0x2427, 0x2429}},   {"So", {0x2ffc, 0x2fff}},   {"So", {0x31e4, 0x31e5}},
                 {"So", {0x31ef, 0x31ef}},   {"So", {0x1cc00, 0x1ccef}}, {"So", {0x1cd00, 0x1ceb3}},
                 {"So", {0x1f6dc, 0x1f6dc}}, {"So", {0x1f774, 0x1f776}}, {"So", {0x1f77b, 0x1f77f}},
                 {"So", {0x1f7d9, 0x1f7d9}}, {"So", {0x1f8b2, 0x1f8bb}}, {"So", {0x1f8c0, 0x1f8c1}},
                 {"So", {0x1fa75, 0x1fa77}}, {"So", {0x1fa87, 0x1fa89}}, {"So", {0x1fa8f, 0x1fa8f}},
                 {"So", {0x1faad, 0x1faaf}}, {"So", {0x1fabb, 0x1fabf}}, {"So", {0x1fac6, 0x1fac6}},
                 {"So", {0x1face, 0x1facf}}, {"So", {0x1fada, 0x1fadc}}, {"So", {0x1fadf, 0x1fadf}},
                 {"So", {0x1fae8, 0x1fae9}}, {"So", {0x1faf7, 0x1faf8}}, {"So", {0x1fbcb, 0x1fbef}}};

// NFC leaves these alone. They are the marks and compositions that came after Unicode 9, and U+11A7,
// which utf8proc 2.8 drops after a Hangul syllable.
static const CodeRange inert[] = {
    {0x7fd, 0x7fd},     {0x897, 0x89f},     {0x8ca, 0x8d3},     {0x9fe, 0x9fe},     {0xc3c, 0xc3c},
    {0xd3b, 0xd3c},     {0xeba, 0xeba},     {0x11a7, 0x11a7},   {0x1715, 0x1715},   {0x1abf, 0x1aff},
    {0x1df6, 0x1dfa},   {0xa82c, 0xa82c},   {0x105c0, 0x105f3}, {0x10d24, 0x10d6d}, {0x10eab, 0x10f85},
    {0x11070, 0x11070}, {0x1133b, 0x1133b}, {0x11380, 0x113e2}, {0x1145e, 0x1145e}, {0x11839, 0x11a99},
    {0x11d42, 0x11d97}, {0x11f41, 0x11f42}, {0x16100, 0x16139}, {0x16d40, 0x16d79}, {0x16ff0, 0x16ff1},
    {0x1e08f, 0x1e6ff}};

// The ranges are in order.
static bool is_among(const CodeRange *ranges, size_t count, int32_t code_point) {
    for (size_t i = 0; i < count && ranges[i].first <= code_point; i++) {
        if (code_point <= ranges[i].last) return true;
    }
    return false;
}

bool unicode_is_space(int32_t code_point) {
    return is_among(spaces, COUNT_OF(spaces), code_point);
}

static void write_range(CodeRange range, Buffer *out) {
    buffer_printf(out, "\\x{%x}-\\x{%x}", (unsigned)range.first, (unsigned)range.last);
}

void unicode_write_spaces(Buffer *out) {
    for (size_t i = 0; i < COUNT_OF(spaces); i++) write_range(spaces[i], out);
}

void unicode_write_category(Str category, Buffer *out) {
    buffer_printf(out, "\\p{%.*s}", STR_ARGS(category));
    for (size_t i = 0; i < COUNT_OF(additions); i++) {
        if (str_starts_with(str_from(additions[i].category), category)) write_range(additions[i].range, out);
    }
}

typedef ARRAY(int32_t) CodePoints;

static int combining_class(int32_t code_point) {
    return utf8proc_get_property(code_point)->combining_class;
}

// A stable counting sort. utf8proc's own ordering takes quadratic time on a long run of marks.
static void sort_marks(int32_t *marks, size_t count) {
    size_t places[257] = {0};
    for (size_t i = 0; i < count; i++) places[combining_class(marks[i]) + 1]++;
    for (size_t i = 1; i < COUNT_OF(places); i++) places[i] += places[i - 1];
    int32_t *sorted = NEW(int32_t, count);
    for (size_t i = 0; i < count; i++) sorted[places[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, sorted, count * sizeof *marks);
    deallocate(sorted);
}

// Orders, composes and writes the decomposed characters, and forgets them.
static void flush(CodePoints *pending, Buffer *out) {
    if (!pending->count) return;
    for (size_t begin = 0, end; begin < pending->count; begin = end + 1) {
        for (end = begin; end < pending->count && combining_class(pending->items[end]);) end++;
        if (end - begin > 1) sort_marks(pending->items + begin, end - begin);
    }
    // In place, with a NUL after the bytes.
    ARRAY_RESERVE(pending, pending->count + 1);
    utf8proc_ssize_t size = utf8proc_reencode(pending->items, (utf8proc_ssize_t)pending->count,
                                              UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    INVARIANT(size >= 0);
    buffer_append(out, (Str){(const char *)pending->items, (size_t)size});
    pending->count = 0;
}

static void decompose(int32_t code_point, CodePoints *pending) {
    enum { LONGEST_DECOMPOSITION = 4 };
    ARRAY_RESERVE(pending, pending->count + LONGEST_DECOMPOSITION);
    utf8proc_ssize_t count = utf8proc_decompose_char(code_point, pending->items + pending->count,
                                                     LONGEST_DECOMPOSITION, UTF8PROC_DECOMPOSE, NULL);
    INVARIANT(count > 0 && count <= LONGEST_DECOMPOSITION);
    pending->count += (size_t)count;
}

// How much of the text's start NFC cannot change. Marks may follow the last ASCII character of a run.
static size_t settled_ascii(Str text) {
    size_t size = 0;
    while (size < text.size && (uint8_t)text.data[size] < 0x80) size++;
    return size && size < text.size ? size - 1 : size;
}

void unicode_compose(Str text, Buffer *out) {
    CodePoints pending = {0};
    while (text.size) {
        int32_t code_point;
        size_t settled = settled_ascii(text);
        size_t size = settled ? settled : utf8_decode(text, &code_point);
        if (settled || is_among(inert, COUNT_OF(inert), code_point)) {
            flush(&pending, out);
            buffer_append(out, str_slice(text, 0, size));
        } else {
            decompose(code_point, &pending);
        }
        text = str_after(text, size);
    }
    flush(&pending, out);
    deallocate(pending.items);
}
