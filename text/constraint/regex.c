// Parses a regex. Its plain parts become terms at once. Anchors and lookaheads speak of what is around
// them, so they wait in a tree until what follows them is known.
#include <ctype.h>

#include "base/numbers.h"
#include "base/utf8.h"
#include "text/constraint/regex_parser.h"

enum { LONGEST_PATTERN = 16384, DEEPEST_GROUP = 64, QUOTED_SIZE = 80 };

typedef enum { PLAIN, AT_START, AT_END, AHEAD, NOT_AHEAD, THEN, EITHER } NodeKind;

typedef struct Node {
    NodeKind kind;
    Term term; // if PLAIN
    const struct Node *first, *second;
} Node;

void regex_fail(RegexParser *parser, const char *problem) {
    Str pattern = parser->pattern;
    compiler_fail(parser->compiler, "the regex pattern `%.*s%s` fails near character %zu: %s",
                  (int)MIN(pattern.size, QUOTED_SIZE), pattern.data, pattern.size > QUOTED_SIZE ? "..." : "",
                  utf8_length(str_slice(pattern, 0, pattern.size - parser->rest.size)), problem);
    parser->rest = str_after(pattern, pattern.size);
}

bool regex_take(RegexParser *parser, const char *text) {
    if (!str_starts_with(parser->rest, str_from(text))) return false;
    parser->rest = str_after(parser->rest, strlen(text));
    return true;
}

static const Node *make_node(RegexParser *parser, Node node) {
    Node *made = ARENA_NEW(&parser->compiler->arena, Node, 1);
    *made = node;
    return made;
}

static const Node *plain(RegexParser *parser, Term term) {
    return make_node(parser, (Node){.kind = PLAIN, .term = term});
}

static const Node *join(RegexParser *parser, NodeKind kind, const Node *first, const Node *second) {
    if (first->kind != PLAIN || second->kind != PLAIN)
        return make_node(parser, (Node){kind, 0, first, second});
    Terms *terms = parser->compiler->characters;
    return plain(parser, (kind == THEN ? term_then : term_either)(terms, first->term, second->term));
}

static const Node *parse_choice(RegexParser *parser);

static void skip_group_name(RegexParser *parser) {
    ptrdiff_t end = str_find(parser->rest, STR(">"));
    parser->rest = str_after(parser->rest, end + 1);
    if (end <= 0) regex_fail(parser, "a group's name is empty or not closed");
}

static void parse_flags(RegexParser *parser) {
    for (size_t before = 0; before != parser->rest.size;) {
        before = parser->rest.size;
        parser->ignores_case |= regex_take(parser, "i");
        parser->dot_takes_all |= regex_take(parser, "s");
    }
}

// After the opening parenthesis.
static const Node *parse_group(RegexParser *parser) {
    RegexParser outer = *parser;
    NodeKind kind = PLAIN;
    if (regex_take(parser, "?=")) {
        kind = AHEAD;
    } else if (regex_take(parser, "?!")) {
        kind = NOT_AHEAD;
        parser->wide = !parser->wide;
    } else if (regex_take(parser, "?<=") || regex_take(parser, "?<!")) {
        regex_fail(parser, "lookbehind is not supported");
    } else if (regex_take(parser, "?<") || regex_take(parser, "?P<")) {
        skip_group_name(parser);
    } else if (regex_take(parser, "?")) {
        parse_flags(parser);
        if (regex_take(parser, ")")) return plain(parser, TERM_EMPTY); // the flags last
        if (!regex_take(parser, ":"))
            regex_fail(parser, "this kind of group, or a flag but i and s, is not supported");
    }
    if (++parser->depth > DEEPEST_GROUP) regex_fail(parser, "groups nest deeper than the limit of 64");
    const Node *inside = parse_choice(parser);
    if (!regex_take(parser, ")")) regex_fail(parser, "a group is not closed");
    outer.rest = parser->rest;
    *parser = outer;
    return kind == PLAIN ? inside : make_node(parser, (Node){.kind = kind, .first = inside});
}

static int32_t parse_count(RegexParser *parser, int32_t absent) {
    size_t size = 0;
    int32_t count = 0;
    for (; size < parser->rest.size && isdigit((uint8_t)parser->rest.data[size]); size++) {
        count = MIN(count * 10 + parser->rest.data[size] - '0', LARGEST_COUNT + 1);
    }
    parser->rest = str_after(parser->rest, size);
    if (count > LARGEST_COUNT) regex_fail(parser, "a count is above the limit of 100000");
    return size ? count : absent;
}

// A brace that starts no count is a literal.
static bool parse_quantifier(RegexParser *parser, SymbolRange *counts) {
    Str start = parser->rest;
    if (regex_take(parser, "*")) {
        *counts = (SymbolRange){0, UNBOUNDED};
    } else if (regex_take(parser, "+")) {
        *counts = (SymbolRange){1, UNBOUNDED};
    } else if (regex_take(parser, "?")) {
        *counts = (SymbolRange){0, 1};
    } else if (!str_starts_with(start, STR("{}")) && regex_take(parser, "{")) {
        counts->first = parse_count(parser, 0);
        counts->last = regex_take(parser, ",") ? parse_count(parser, UNBOUNDED) : counts->first;
        if (!regex_take(parser, "}") && !parser->compiler->failed) parser->rest = start;
    }
    return parser->rest.size < start.size;
}

static const Node *parse_atom(RegexParser *parser) {
    if (parse_quantifier(parser, &(SymbolRange){0}))
        regex_fail(parser, "a quantifier is possessive or has nothing to repeat");
    if (regex_take(parser, "(")) return parse_group(parser);
    if (regex_take(parser, "^") || regex_take(parser, "\\A"))
        return make_node(parser, (Node){.kind = AT_START});
    if (regex_take(parser, "$") || regex_take(parser, "\\Z") || regex_take(parser, "\\z")) {
        return make_node(parser, (Node){.kind = AT_END});
    }
    return plain(parser, regex_parse_character(parser));
}

static const Node *parse_repeat(RegexParser *parser) {
    const Node *atom = parse_atom(parser);
    SymbolRange counts = {0};
    if (!parse_quantifier(parser, &counts)) return atom;
    regex_take(parser, "?"); // a lazy repeat matches the same texts
    if (counts.first > counts.last) regex_fail(parser, "a count has its ends out of order");
    if (atom->kind == PLAIN) {
        return plain(parser,
                     term_repeat(parser->compiler->characters, atom->term, counts.first, counts.last));
    }
    if (counts.last != 1) regex_fail(parser, "an anchor or a lookahead within a repeat is not supported");
    return counts.first ? atom : join(parser, EITHER, atom, plain(parser, TERM_EMPTY));
}

static const Node *parse_sequence(RegexParser *parser) {
    bool ends = !parser->rest.size || parser->rest.data[0] == '|' || parser->rest.data[0] == ')';
    if (ends || !compiler_spend(parser->compiler, 50)) return plain(parser, TERM_EMPTY);
    const Node *first = parse_repeat(parser);
    return join(parser, THEN, first, parse_sequence(parser));
}

static const Node *parse_choice(RegexParser *parser) {
    const Node *first = parse_sequence(parser);
    return regex_take(parser, "|") ? join(parser, EITHER, first, parse_choice(parser)) : first;
}

// What the text from some place to its end must be, if that place is the text's start, and if it is later.
typedef struct {
    Term at_start, later;
} Rest;

static Term at_end(const Terms *terms, Term rest) {
    return term_node(terms, rest)->nullable ? TERM_EMPTY : TERM_NOTHING;
}

static Rest put_term_before(Terms *terms, Term term, Rest rest) {
    Term later = term_then(terms, term, rest.later);
    if (rest.at_start == rest.later || !term_node(terms, term)->nullable) return (Rest){later, later};
    Term not_empty = term_both(terms, term, term_not(terms, TERM_EMPTY));
    return (Rest){term_either(terms, term_then(terms, not_empty, rest.later), rest.at_start), later};
}

static Rest put_before(Terms *terms, const Node *node, Rest rest) {
    switch (node->kind) {
    case PLAIN:
        return put_term_before(terms, node->term, rest);
    case AT_START:
        return (Rest){rest.at_start, TERM_NOTHING};
    case AT_END:
        return (Rest){at_end(terms, rest.at_start), at_end(terms, rest.later)};
    case THEN:
        return put_before(terms, node->first, put_before(terms, node->second, rest));
    case EITHER: {
        Rest first = put_before(terms, node->first, rest), second = put_before(terms, node->second, rest);
        return (Rest){term_either(terms, first.at_start, second.at_start),
                      term_either(terms, first.later, second.later)};
    }
    default: {
        Rest ahead = put_before(terms, node->first, (Rest){TERM_ANYTHING, TERM_ANYTHING});
        if (node->kind == NOT_AHEAD)
            ahead = (Rest){term_not(terms, ahead.at_start), term_not(terms, ahead.later)};
        return (Rest){term_both(terms, ahead.at_start, rest.at_start),
                      term_both(terms, ahead.later, rest.later)};
    }
    }
}

static Term parse(Compiler *compiler, Str pattern, int flags) {
    RegexParser parser = {
        .compiler = compiler, .pattern = pattern, .rest = pattern, .wide = flags & REGEX_WIDE};
    const Node *tree = parse_choice(&parser);
    if (parser.rest.size) regex_fail(&parser, "a parenthesis closes no group");
    Term margin = flags & REGEX_SEARCH ? TERM_ANYTHING : TERM_EMPTY;
    Rest match = put_before(compiler->characters, tree, (Rest){margin, margin});
    return put_term_before(compiler->characters, margin, match).at_start;
}

Term regex_compile(Compiler *compiler, Str pattern, int flags) {
    if (pattern.size > LONGEST_PATTERN) {
        return compiler_fail(compiler, "a regex pattern has %zu bytes, and the limit is %d", pattern.size,
                             LONGEST_PATTERN);
    }
    uintptr_t key[] = {(uintptr_t)pattern.data, pattern.size, flags}; // patterns outlive the compilation
    Term *known = compiler_entry(compiler, &compiler->patterns, key, sizeof key);
    if (*known == MAP_ABSENT) *known = parse(compiler, pattern, flags);
    return *known;
}
