// Numbers. Bounds are compared digit by digit, so they hold exactly. The count of digits is bounded, so
// that every number ends, and an exponent follows only a single leading digit, as programs print it.
#include <math.h>
#include <stdio.h>

#include "base/numbers.h"
#include "text/constraint/schema.h"

enum { LARGEST_MULTIPLE = 1000, MOST_PLACES = 9 };

#define WHOLE "(0|[1-9]\\d{0,19})"
#define DECIMAL WHOLE "(\\.\\d{1,20})?"
#define SCIENTIFIC "[1-9](\\.\\d{1,16})?[eE](-\\d{1,3}|\\+?(\\d\\d?|[0-2]\\d\\d|30[0-7]))"

// Inclusive. A long double holds every double and every 64-bit integer.
typedef struct {
    long double low, high;
} Interval;

static Term regex(Compiler *compiler, const char *pattern) {
    return regex_compile(compiler, str_from(pattern), REGEX_WHOLE);
}

// Among decimals without a sign, an exponent or leading zeros: those from `bound` on, or above it.
static Term decimals_from(Compiler *compiler, Str bound, bool above) {
    Terms *terms = compiler->characters;
    ptrdiff_t point = str_find(bound, STR("."));
    int32_t whole = point < 0 ? (int32_t)bound.size : (int32_t)point;
    while (point >= 0 && bound.data[bound.size - 1] == '0') bound.size--;
    if (bound.data[bound.size - 1] == '.') bound.size--;

    Term sorts_later = above ? regex(compiler, "[0.]*[1-9][0-9.]*") : TERM_ANYTHING;
    for (size_t i = bound.size; i--;) {
        int digit = (uint8_t)bound.data[i];
        Term greater =
            digit == '.' ? TERM_NOTHING : term_then(terms, term_range(terms, digit + 1, '9'), TERM_ANYTHING);
        sorts_later =
            term_either(terms, greater, term_then(terms, term_range(terms, digit, digit), sorts_later));
    }
    Term digit = term_range(terms, '0', '9'), digits = term_repeat(terms, digit, whole, whole);
    Term as_long = term_then(terms, digits, regex(compiler, "(\\.\\d*)?"));
    return term_either(terms, SEQUENCE(terms, digits, digit, TERM_ANYTHING),
                       term_both(terms, as_long, sorts_later));
}

static Term exponents_from(Compiler *compiler, long bound) {
    Terms *terms = compiler->characters;
    Str digits = str_from(str_format(&compiler->arena, "%ld", labs(bound)));
    Term beyond = term_both(terms, regex(compiler, "[1-9]\\d*"), decimals_from(compiler, digits, bound <= 0));
    if (bound > 0) return term_then(terms, regex(compiler, "[eE]\\+?0*"), beyond);
    return term_both(terms, regex(compiler, "[eE][+-]?\\d+"),
                     term_not(terms, term_then(terms, regex(compiler, "[eE]-0*"), beyond)));
}

// Among numbers without a sign: those from `bound` on, or above it. Reading rounds monotonically, so the
// shortest digits that read back as the bound can stand for it.
static Term magnitudes_from(Compiler *compiler, long double bound, bool above) {
    Terms *terms = compiler->characters;
    if (isinf(bound)) return TERM_NOTHING;
    if (bound == 0)
        return above ? term_then(terms, regex(compiler, "[0.]*[1-9]"), TERM_ANYTHING) : TERM_ANYTHING;
    char scientific[40];
    int precision = 0;
    do {
        snprintf(scientific, sizeof scientific, "%.*Le", precision, bound);
    } while (strtod(scientific, NULL) != bound && precision++ < 20);
    Str mantissa = {scientific, strcspn(scientific, "e")};
    long exponent = strtol(scientific + mantissa.size + 1, NULL, 10);
    // Every digit before the point is exact, since readers do not round integers.
    Str decimal = str_from(str_format(&compiler->arena, "%.*Lf", (int)MAX(precision - exponent, 0), bound));

    Term unscaled = regex(compiler, "[0-9.]+");
    Term plain = term_both(terms, unscaled, decimals_from(compiler, decimal, above));
    Term same_exponent =
        term_then(terms, term_both(terms, unscaled, decimals_from(compiler, mantissa, above)),
                  exponents_from(compiler, exponent));
    Term greater_exponent = term_then(terms, unscaled, exponents_from(compiler, exponent + 1));
    return term_either(terms, plain, term_either(terms, same_exponent, greater_exponent));
}

static Term magnitudes_within(Compiler *compiler, Term syntax, long double low, long double high) {
    Terms *terms = compiler->characters;
    if (high < MAX(low, 0)) return TERM_NOTHING;
    Term within = term_both(terms, magnitudes_from(compiler, MAX(low, 0), false),
                            term_not(terms, magnitudes_from(compiler, high, true)));
    return term_both(terms, syntax, within);
}

// A multipleOf in decimal: 0.25 has the digits 25 and two places, and 3600 the digits 360 and one zero. No
// digits if it is past the limits.
typedef struct {
    int32_t digits, places, zeros;
} Factor;

static Factor factor_of(double number) {
    int32_t zeros = 0;
    for (; zeros < MOST_PLACES && number > LARGEST_MULTIPLE && fmod(number, 10) == 0; zeros++) number /= 10;
    for (int32_t places = 0; places <= MOST_PLACES; places++) {
        double scale = pow(10, places), digits = round(number * scale);
        if (digits >= 1 && digits <= LARGEST_MULTIPLE && digits / scale == number)
            return (Factor){(int32_t)digits, places, zeros};
    }
    return (Factor){0};
}

// The rules come in stages: before the point, and then after each count of places. A stage has one rule for
// each remainder that the digits so far may leave.
static Term remainder_body(Terms *terms, Factor factor, Term first, int32_t stage, int32_t remainder) {
    Term here = first + stage * factor.digits, onward = here + factor.digits;
    if (stage > factor.places) return term_then(terms, term_range(terms, '0', '0'), here + remainder);
    Term body = !stage && factor.places ? term_then(terms, term_range(terms, '.', '.'), onward + remainder)
                                        : TERM_NOTHING;
    for (int digit = 0; digit <= 9; digit++) {
        Term next = (stage ? onward : here) + (remainder * 10 + digit) % factor.digits;
        body = term_either(terms, term_then(terms, term_range(terms, '0' + digit, '0' + digit), next), body);
    }
    return body;
}

static Term multiples_of(Compiler *compiler, Factor factor) {
    Terms *terms = compiler->characters;
    Term *known = compiler_entry(compiler, &compiler->multiples, &factor, sizeof factor);
    if (*known != MAP_ABSENT) return *known;
    Term first = (Term)terms->nodes.count;
    int32_t stages = factor.places ? factor.places + 2 : 1;
    for (int32_t stage = 0; stage < stages; stage++) {
        int64_t padding = llround(pow(10, factor.places - MAX(stage - 1, 0))); // for the places left out
        for (int32_t remainder = 0; remainder < factor.digits; remainder++)
            term_rule(terms, remainder * padding % factor.digits == 0);
    }
    for (int32_t i = 0; i < stages * factor.digits; i++)
        term_define(terms, first + i,
                    remainder_body(terms, factor, first, i / factor.digits, i % factor.digits));
    Term zero = term_range(terms, '0', '0'), zeros = term_repeat(terms, zero, factor.zeros, factor.zeros);
    return *known = term_either(terms, zero, term_then(terms, first, zeros));
}

// The least number that a lower bound allows. `sign` is -1 for an upper bound, which is mirrored.
static long double least_allowed(const Json *bound, int sign, bool exclusive, bool integers_only) {
    if (!json_is_number(bound)) return -INFINITY;
    long double value = sign * (bound->type == JSON_INTEGER ? (long double)bound->integer : bound->number);
    if (isinf(value)) return value;
    if (bound->type == JSON_FLOAT && fabsl(value) >= 0x1p63L && fabsl(value) < 1e20L) {
        return nextafter((double)value, INFINITY); // it may be an integer that parsing rounded
    }
    if (integers_only) return exclusive ? floorl(value) + 1 : ceill(value);
    double nearest = (double)value;
    return nearest < value || (exclusive && nearest == value) ? nextafter(nearest, INFINITY) : nearest;
}

static long double tightest(const Schemas *clauses, const char *inclusive, const char *exclusive, int sign,
                            bool integers_only) {
    long double least = -INFINITY;
    for (size_t i = 0; i < clauses->count; i++) {
        const Json *strict = json_get(clauses->items[i], exclusive);
        least = fmaxl(least, least_allowed(json_get(clauses->items[i], inclusive), sign, json_is_true(strict),
                                           integers_only));
        least = fmaxl(least, least_allowed(strict, sign, true, integers_only));
    }
    return sign * least;
}

Term schema_number(SchemaCompiler *schema, const Schemas *clauses, bool integers_only) {
    Compiler *compiler = schema->compiler;
    Terms *terms = compiler->characters;
    Term syntax = regex(compiler, integers_only ? WHOLE : DECIMAL "|" SCIENTIFIC);
    for (size_t i = 0; i < clauses->count && !compiler->failed; i++) {
        const Json *given = json_get(clauses->items[i], "multipleOf");
        if (!given) continue;
        Factor factor = factor_of(given->number);
        if (!factor.digits) {
            return compiler_fail(compiler,
                                 "multipleOf is %g; it must be a whole number from 1 to %d, multiplied or "
                                 "divided by 10 at most %d times",
                                 given->number, LARGEST_MULTIPLE, MOST_PLACES);
        }
        integers_only |= !factor.places;
        syntax = term_both(terms, syntax, multiples_of(compiler, factor));
    }
    Interval bounds = {tightest(clauses, "minimum", "exclusiveMinimum", 1, integers_only),
                       tightest(clauses, "maximum", "exclusiveMaximum", -1, integers_only)};
    Term positive = magnitudes_within(compiler, syntax, bounds.low, bounds.high);
    Term negative =
        bounds.low < 0 ? magnitudes_within(compiler, syntax, -bounds.high, -bounds.low) : TERM_NOTHING;
    Term numbers = term_either(terms, term_then(terms, term_range(terms, '-', '-'), negative), positive);
    return language_spell(compiler, (Language){numbers, 0, UNBOUNDED}, BARE);
}
