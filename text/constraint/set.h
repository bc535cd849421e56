// Sets of symbols (code points, bytes or special tokens), as ranges.
#pragma once

#include <stdint.h>

#include "base/str.h"

enum { LAST_CODE_POINT = 0x10ffff };

typedef struct {
    int32_t first, last;
} SymbolRange;

// Borrowed, in order and with gaps between the ranges.
typedef struct {
    const SymbolRange *items;
    size_t count;
} Set;

// A set under construction, in any order.
typedef ARRAY(SymbolRange) Ranges;

// Every code point but the surrogates.
extern const Set unicode_scalars;

// The first range that ends at or after the symbol, or NULL.
const SymbolRange *set_seek(Set set, int32_t symbol);
bool set_covers(Set set, SymbolRange range);

void ranges_add(Ranges *ranges, Set set);
// Sorts and joins the ranges, and lends them out.
Set ranges_set(Ranges *ranges);
// Among the code points.
void ranges_invert(Ranges *ranges);
void ranges_intersect(Ranges *ranges, Set set);
// Adds the general categories that begin with `name`, such as "L" or "Nd". False if there is none.
bool ranges_add_category(Ranges *ranges, Str name);
// Adds a script or another property, which takes milliseconds. False if PCRE2 does not know it.
bool ranges_add_property(Ranges *ranges, Str name);
// Adds the upper and lower case of each member, and returns how many it looked at.
size_t ranges_add_cases(Ranges *ranges);
