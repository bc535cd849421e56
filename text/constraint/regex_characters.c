// The parts of a regex that stand for one character.
#include <ctype.h>

#include "base/numbers.h"
#include "base/utf8.h"
#include "text/constraint/regex_parser.h"

// In place of a code point: there was a class, and its members have been added.
enum { WHOLE_CLASS = -1 };

static int32_t take_character(RegexParser *parser) {
    int32_t character = 0;
    if (!parser->rest.size) {
        regex_fail(parser, "it ends within a class or an escape");
    } else {
        parser->rest = str_after(parser->rest, utf8_decode(parser->rest, &character));
    }
    return character;
}

// Exactly `count` digits, or any number of them in braces.
static int32_t parse_hexadecimal(RegexParser *parser, int count) {
    bool braced = regex_take(parser, "{");
    int32_t value = 0;
    for (int i = 0; braced ? i == 0 || !regex_take(parser, "}") : i < count; i++) {
        int32_t digit = take_character(parser);
        if (digit > 'f' || !isxdigit(digit) || value > LAST_CODE_POINT / 16) {
            regex_fail(parser, "an escape names no code point");
            return 0;
        }
        value = value * 16 + (isdigit(digit) ? digit - '0' : tolower(digit) - 'a' + 10);
    }
    return value;
}

static int32_t parse_utf16(RegexParser *parser) {
    int32_t high = parse_hexadecimal(parser, 4);
    Str after = parser->rest;
    int32_t low = high >> 10 == 0xd800 >> 10 && regex_take(parser, "\\u") ? parse_hexadecimal(parser, 4) : 0;
    if (low >> 10 == 0xdc00 >> 10) return 0x10000 + ((high & 0x3ff) << 10) + (low & 0x3ff);
    if (!parser->compiler->failed) parser->rest = after;
    return high;
}

static void add_property(RegexParser *parser, Ranges *ranges, Str name) {
    compiler_spend(parser->compiler, 20000);
    if (ranges_add_category(ranges, name)) return;
    if (!compiler_spend(parser->compiler, 2000000) || !ranges_add_property(ranges, name))
        regex_fail(parser, "\\p names no category, script or property of Unicode, such as L, Han or Emoji");
}

static void parse_property(RegexParser *parser, Ranges *ranges) {
    bool braced = regex_take(parser, "{");
    ptrdiff_t size = braced ? str_find(parser->rest, STR("}")) : parser->rest.size > 0;
    Str name = str_slice(parser->rest, 0, MAX(size, 0));
    parser->rest = str_after(parser->rest, MAX(size + braced, 0));
    add_property(parser, ranges, name);
}

static void add_shorthand(RegexParser *parser, Ranges *ranges, int letter, bool wide) {
    static const SymbolRange word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const SymbolRange spaces[] = {{'\t', '\r'},     {' ', ' '},       {0xa0, 0xa0},
                                         {0x1680, 0x1680}, {0x2000, 0x200a}, {0x2028, 0x2029},
                                         {0x202f, 0x202f}, {0x205f, 0x205f}, {0x3000, 0x3000}};
    static const SymbolRange disputed_spaces[] = {{0x1c, 0x1f}, {0x85, 0x85}, {0xfeff, 0xfeff}};
    if (letter == 's') {
        ranges_add(ranges, (Set){spaces, COUNT_OF(spaces)});
        if (wide) ranges_add(ranges, (Set){disputed_spaces, COUNT_OF(disputed_spaces)});
        return;
    }
    ranges_add(ranges, (Set){word, letter == 'w' ? COUNT_OF(word) : 1});
    if (wide) add_property(parser, ranges, letter == 'w' ? STR("N") : STR("Nd"));
    if (wide && letter == 'w') add_property(parser, ranges, STR("L"));
}

// \d, \s, \w or \p, or the negation that its capital stands for.
static void parse_class_escape(RegexParser *parser, Ranges *ranges, int letter) {
    Ranges members = {0};
    bool negated = isupper(letter);
    if (tolower(letter) == 'p') {
        parse_property(parser, &members);
    } else {
        add_shorthand(parser, &members, tolower(letter), parser->wide != negated);
    }
    if (negated) ranges_invert(&members);
    ranges_add(ranges, ranges_set(&members));
    deallocate(members.items);
}

static int32_t parse_escape(RegexParser *parser, Ranges *ranges) {
    static const char letters[] = "fnrtv", meanings[] = "\f\n\r\t\v";
    int32_t letter = take_character(parser);
    if (letter > 'z' || !isalnum(letter)) return letter;
    if (strchr(letters, letter)) return meanings[strchr(letters, letter) - letters];
    if (letter == 'u') return parse_utf16(parser);
    if (letter == 'x' || letter == 'U') return parse_hexadecimal(parser, letter == 'x' ? 2 : 8);
    if (letter == '0' && !(parser->rest.size && isdigit((uint8_t)parser->rest.data[0]))) return 0;
    if (strchr("dDsSwWpP", letter)) {
        parse_class_escape(parser, ranges, letter);
    } else if (isdigit(letter)) {
        regex_fail(parser, "back-references and octal escapes are not supported");
    } else {
        regex_fail(parser, str_format(&parser->compiler->arena, "the escape \\%c is not supported", letter));
    }
    return WHOLE_CLASS;
}

static int32_t parse_member(RegexParser *parser, Ranges *ranges) {
    return regex_take(parser, "\\") ? parse_escape(parser, ranges) : take_character(parser);
}

// After the opening bracket and any ^. A closing bracket that comes first is a member.
static void parse_members(RegexParser *parser, Ranges *ranges) {
    do {
        if (regex_take(parser, "[:")) regex_fail(parser, "POSIX classes are not supported");
        int32_t first = parse_member(parser, ranges), last = first;
        if (first == WHOLE_CLASS) continue;
        if (!str_starts_with(parser->rest, STR("-]")) && regex_take(parser, "-"))
            last = parse_member(parser, ranges);
        if (last == WHOLE_CLASS) { // as JavaScript reads [+-\d], the hyphen is a member
            ARRAY_PUSH(ranges, (SymbolRange){'-', '-'});
        } else if (last < first) {
            regex_fail(parser, "a range has its ends out of order");
        }
        ARRAY_PUSH(ranges, (SymbolRange){first, MAX(first, last)});
    } while (!parser->compiler->failed && !regex_take(parser, "]"));
}

Term regex_parse_character(RegexParser *parser) {
    static const SymbolRange line_ends[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
    Ranges ranges = {0};
    bool negated = false;
    if (regex_take(parser, ".")) {
        negated = true;
        if (!parser->dot_takes_all)
            ranges_add(&ranges, (Set){line_ends, parser->wide ? 1 : COUNT_OF(line_ends)});
    } else if (regex_take(parser, "[")) {
        negated = regex_take(parser, "^");
        parser->wide ^= negated;
        parse_members(parser, &ranges);
        parser->wide ^= negated;
    } else {
        int32_t character = parse_member(parser, &ranges);
        if (character != WHOLE_CLASS) ARRAY_PUSH(&ranges, (SymbolRange){character, character});
    }
    if (parser->ignores_case) compiler_spend(parser->compiler, 2 * ranges_add_cases(&ranges));
    if (negated) ranges_invert(&ranges);
    Term term = term_set(parser->compiler->characters, ranges_set(&ranges));
    deallocate(ranges.items);
    return term;
}
