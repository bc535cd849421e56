// The methods of strings. What they make of markup is markup too.
#include <utf8proc.h>

#include "base/numbers.h"
#include "text/jinja/builtins.h"
#include "text/jinja/text.h"

// Negative means no limit.
static uint64_t limit_of(Render *render, Value argument) {
    return (uint64_t)value_as_integer(render, value_or(argument, value_integer(-1)));
}

static Str strip(Render *render, Str text, Side side, const Str *characters) {
    size_t cost = 1 + (characters ? characters->size / BYTES_PER_STEP : 0); // of each character
    if (cost > 4) render_spend(render, cost * text.size);                   // too slow to pay for afterwards
    Str stripped = text_strip(text, side, characters);
    render_spend(render, cost * (text.size - stripped.size));
    return stripped;
}

Value string_strip(Render *render, const Call *call) {
    Value string = value_to_string(render, call->self);
    bool has_characters = value_is_given(call->at[0]);
    Str characters = has_characters ? value_as_text(render, call->at[0]) : STR("");
    return value_substring(
        string, strip(render, string.text, (Side)call->variant, has_characters ? &characters : NULL));
}

// The offset of the first match from that side, or -1.
static ptrdiff_t search(Render *render, Str text, Str needle, Side side) {
    if (side == SIDE_LEFT) return value_search(render, text, needle);
    for (size_t end = text.size; end >= needle.size; end--) {
        render_spend(render, 1 + needle.size / BYTES_PER_STEP);
        if (str_ends_with(str_slice(text, 0, end), needle)) return (ptrdiff_t)(end - needle.size);
    }
    return -1;
}

// The gap before or after the first word from that side; its size is 0 if there is none.
static Str find_space(Render *render, Str text, Side side) {
    size_t at = side == SIDE_LEFT ? 0 : text.size, limit = text.size - at;
    for (size_t before = at; at != limit; before = at) {
        render_spend(render, 1);
        if (character_is_space((side == SIDE_LEFT ? text_next : text_previous)(text, &at)))
            return str_slice(text, MIN(at, before), MAX(at, before));
    }
    return STR("");
}

static Str find_separator(Render *render, Str text, Value separator, Side side) {
    if (value_as_text(render, separator).size == 0) render_fail(render, "the separator is empty");
    ptrdiff_t at = search(render, text, separator.text, side);
    return at < 0 ? STR("") : (Str){text.data + at, separator.text.size};
}

// Returns what lies on that side of the gap, and leaves the other side in `rest`.
static Str cut(Str *rest, Str gap, Side side) {
    size_t at = (size_t)(gap.data - rest->data);
    Str before = str_slice(*rest, 0, at), after = str_after(*rest, at + gap.size);
    *rest = side == SIDE_LEFT ? after : before;
    return side == SIDE_LEFT ? before : after;
}

static Value in_text_order(Render *render, Value parts, Side side) {
    return value_slice(render, parts, value_none(), value_none(), value_integer(side == SIDE_LEFT ? 1 : -1));
}

static Value split(Render *render, const Call *call) {
    Side side = (Side)call->variant;
    bool at_spaces = !value_is_given(call->at[0]);
    Value parts = value_new(render, VALUE_LIST, 0);
    Str rest = call->self.text;
    for (uint64_t limit = limit_of(render, call->at[1]);; limit--) {
        if (at_spaces) rest = strip(render, rest, side, NULL);
        Str gap =
            at_spaces ? find_space(render, rest, side) : find_separator(render, rest, call->at[0], side);
        if (gap.size == 0 || limit == 0) break;
        value_append(render, &parts, value_substring(call->self, cut(&rest, gap, side)));
    }
    if (!at_spaces || rest.size > 0) value_append(render, &parts, value_substring(call->self, rest));
    return in_text_order(render, parts, side);
}

static Value partition(Render *render, const Call *call) {
    Side side = (Side)call->variant;
    Str rest = call->self.text, gap = find_separator(render, rest, call->at[0], side);
    if (gap.size == 0) gap = side == SIDE_LEFT ? str_after(rest, rest.size) : str_slice(rest, 0, 0);
    Value parts = value_new(render, VALUE_TUPLE, 3);
    parts.items[parts.count++] = value_substring(call->self, cut(&rest, gap, side));
    parts.items[parts.count++] = value_substring(call->self, gap);
    parts.items[parts.count++] = value_substring(call->self, rest);
    return in_text_order(render, parts, side);
}

static bool breaks_line(int32_t character) {
    return (character >= '\n' && character <= '\r') || (character >= 0x1c && character <= 0x1e) ||
           character == 0x85 || character == 0x2028 || character == 0x2029;
}

Value string_lines(Render *render, Value string, bool keep_ends) {
    Str text = value_as_text(render, string);
    render_spend(render, text.size / 2);
    Value lines = value_new(render, VALUE_LIST, 0);
    for (size_t at = 0; at < text.size;) {
        size_t begin = at, end = at;
        while (at < text.size && !breaks_line(text_next(text, &at))) end = at;
        if (str_starts_with(str_after(text, end), STR("\r\n"))) at++;
        value_append(render, &lines, value_substring(string, str_slice(text, begin, keep_ends ? at : end)));
    }
    return lines;
}

static Value split_lines(Render *render, const Call *call) {
    return string_lines(render, call->self, value_is_true(call->at[0]));
}

// The part between the start and end arguments. False if they leave none, not even an empty one.
static bool find_window(Render *render, const Call *call, Str *window) {
    Value start = call->at[1], end = call->at[2];
    *window = value_slice(render, call->self, start, end, value_none()).text;
    if (window->size > 0 || !value_is_given(start)) return true;
    if (start.integer > (int64_t)value_length(render, call->self)) return false;
    return !value_is_given(end) ||
           text_offset(call->self.text, start.integer) == text_offset(call->self.text, end.integer);
}

static bool has_affix(Render *render, Str text, Value affix, int side) {
    render_spend(render, 1 + value_as_text(render, affix).size / BYTES_PER_STEP);
    return (side == SIDE_LEFT ? str_starts_with : str_ends_with)(text, affix.text);
}

static Value match_affix(Render *render, const Call *call) {
    Str window;
    bool exists = find_window(render, call, &window), several = call->at[0].kind == VALUE_TUPLE;
    for (size_t i = 0; i < (several ? call->at[0].count : 1); i++) {
        if (has_affix(render, window, several ? call->at[0].items[i] : call->at[0], call->variant))
            return value_bool(exists);
    }
    return value_bool(false);
}

static Value remove_affix(Render *render, const Call *call) {
    Str text = call->self.text;
    size_t size = has_affix(render, text, call->at[0], call->variant) ? call->at[0].text.size : 0;
    return value_substring(call->self, call->variant == SIDE_LEFT ? str_after(text, size)
                                                                  : str_slice(text, 0, text.size - size));
}

static Value find(Render *render, const Call *call) {
    Str window, needle = value_as_text(render, call->at[0]);
    ptrdiff_t at =
        find_window(render, call, &window) ? search(render, window, needle, (Side)call->variant) : -1;
    if (at < 0) return value_integer(-1);
    Str before = str_slice(call->self.text, 0, (size_t)(window.data - call->self.text.data + at));
    return value_integer((int64_t)value_length(render, value_string(before)));
}

static Value find_or_fail(Render *render, const Call *call) {
    Value index = find(render, call);
    if (index.integer < 0) render_fail(render, "index did not find the substring");
    return index;
}

static Value count_matches(Render *render, const Call *call) {
    Str rest, needle = value_as_text(render, call->at[0]);
    if (!find_window(render, call, &rest)) return value_integer(0);
    if (needle.size == 0) return value_integer((int64_t)value_length(render, value_string(rest)) + 1);
    int64_t count = 0;
    for (ptrdiff_t at; (at = value_search(render, rest, needle)) >= 0; count++)
        rest = str_after(rest, (size_t)at + needle.size);
    return value_integer(count);
}

Value string_replace(Render *render, const Call *call) {
    Str rest = call->self.text, old = value_as_text(render, call->at[0]);
    Str replacement =
        value_as_text(render, call->self.markup ? value_escape(render, call->at[1]) : call->at[1]);
    size_t start = render->out->size;
    uint64_t limit = limit_of(render, call->at[2]);
    for (uint64_t done = 0; done < limit; done++) {
        ptrdiff_t at = value_search(render, rest, old);
        if (old.size == 0 && done > 0) at = rest.size > 0 ? (ptrdiff_t)text_offset(rest, 1) : -1;
        if (at < 0) break;
        render_put(render, str_slice(rest, 0, (size_t)at));
        render_put(render, replacement);
        rest = str_after(rest, (size_t)at + old.size);
    }
    render_put(render, rest);
    return value_take_like(render, start, call->self);
}

static Value join(Render *render, const Call *call) {
    Value separator = call->self, strings = value_list(render, call->at[0]);
    size_t start = render->out->size;
    for (size_t i = 0; i < strings.count; i++) {
        if (i > 0) render_put(render, separator.text);
        render_put(render, value_as_text(render, separator.markup ? value_escape(render, strings.items[i])
                                                                  : strings.items[i]));
    }
    return value_take_like(render, start, separator);
}

static bool is_cased(int32_t character) {
    return character_is_lower(character) || character_is_upper(character);
}

// A letter such as ß has no single capital; folding spells it out.
static void put_upper(Render *render, int32_t character, bool only_first) {
    int32_t letters[4] = {character};
    utf8proc_ssize_t count = 1;
    if (character >= 0x80 && character_is_lower(character)) {
        count = utf8proc_decompose_char(character, letters, COUNT_OF(letters), UTF8PROC_CASEFOLD, NULL);
    }
    if (count == 1) letters[0] = character;
    for (utf8proc_ssize_t i = 0; i < count; i++)
        render_put_character(render, i > 0 && only_first ? letters[i] : utf8proc_toupper(letters[i]));
}

static void put_lower(Render *render, int32_t character, int32_t previous, Str rest) {
    size_t at = 0;
    if (character == U'Σ' && is_cased(previous) && (rest.size == 0 || !is_cased(text_next(rest, &at))))
        character = U'ς';
    render_put_character(render, utf8proc_tolower(character));
    if (character == U'İ') render_put_character(render, 0x307); // it keeps its dot
}

// `previous` is negative at the start.
static bool becomes_upper(Case wanted, int32_t previous, int32_t character) {
    if (wanted == CASE_CAPITALIZE) return previous < 0;
    if (wanted == CASE_TITLE) return !is_cased(previous);
    if (wanted == CASE_TITLE_WORDS)
        return previous < 0 || character_is_space(previous) ||
               (previous > 0 && previous < 0x80 && strchr("-({[<", previous));
    return wanted == CASE_UPPER || (wanted == CASE_SWAP && character_is_lower(character));
}

Value string_change_case(Render *render, const Call *call) {
    Value string = value_to_string(render, call->self);
    Case wanted = (Case)call->variant;
    size_t start = render->out->size;
    int32_t previous = -1;
    for (size_t at = 0; at < string.text.size;) {
        int32_t character = text_next(string.text, &at);
        if (becomes_upper(wanted, previous, character)) {
            put_upper(render, character, wanted == CASE_CAPITALIZE || wanted == CASE_TITLE);
        } else {
            put_lower(render, character, previous, str_after(string.text, at));
        }
        previous = character;
    }
    if (wanted == CASE_TITLE_WORDS) string.markup = false;
    return value_take_like(render, start, string);
}

Value string_has_case(Render *render, const Call *call) {
    Str text = value_to_string(render, call->self).text;
    render_spend(render, text.size);
    bool seen = false;
    for (size_t at = 0; at < text.size;) {
        int32_t character = text_next(text, &at);
        if (!is_cased(character)) continue;
        if (character_is_upper(character) != (call->variant == CASE_UPPER)) return value_bool(false);
        seen = true;
    }
    return value_bool(seen);
}

enum { CLASS_SPACE, CLASS_LETTER, CLASS_DIGIT, CLASS_ALPHANUMERIC, CLASS_ASCII, CLASS_PRINTABLE };

static bool is_ascii(int32_t character) {
    return character < 0x80;
}

static Value all_in_class(Render *render, const Call *call) {
    static bool (*const classes[])(int32_t) = {
        [CLASS_SPACE] = character_is_space, [CLASS_LETTER] = character_is_letter,
        [CLASS_DIGIT] = character_is_digit, [CLASS_ALPHANUMERIC] = character_is_alphanumeric,
        [CLASS_ASCII] = is_ascii,           [CLASS_PRINTABLE] = character_is_printable};
    Str text = call->self.text;
    for (size_t at = 0; at < text.size;) {
        render_spend(render, 1);
        if (!classes[call->variant](text_next(text, &at))) return value_bool(false);
    }
    return value_bool(text.size > 0 || call->variant >= CLASS_ASCII);
}

static int64_t padding_for(Render *render, Value string, int64_t width) {
    return MAX(width, 0) - (int64_t)value_length(render, string);
}

Value string_pad(Render *render, const Call *call) {
    Value string = value_to_string(render, call->self), fill = value_or(call->at[1], value_string(STR(" ")));
    if (utf8_length(value_as_text(render, fill)) != 1)
        render_fail(render, "padding is made of one character");
    int64_t width = value_as_integer(render, value_or(call->at[0], value_integer(80)));
    int64_t padding = padding_for(render, string, width);
    if (padding <= 0) return string;
    int64_t before = call->variant == SIDE_BOTH   ? padding / 2 + (padding & width & 1)
                     : call->variant == SIDE_LEFT ? padding
                                                  : 0;
    size_t start = render->out->size;
    render_put_repeated(render, fill.text, before);
    render_put(render, string.text);
    render_put_repeated(render, fill.text, padding - before);
    return value_take_like(render, start, string);
}

static Value fill_with_zeros(Render *render, const Call *call) {
    Str text = call->self.text;
    size_t start = render->out->size,
           sign = str_starts_with(text, STR("-")) || str_starts_with(text, STR("+"));
    render_put(render, str_slice(text, 0, sign));
    render_put_repeated(render, STR("0"),
                        padding_for(render, call->self, value_as_integer(render, call->at[0])));
    render_put(render, str_after(text, sign));
    return value_take_like(render, start, call->self);
}

static Value format(Render *render, const Call *call) {
    return value_format_braces(render, call->self, call->arguments.positional, call->arguments.keywords);
}

static Value format_map(Render *render, const Call *call) {
    return value_format_braces(render, call->self, value_new(render, VALUE_TUPLE, 0), call->at[0]);
}

const Builtin string_methods[] = {
    {"strip", string_strip, "chars?", SIDE_BOTH},
    {"lstrip", string_strip, "chars?", SIDE_LEFT},
    {"rstrip", string_strip, "chars?", SIDE_RIGHT},
    {"split", split, "sep? maxsplit?", SIDE_LEFT},
    {"rsplit", split, "sep? maxsplit?", SIDE_RIGHT},
    {"splitlines", split_lines, "keepends?", 0},
    {"partition", partition, "sep", SIDE_LEFT},
    {"rpartition", partition, "sep", SIDE_RIGHT},
    {"startswith", match_affix, "prefix start? end?", SIDE_LEFT},
    {"endswith", match_affix, "suffix start? end?", SIDE_RIGHT},
    {"removeprefix", remove_affix, "prefix", SIDE_LEFT},
    {"removesuffix", remove_affix, "suffix", SIDE_RIGHT},
    {"find", find, "sub start? end?", SIDE_LEFT},
    {"rfind", find, "sub start? end?", SIDE_RIGHT},
    {"index", find_or_fail, "sub start? end?", SIDE_LEFT},
    {"rindex", find_or_fail, "sub start? end?", SIDE_RIGHT},
    {"count", count_matches, "sub start? end?", 0},
    {"replace", string_replace, "old new count?", 0},
    {"join", join, "iterable", 0},
    {"format", format, "*", 0},
    {"format_map", format_map, "mapping", 0},
    {"lower", string_change_case, "", CASE_LOWER},
    {"upper", string_change_case, "", CASE_UPPER},
    {"capitalize", string_change_case, "", CASE_CAPITALIZE},
    {"title", string_change_case, "", CASE_TITLE},
    {"swapcase", string_change_case, "", CASE_SWAP},
    {"islower", string_has_case, "", CASE_LOWER},
    {"isupper", string_has_case, "", CASE_UPPER},
    {"isspace", all_in_class, "", CLASS_SPACE},
    {"isalpha", all_in_class, "", CLASS_LETTER},
    {"isdigit", all_in_class, "", CLASS_DIGIT},
    {"isdecimal", all_in_class, "", CLASS_DIGIT},
    {"isnumeric", all_in_class, "", CLASS_DIGIT},
    {"isalnum", all_in_class, "", CLASS_ALPHANUMERIC},
    {"isascii", all_in_class, "", CLASS_ASCII},
    {"isprintable", all_in_class, "", CLASS_PRINTABLE},
    {"center", string_pad, "width fillchar?", SIDE_BOTH},
    {"ljust", string_pad, "width fillchar?", SIDE_RIGHT},
    {"rjust", string_pad, "width fillchar?", SIDE_LEFT},
    {"zfill", fill_with_zeros, "width", 0},
    {0},
};
