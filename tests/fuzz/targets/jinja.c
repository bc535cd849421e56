// The input is a template. It renders whole characters or nothing, and the same each time.
#include "text/jinja/jinja.h"

#include "base/utf8.h"
#include "tests/fuzz/fuzz.h"

static const char variables[] =
    "{\"messages\": [{\"role\": \"user\", \"content\": \" Hé 中😀\\n\"}, {\"role\": \"assistant\"}],"
    "\"s\": \"aß İ,\\u0000\\r\\n\", \"l\": [3, 1.5, 2], \"d\": {\"b\": [null], \"a\": true}, \"n\": 7}";

static void run(Arena *arena, Str input) {
    Error error;
    Jinja *jinja = jinja_parse(input, &error);
    if (!jinja) {
        fuzz_check_error(&error);
        return;
    }
    const Json *values = fuzz_json(arena, str_from(variables));
    Buffer out = {0};
    if (jinja_render(jinja, values, 0, &out, &error)) {
        size_t size = out.size;
        INVARIANT(utf8_is_valid(buffer_str(&out)) && jinja_render(jinja, values, 0, &out, &error));
        Str both = buffer_str(&out);
        INVARIANT(str_equal(str_slice(both, 0, size), str_after(both, size)));
    } else {
        INVARIANT(out.size == 0);
        fuzz_check_error(&error);
    }
    buffer_free(&out);
    jinja_free(jinja);
}

const FuzzTarget fuzz_target = {"jinja", run, 5000};
