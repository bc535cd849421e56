#include "server/parsers/xml_values.h"

#include <math.h>
#include <strings.h>

#include "base/numbers.h"
#include "server/parsers/machine.h"

// Writes the string that starts the text, in double quotes. Returns the size that it had.
static size_t respell_string(Buffer *out, Str text) {
    buffer_append_char(out, '"');
    for (size_t i = 1; i < text.size; i++) {
        if (text.data[i] == text.data[0]) {
            buffer_append_char(out, '"');
            return i + 1;
        }
        bool escaped = text.data[i] == '\\' && i + 1 < text.size;
        char byte = text.data[i += escaped];
        if (byte == '"' || (escaped && byte != '\'')) buffer_append_char(out, '\\');
        buffer_append_char(out, byte);
    }
    return text.size;
}

// Likewise for whatever starts the text.
static size_t respell_first(Buffer *out, Str text) {
    if (text.data[0] == '"' || text.data[0] == '\'') return respell_string(out, text);
    static const char *const words[][2] = {{"true", "true"}, {"false", "false"}, {"none", "null"}};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        size_t size = strlen(words[i][0]);
        if (text.size < size || strncasecmp(text.data, words[i][0], size) != 0) continue;
        buffer_append(out, str_from(words[i][1]));
        return size;
    }
    buffer_append_char(out, text.data[0]);
    return 1;
}

// The chat template shows the model earlier values as Python prints them. JSON stays as it is.
static Str in_json_spelling(Arena *arena, Str text) {
    Buffer json = {0};
    while (text.size) text = str_after(text, respell_first(&json, text));
    return buffer_keep(&json, arena);
}

void write_typed_value(Buffer *out, Str text, unsigned types) {
    Arena arena = {0};
    Error ignored;
    Str spelled = in_json_spelling(&arena, str_trim(text));
    const Json *value = json_parse(&arena, spelled, &ignored);
    // Where a string is allowed, "none" is more likely that word than Python's None.
    bool is_word = (types & ONLY_STRING) && str_is(text, "none");
    bool fits = value && (type_bit(value->type) & types & ~ONLY_STRING) && !is_word &&
                (!json_is_number(value) || isfinite(value->number));
    if (fits) {
        buffer_append(out, spelled);
    } else {
        json_write_string(out, text);
    }
    arena_free(&arena);
}
