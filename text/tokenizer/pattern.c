// Translates patterns for PCRE2, with the classes spelled out as Oniguruma has them, and runs them.
#include "text/tokenizer/pattern.h"

#include <ctype.h>

#include "base/numbers.h"
#include "text/tokenizer/unicode.h"

enum { LARGEST_STACK = 256 << 20, STEPS_FOR_ANY_TEXT = 10000000, STEPS_PER_BYTE = 16 };

typedef struct {
    Str rest; // of the source
    bool in_class;
    Buffer out;
} Translation;

static char peek(const Translation *translation, size_t offset) {
    return offset < translation->rest.size ? translation->rest.data[offset] : '\0';
}

static void skip(Translation *translation, size_t size) {
    translation->rest = str_after(translation->rest, size);
}

// `category` is a general category such as "L" or "Lu", or empty for white space.
static bool write_class(Translation *translation, Str category, bool negated, size_t source_size) {
    if (negated && translation->in_class) return false;
    Buffer *out = &translation->out;
    if (!translation->in_class) buffer_append(out, negated ? STR("[^") : STR("["));
    if (category.size) {
        unicode_write_category(category, out);
    } else {
        unicode_write_spaces(out);
    }
    if (!translation->in_class) buffer_append_char(out, ']');
    skip(translation, source_size);
    return true;
}

static bool copy(Translation *translation, size_t size) {
    buffer_append(&translation->out, str_slice(translation->rest, 0, size));
    skip(translation, size);
    return true;
}

static bool translate_escape(Translation *translation) {
    unsigned char letter = (unsigned char)peek(translation, 1);
    bool negated = isupper(letter);
    switch (tolower(letter)) {
    case 's':
        return write_class(translation, STR(""), negated, 2);
    case 'd':
        return write_class(translation, STR("Nd"), negated, 2);
    case 'p': {
        size_t close = peek(translation, 4) == '}' ? 4 : 5;
        if (peek(translation, 2) != '{' || peek(translation, close) != '}') return false;
        Str category = str_slice(translation->rest, 3, close);
        return strchr("LMNPSZ", category.data[0]) && write_class(translation, category, negated, close + 1);
    }
    default:
        return letter && (!isalnum(letter) || strchr("fnrtx", letter)) && copy(translation, 2);
    }
}

static bool translate_next(Translation *translation) {
    char c = peek(translation, 0), next = peek(translation, 1);
    if (c == '\\') return translate_escape(translation);
    if (translation->in_class) {
        if (c == '[' || (c == '&' && next == '&')) return false; // operations on sets
        translation->in_class = c != ']';
    } else if (c == '[') {
        translation->in_class = true;
        size_t opening = next == '^' ? 2 : 1;
        return copy(translation, opening + (peek(translation, opening) == ']'));
    } else if (c == '(' && next == '*') {
        return false; // PCRE2's verbs, with which a match can be empty after all
    } else if (c == '(' && next == '?') {
        bool ignores_case = peek(translation, 2) == 'i' && peek(translation, 3) == ':';
        if (!ignores_case && !strchr(":=!<>", peek(translation, 2))) return false;
    } else if (c == '{') {
        size_t close = 1;
        while (isdigit((unsigned char)peek(translation, close)) || peek(translation, close) == ',') close++;
        // The engines disagree on {,n} and {n,m}+.
        if (next == ',' || (peek(translation, close) == '}' && peek(translation, close + 1) == '+'))
            return false;
    }
    return copy(translation, 1);
}

static bool report(int code, const char *context, Error *error) {
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(code, reason, sizeof reason);
    return error_set(error, "%s: %s", context, (const char *)reason);
}

static Pattern *compile(Str source, uint32_t options, Error *error) {
    int code;
    size_t offset;
    Pattern *pattern =
        pcre2_compile((PCRE2_SPTR)source.data, source.size, options | PCRE2_UTF, &code, &offset, NULL);
    if (!pattern) {
        report(code, "bad pattern", error);
        return NULL;
    }
    uint32_t matches_empty;
    pcre2_pattern_info(pattern, PCRE2_INFO_MATCHEMPTY, &matches_empty);
    if (matches_empty) {
        error_set(error, "a pattern that can match empty text is not supported");
        pcre2_code_free(pattern);
        return NULL;
    }
    pcre2_jit_compile(pattern, PCRE2_JIT_COMPLETE); // where it cannot, pcre2_match interprets
    return pattern;
}

Pattern *pattern_compile(Str source, Error *error) {
    Translation translation = {.rest = source};
    bool ok = true;
    while (ok && translation.rest.size) ok = translate_next(&translation);
    Pattern *pattern = ok ? compile(buffer_str(&translation.out), PCRE2_MULTILINE, error) : NULL;
    if (!ok) error_set(error, "pattern syntax is not supported at \"%.*s\"", STR_ARGS(translation.rest));
    buffer_free(&translation.out);
    return pattern;
}

Pattern *pattern_literal(Str text, Error *error) {
    return compile(text, PCRE2_LITERAL, error);
}

Matcher matcher_start(size_t text_size) {
    Matcher matcher = {.match = pcre2_match_data_create(1, NULL),
                       .context = pcre2_match_context_create(NULL)};
    if (!matcher.match || !matcher.context) die("out of memory: cannot start matching");
    size_t steps = STEPS_FOR_ANY_TEXT + STEPS_PER_BYTE * text_size;
    pcre2_set_match_limit(matcher.context, (uint32_t)MIN(steps, UINT32_MAX));
    return matcher;
}

bool matcher_find(Matcher *matcher, const Pattern *pattern, Str text, size_t from, TextRange *found) {
    if (matcher->failure) return false;
    int code = pcre2_match(pattern, (PCRE2_SPTR)text.data, text.size, from, PCRE2_NO_UTF_CHECK,
                           matcher->match, matcher->context);
    if (code >= 0) {
        const size_t *offsets = pcre2_get_ovector_pointer(matcher->match);
        *found = (TextRange){offsets[0], offsets[1]};
        return true;
    }
    // Only a repeated group outgrows the default stack, so few texts pay for mapping a larger one.
    if (code == PCRE2_ERROR_JIT_STACKLIMIT && !matcher->stack) {
        matcher->stack = pcre2_jit_stack_create(1 << 20, LARGEST_STACK, NULL);
        pcre2_jit_stack_assign(matcher->context, NULL, matcher->stack);
        if (matcher->stack) return matcher_find(matcher, pattern, text, from, found);
    }
    if (code != PCRE2_ERROR_NOMATCH) matcher->failure = code;
    return false;
}

bool matcher_finish(Matcher *matcher, Error *error) {
    pcre2_match_data_free(matcher->match);
    pcre2_match_context_free(matcher->context);
    pcre2_jit_stack_free(matcher->stack);
    return !matcher->failure ||
           report(matcher->failure, "the tokenizer's pattern cannot split this text", error);
}
