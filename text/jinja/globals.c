// The functions that a template can call by name.
#include "text/jinja/builtins.h"
#include "text/jinja/text.h"

enum { MAX_RANGE = 100000 }; // the sandbox's

static Value make_range(Render *render, const Call *call) {
    bool has_start = call->at[1].kind != VALUE_ABSENT;
    int64_t start = has_start ? value_as_integer(render, call->at[0]) : 0;
    int64_t stop = value_as_integer(render, call->at[has_start]);
    int64_t step = value_as_integer(render, value_or(call->at[2], value_integer(1)));
    if (step == 0) render_fail(render, "a range's step cannot be zero");
    // Unsigned, so that the distance cannot overflow.
    uint64_t distance = step > 0 ? (uint64_t)stop - (uint64_t)start : (uint64_t)start - (uint64_t)stop;
    uint64_t stride = step > 0 ? (uint64_t)step : -(uint64_t)step;
    uint64_t count = (step > 0 ? start < stop : start > stop) ? (distance - 1) / stride + 1 : 0;
    if (count > MAX_RANGE) render_fail(render, "a range of more than %d items", MAX_RANGE);
    Value range = value_new(render, VALUE_RANGE, count);
    for (uint64_t next = (uint64_t)start; range.count < count; next += (uint64_t)step)
        range.items[range.count++] = value_integer((int64_t)next);
    return range;
}

static Value dict_from_pairs(Render *render, Value iterable) {
    value_require_defined(render, iterable);
    Value pairs = value_list(render, iterable), dict = value_new(render, VALUE_DICT, pairs.count);
    for (size_t i = 0; i < pairs.count; i++) {
        Value pair = value_list(render, pairs.items[i]);
        if (pair.count != 2) render_fail(render, "a dict is made of pairs, not of %zu items", pair.count);
        dict_put(render, &dict, pair.items[0], pair.items[1]);
    }
    return dict;
}

static Value make_dict(Render *render, const Call *call) {
    Value positional = call->arguments.positional, base = {.kind = VALUE_DICT};
    if (positional.count > 1)
        render_fail(render, "a dict or a namespace takes at most one argument without a name");
    if (positional.count == 1) base = positional.items[0];
    Value dict = dict_merge(render, base.kind == VALUE_DICT ? base : dict_from_pairs(render, base),
                            call->arguments.keywords);
    return call->variant == VALUE_DICT ? dict : value_object(render, VALUE_NAMESPACE, dict);
}

static Value make_cycler(Render *render, const Call *call) {
    if (call->arguments.positional.count == 0) render_fail(render, "cycler needs an argument");
    return value_object(render, VALUE_CYCLER, call->arguments.positional);
}

static Value next_separator(Render *render, const Call *call) {
    (void)render;
    Object *joiner = call->self.object;
    return joiner->position++ ? joiner->contents : value_string(STR(""));
}

static Value make_joiner(Render *render, const Call *call) {
    static const Builtin joiner = {"joiner", next_separator, "", 0};
    return builtin_bind(render, &joiner,
                        value_object(render, VALUE_CYCLER, value_or(call->at[0], value_string(STR(", ")))));
}

static Value raise_exception(Render *render, const Call *call) {
    error_set(render->error, "%.*s", STR_ARGS(value_to_string(render, call->at[0]).text));
    longjmp(render->failed, 1);
}

// One conversion at a time, since Python has its own %f, and no zone to print.
static Value strftime_now(Render *render, const Call *call) {
    Str format = value_as_text(render, call->at[0]);
    render_spend(render, format.size);
    struct tm now;
    if (!localtime_r(&render->now, &now)) render_fail(render, "the time is out of range");
    size_t start = render->out->size;
    for (size_t at = 0; at < format.size;) {
        char conversion[8] = {0}, text[128];
        memcpy(conversion, format.data + at, MIN(format.size - at, sizeof conversion - 2));
        size_t letter = 1 + strspn(conversion + 1, "-_0^#EO123456789");
        if (conversion[0] != '%' || conversion[letter] <= 0) {
            render_put_character(render, text_next(format, &at));
            continue;
        }
        conversion[letter + 1] = '\0';
        at += letter + 1;
        if (strchr("zZ", conversion[letter])) continue;
        render_put(render, conversion[letter] == 'f'
                               ? STR("000000")
                               : (Str){text, strftime(text, sizeof text, conversion, &now)});
    }
    return value_take_output(render, start);
}

const Builtin builtin_globals[] = {
    {"range", make_range, "start stop? step?", 0},
    {"dict", make_dict, "*", VALUE_DICT},
    {"namespace", make_dict, "*", VALUE_NAMESPACE},
    {"cycler", make_cycler, "*", 0},
    {"joiner", make_joiner, "sep?", 0},
    {"raise_exception", raise_exception, "message", 0},
    {"strftime_now", strftime_now, "format", 0},
    {0},
};
