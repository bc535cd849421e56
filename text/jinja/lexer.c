// Cuts a template into text and the tokens inside its tags, and applies the white space rules.
#include <ctype.h>
#include <errno.h>

#include "base/numbers.h"
#include "text/jinja/syntax.h"
#include "text/jinja/text.h"

// The source ends in a NUL, so looking one byte ahead is safe.
typedef struct {
    Parser *parser;
    const char *begin, *at, *end;
    const char *counted; // `line` is the line of this place
    int line;
} Lexer;

static int current_line(Lexer *lexer) {
    for (; lexer->counted < lexer->at; lexer->counted++) lexer->line += *lexer->counted == '\n';
    return lexer->line;
}

static Str span(const char *begin, const char *end) {
    return (Str){begin, (size_t)(end - begin)};
}

static void emit(Lexer *lexer, TokenKind kind, Str text, Value literal) {
    ARRAY_PUSH(&lexer->parser->tokens, (Token){kind, current_line(lexer), text, literal});
}

static bool skip(Lexer *lexer, const char *word) {
    bool found = str_starts_with(span(lexer->at, lexer->end), str_from(word));
    if (found) lexer->at += strlen(word);
    return found;
}

static void skip_space(Lexer *lexer) {
    lexer->at = text_strip(span(lexer->at, lexer->end), SIDE_LEFT, NULL).data;
}

// Skips `closing` and the white space that goes with it, if it comes next.
static bool skip_tag_end(Lexer *lexer, const char *closing) {
    bool is_block = closing[0] != '}';
    const char *start = lexer->at;
    bool strips = skip(lexer, "-"), keeps = !strips && is_block && skip(lexer, "+");
    if (!skip(lexer, closing)) {
        lexer->at = start;
        return false;
    }
    if (strips) skip_space(lexer);
    if (is_block && !keeps) skip(lexer, "\n");
    return true;
}

static void skip_tag_start(Lexer *lexer, const char *tag) {
    lexer->at = tag + 2 + (tag[2] == '-' || tag[2] == '+');
}

// Emits the text from `start` to the tag, less what the tag strips.
static void emit_text(Lexer *lexer, const char *start, const char *tag) {
    Str text = span(start, tag);
    if (tag < lexer->end && tag[2] == '-') {
        text = text_strip(text, SIDE_RIGHT, NULL);
    } else if (tag < lexer->end && tag[2] != '+' && tag[1] != '{') {
        const char *line = tag;
        while (line > start && line[-1] != '\n') line--;
        bool starts_line = line == lexer->begin || line[-1] == '\n';
        if (starts_line && text_strip(span(line, tag), SIDE_LEFT, NULL).size == 0) text = span(start, line);
    }
    if (text.size > 0) emit(lexer, TOKEN_TEXT, text, (Value){0});
}

// The next brace that one of `kinds` follows, or the end.
static const char *find_tag(const Lexer *lexer, const char *kinds) {
    const char *tag = lexer->at;
    while (tag < lexer->end && !(tag[0] == '{' && tag[1] && strchr(kinds, tag[1]))) tag++;
    return tag;
}

static int digit_value(char c) {
    return isdigit((unsigned char)c) ? c - '0' : isxdigit((unsigned char)c) ? tolower(c) - 'a' + 10 : 16;
}

static int32_t scan_character_code(Lexer *lexer, int base, int fewest, int most) {
    int64_t code = 0;
    int count = 0;
    for (; count < most && digit_value(*lexer->at) < base; count++)
        code = code * base + digit_value(*lexer->at++);
    if (count < fewest || code > 0x10ffff)
        parser_fail(lexer->parser, current_line(lexer), "a string has a bad escape");
    return code >= 0xd800 && code <= 0xdfff ? UTF8_REPLACEMENT : (int32_t)code;
}

// What follows a backslash.
static void scan_escape(Lexer *lexer, Buffer *out) {
    static const char simple[128] = {['a'] = '\a', ['b'] = '\b', ['f'] = '\f',  ['n'] = '\n', ['r'] = '\r',
                                     ['t'] = '\t', ['v'] = '\v', ['\\'] = '\\', ['"'] = '"',  ['\''] = '\''};
    unsigned char letter = (unsigned char)*lexer->at;
    if (letter >= 128) { // Jinja spells such a character as an escape, whose backslash this one escapes
        size_t size = 0;
        text_append_escape(out, text_next(span(lexer->at, lexer->end), &size));
        lexer->at += size;
    } else if (simple[letter]) {
        buffer_append_char(out, simple[letter]);
        lexer->at++;
    } else if (digit_value((char)letter) < 8) {
        utf8_append(out, scan_character_code(lexer, 8, 1, 3));
    } else if (skip(lexer, "x") || skip(lexer, "u") || skip(lexer, "U")) {
        int digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
        utf8_append(out, scan_character_code(lexer, 16, digits, digits));
    } else if (letter == 'N') {
        parser_fail(lexer->parser, current_line(lexer), "\\N escapes are not supported; use \\u");
    } else if (!skip(lexer, "\n")) {
        buffer_append_char(out, '\\');
    }
}

static Value scan_string(Lexer *lexer) {
    Parser *parser = lexer->parser;
    int line = current_line(lexer);
    buffer_truncate(&parser->scratch, 0);
    for (char quote = *lexer->at++; *lexer->at != quote;) {
        if (lexer->at == lexer->end) parser_fail(parser, line, "a string is not closed");
        if (skip(lexer, "\\")) {
            scan_escape(lexer, &parser->scratch);
        } else {
            buffer_append_char(&parser->scratch, *lexer->at++);
        }
    }
    lexer->at++;
    Str text = str_copy(&parser->jinja->arena, buffer_str(&parser->scratch));
    *map_entry(&parser->jinja->literals, text) = 0;
    return value_string(text);
}

// If `lead` bytes and then a digit come next, copies them and all further digits to the scratch buffer.
static bool scan_digits(Lexer *lexer, size_t lead, int base) {
    if (digit_value(lexer->at[lead]) >= base) return false;
    buffer_append(&lexer->parser->scratch, (Str){lexer->at, lead});
    for (lexer->at += lead; digit_value(lexer->at[*lexer->at == '_']) < base; lexer->at++) {
        if (*lexer->at != '_') buffer_append_char(&lexer->parser->scratch, *lexer->at);
    }
    return true;
}

static Value scan_number(Lexer *lexer) {
    Buffer *digits = &lexer->parser->scratch;
    buffer_truncate(digits, 0);
    int letter = lexer->at[0] == '0' ? tolower(lexer->at[1]) : 0;
    int base = letter == 'x' ? 16 : letter == 'o' ? 8 : letter == 'b' ? 2 : 10;
    bool may_be_float = base == 10 && lexer->at[-1] != '.'; // a.0.1 has two indexes
    if (base != 10) lexer->at += 2;
    bool has_digits = scan_digits(lexer, 0, base);
    if (may_be_float) {
        bool fraction = *lexer->at == '.' && scan_digits(lexer, 1, 10);
        bool exponent = tolower(*lexer->at) == 'e' &&
                        scan_digits(lexer, lexer->at[1] == '+' || lexer->at[1] == '-' ? 2 : 1, 10);
        if (fraction || exponent) return value_float(strtod(digits->data, NULL));
    }
    errno = 0;
    int64_t integer = strtoll(buffer_str(digits).data, NULL, base);
    if (errno || !has_digits)
        parser_fail(lexer->parser, current_line(lexer), "expected an integer of at most 64 bits");
    return value_integer(integer);
}

static bool skip_name(Lexer *lexer) {
    Str rest = span(lexer->at, lexer->end);
    for (size_t at = 0; at < rest.size; lexer->at = rest.data + at) {
        int32_t character = text_next(rest, &at);
        if (character != '_' && !character_is_alphanumeric(character)) break;
    }
    return lexer->at > rest.data;
}

static bool skip_symbol(Lexer *lexer) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        if (skip(lexer, pairs[i])) return true;
    }
    if (!*lexer->at || !strchr("+-*/%~()[]{}<>=.:|,", *lexer->at)) return false;
    lexer->at++;
    return true;
}

static void scan_token(Lexer *lexer) {
    const char *start = lexer->at;
    TokenKind kind = TOKEN_LITERAL;
    Value literal = {0};
    if (*start == '"' || *start == '\'') {
        literal = scan_string(lexer);
    } else if (isdigit((unsigned char)*start)) {
        literal = scan_number(lexer);
    } else if (skip_name(lexer)) {
        kind = TOKEN_NAME;
    } else if (skip_symbol(lexer)) {
        kind = TOKEN_SYMBOL;
    } else {
        int size = (int)text_offset(span(start, lexer->end), 1);
        parser_fail(lexer->parser, current_line(lexer), "unexpected character '%.*s'", size, start);
    }
    emit(lexer, kind, span(start, lexer->at), literal);
}

static void scan_tag(Lexer *lexer, const char *opening, const char *closing) {
    int line = current_line(lexer), open_braces = 0;
    emit(lexer, TOKEN_SYMBOL, str_from(opening), (Value){0});
    for (;;) {
        skip_space(lexer);
        Token end = {TOKEN_SYMBOL, current_line(lexer), .text = str_from(closing)};
        if (open_braces <= 0 && skip_tag_end(lexer, closing)) {
            ARRAY_PUSH(&lexer->parser->tokens, end);
            return;
        }
        if (lexer->at == lexer->end) parser_fail(lexer->parser, line, "%s is not closed", opening);
        open_braces += (*lexer->at == '{') - (*lexer->at == '}');
        scan_token(lexer);
    }
}

static void scan_comment(Lexer *lexer) {
    int line = current_line(lexer);
    for (; !skip_tag_end(lexer, "#}"); lexer->at++) {
        if (lexer->at == lexer->end) parser_fail(lexer->parser, line, "a comment is not closed");
    }
}

// Skips the word and the space around it, if it is all that the tag holds.
static bool skip_lone_word(Lexer *lexer, const char *word) {
    Lexer ahead = *lexer;
    skip_space(&ahead);
    if (!skip(&ahead, word)) return false;
    skip_space(&ahead);
    const char *tag_end = ahead.at;
    if (!skip_tag_end(&ahead, "%}")) return false;
    lexer->at = tag_end;
    return true;
}

static void scan_raw(Lexer *lexer) {
    int line = current_line(lexer);
    if (!skip(lexer, "%}")) skip_tag_end(lexer, "%}"); // this tag alone keeps its newline
    const char *start = lexer->at, *tag;
    do {
        tag = find_tag(lexer, "%");
        if (tag == lexer->end) parser_fail(lexer->parser, line, "raw has no endraw");
        skip_tag_start(lexer, tag);
    } while (!skip_lone_word(lexer, "endraw"));
    emit_text(lexer, start, tag);
    skip_tag_end(lexer, "%}");
}

// Every line break becomes \n, and one at the very end goes.
static Str normalise_lines(Arena *arena, Str source) {
    char *text = ARENA_NEW(arena, char, source.size + 1);
    size_t size = 0;
    for (size_t at = 0; at < source.size; at++) {
        if (at > 0 && source.data[at - 1] == '\r' && source.data[at] == '\n') continue;
        text[size++] = source.data[at] == '\r' ? '\n' : source.data[at];
    }
    if (size > 0 && text[size - 1] == '\n') text[--size] = '\0';
    return (Str){text, size};
}

void parser_scan(Parser *parser, Str source) {
    source = normalise_lines(&parser->jinja->arena, source);
    Lexer lexer = {parser, source.data, source.data, source.data + source.size, source.data, 1};
    for (;;) {
        const char *tag = find_tag(&lexer, "{%#");
        emit_text(&lexer, lexer.at, tag);
        if (tag == lexer.end) break;
        skip_tag_start(&lexer, tag);
        if (tag[1] == '#') {
            scan_comment(&lexer);
        } else if (tag[1] == '{') {
            scan_tag(&lexer, "{{", "}}");
        } else if (skip_lone_word(&lexer, "raw")) {
            scan_raw(&lexer);
        } else {
            scan_tag(&lexer, "{%", "%}");
        }
    }
    emit(&lexer, TOKEN_END, STR("the end"), (Value){0});
}
