// Strings: lengths, patterns and formats.
#include "base/numbers.h"
#include "text/constraint/schema.h"

#define LEAP_YEAR "(\\d\\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
#define MONTH_AND_DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "((?!0000)\\d{4}-" MONTH_AND_DAY "|" LEAP_YEAR "-02-29)"
#define MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" MINUTE ")"
#define AMOUNT "\\d{1,6}"
#define DURATION_TIME "T(?=.)(" AMOUNT "H)?(" AMOUNT "M)?(" AMOUNT "S)?"
#define DURATION "P(" AMOUNT "W|(?=.)(" AMOUNT "Y)?(" AMOUNT "M)?(" AMOUNT "D)?(" DURATION_TIME ")?)"
#define HEX "[0-9a-fA-F]"
#define UUID(version, variant) HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(more) "(" GROUP "(:" GROUP "){0," #more "})?"
#define SHORTENED(before, after) "|(" GROUP ":){" #before "}:" GROUPS(after)
#define IPV6                                                                                                 \
    "(" GROUP "(:" GROUP "){7}|(" GROUP ":){7}:|::(ffff:)?" IPV4 "|::" GROUPS(6) SHORTENED(1, 5)             \
        SHORTENED(2, 4) SHORTENED(3, 3) SHORTENED(4, 2) SHORTENED(5, 1) SHORTENED(6, 0) ")"
#define IPV4_INTERFACE IPV4 "/(3[0-2]|[12]?\\d)"
#define IPV6_INTERFACE IPV6 "/(12[0-8]|1[01]\\d|[1-9]?\\d)"
#define BASE64(letter) "(" letter "{4})*(" letter "{2}==|" letter "{3}=)?"
#define LABEL "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*"
#define TOP_LABEL "[a-zA-Z]+(-*[a-zA-Z0-9])*"
#define HOST "(" LABEL "\\.)*" TOP_LABEL
#define ATOM "[\\w+-]+('[\\w+-]+)*" // Zod takes no other signs
#define EMAIL ATOM "(\\." ATOM ")*@(" LABEL "\\.)+[a-zA-Z]{2,}"
#define IN_URI(more) "([\\w.~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define PORT "(:(\\d{1,4}|[1-5]\\d{4}|6[0-4]\\d{3}|65[0-4]\\d\\d|655[0-2]\\d|6553[0-5]))?"
#define QUERY "(\\?" IN_URI(":@/?") "*)?(#" IN_URI(":@/?") "*)?"
#define PATH "(/" IN_URI(":@/") "*)?"
#define URI                                                                                                  \
    "([a-z][a-z0-9+.-]{0,11}://(" HOST "|" IPV4 ")" PORT PATH                                                \
    "|(mailto:|urn:|tel:|data:|file:///)" IN_URI(":@") IN_URI(":@/") "*)" QUERY

static const struct {
    const char *name, *pattern;
    int32_t longest; // or 0
} formats[] = {
    {"date", DATE, 0},
    {"time", TIME, 0},
    {"date-time", DATE "T" TIME, 0},
    {"duration", DURATION, 0},
    {"email", EMAIL, 64}, // no part of so short an address can be too long
    {"idn-email", EMAIL, 64},
    {"hostname", HOST, 63},
    {"idn-hostname", HOST, 63},
    {"ipv4", IPV4, 0},
    {"ipv6", IPV6, 0},
    {"ipvanyaddress", IPV4 "|" IPV6, 0},
    {"ipv4interface", IPV4_INTERFACE, 0},
    {"ipv6interface", IPV6_INTERFACE, 0},
    {"cidrv6", IPV6_INTERFACE, 0},
    {"ipvanyinterface", IPV4_INTERFACE "|" IPV6_INTERFACE, 0},
    {"uri", URI, 0},
    {"url", URI, 0},
    {"iri", URI, 0},
    {"uri-reference", URI "|(?!//)" IN_URI("@") "*" PATH QUERY, 0},
    {"uuid", UUID(HEX, HEX), 0},
    {"uuid1", UUID("1", "[89abAB]"), 0},
    {"uuid3", UUID("3", "[89abAB]"), 0},
    {"uuid4", UUID("4", "[89abAB]"), 0},
    {"uuid5", UUID("5", "[89abAB]"), 0},
    {"uuid6", UUID("6", "[89abAB]"), 0},
    {"uuid7", UUID("7", "[89abAB]"), 0},
    {"uuid8", UUID("8", "[89abAB]"), 0},
    {"json-pointer", "(/([^~]|~[01])*)?", 0},
    {"base64", BASE64("[a-zA-Z0-9+/]"), 0},
    {"byte", BASE64("[a-zA-Z0-9+/]"), 0},
    {"base64url", BASE64("[\\w-]"), 0},
    {"fraction", "-?(0|[1-9]\\d{0,19})(/[1-9]\\d{0,19})?", 0},
    // These say nothing about the text.
    {"password", NULL, 0},
    {"binary", NULL, 0},
    {"path", NULL, 0},
    {"file-path", NULL, 0},
    {"directory-path", NULL, 0},
};

// Zod defines its own formats by a pattern beside them.
static void apply_format(Compiler *compiler, Language *language, Str name, bool has_pattern) {
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        if (!str_is(name, formats[i].name)) continue;
        if (!formats[i].pattern) return;
        Language both = *language;
        language_restrict(compiler, &both,
                          regex_compile(compiler, str_from(formats[i].pattern), REGEX_WHOLE));
        if (formats[i].longest) both.max = MIN(both.max, formats[i].longest);
        // Zod's host counts each label and the whole, so its states are few enough only if it is cut short.
        if (has_pattern && str_is(name, "hostname"))
            both.term = term_both(compiler->characters, regex_compile(compiler, STR(".{1,63}"), REGEX_WHOLE),
                                  both.term);
        // Zod's times may have no seconds or no offset, and then are not the standard's.
        bool yields = has_pattern && str_ends_with(name, STR("time")) &&
                      language_spell(compiler, (Language){both.term, 0, UNBOUNDED}, QUOTED) == TERM_NOTHING;
        if (!yields) *language = both;
        return;
    }
    if (has_pattern) return;
    compiler_fail(compiler, "the format \"%.*s\" is not supported: remove it, or give a pattern beside it",
                  (int)MIN(name.size, 60), name.data);
}

Language schema_string(SchemaCompiler *schema, const Schemas *clauses) {
    Compiler *compiler = schema->compiler;
    SymbolRange lengths = clauses_counts(schema, clauses, "minLength", "maxLength");
    Language language = {TERM_ANYTHING, lengths.first, lengths.last};
    // A probe must take all that a validator might, and many validators ignore formats.
    int flags = schema->probing ? REGEX_SEARCH | REGEX_WIDE : REGEX_SEARCH;
    for (size_t i = 0; i < clauses->count; i++) {
        const Json *pattern = json_get(clauses->items[i], "pattern");
        if (pattern) language_restrict(compiler, &language, regex_compile(compiler, pattern->string, flags));
    }
    for (size_t i = 0; i < clauses->count && !schema->probing; i++) {
        const Json *format = json_get(clauses->items[i], "format");
        if (format) apply_format(compiler, &language, format->string, clauses_have(clauses, "pattern"));
        if (str_is(json_string(json_get(clauses->items[i], "contentEncoding")), "base64"))
            apply_format(compiler, &language, STR("base64"), false);
    }
    return language;
}
