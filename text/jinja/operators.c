// Comparison and arithmetic, by Python's rules. Integers have 64 bits, and overflow is an error.
#include <math.h>

#include "base/numbers.h"
#include "text/jinja/value.h"

// Of two that have the same count.
static bool contents_equal(Render *render, Value a, Value b) {
    render_descend(render);
    bool equal = true;
    for (size_t i = 0; equal && i < a.count; i++) {
        if (a.kind == VALUE_DICT) {
            const Value *other = dict_find(render, b, a.items[2 * i]);
            equal = other && value_equal(render, a.items[2 * i + 1], *other);
        } else if (a.kind == VALUE_KEYS || a.kind == VALUE_ITEMS) {
            equal = value_is_true(value_operate(render, OPERATOR_IN, a.items[i], b));
        } else {
            equal = value_equal(render, a.items[i], b.items[i]);
        }
    }
    render_ascend(render);
    return equal;
}

bool value_equal(Render *render, Value a, Value b) {
    render_spend(render, 1);
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING) {
        if (a.text.size == b.text.size) render_spend(render, a.text.size / BYTES_PER_STEP);
        return str_equal(a.text, b.text);
    }
    if (value_is_whole(a) && value_is_whole(b)) return a.integer == b.integer;
    if (value_is_number(a) && value_is_number(b))
        return value_as_number(render, a) == value_as_number(render, b);
    if (a.kind != b.kind) return false;
    if (value_has_count(a)) return a.count == b.count && contents_equal(render, a, b);
    return a.kind < VALUE_GENERATOR || a.object == b.object;
}

static void __attribute__((noreturn)) refuse_pair(Render *render, const char *verb, Value a, Value b) {
    value_require_defined(render, a);
    value_require_defined(render, b);
    render_fail(render, "cannot %s %s and %s", verb, value_type_name(a), value_type_name(b));
}

static bool are_like_sequences(Value a, Value b) {
    return a.kind == b.kind && a.kind >= VALUE_STRING && a.kind <= VALUE_TUPLE;
}

bool value_less(Render *render, Value a, Value b) {
    render_spend(render, 1);
    if (value_is_whole(a) && value_is_whole(b)) return a.integer < b.integer;
    if (value_is_number(a) && value_is_number(b))
        return value_as_number(render, a) < value_as_number(render, b);
    if (!are_like_sequences(a, b)) refuse_pair(render, "compare", a, b);
    if (a.kind == VALUE_STRING) { // UTF-8 sorts as its code points do
        size_t size = MIN(a.text.size, b.text.size);
        render_spend(render, size / BYTES_PER_STEP);
        int order = size ? memcmp(a.text.data, b.text.data, size) : 0;
        return order ? order < 0 : a.text.size < b.text.size;
    }
    size_t common = MIN(a.count, b.count), same = 0;
    while (same < common && value_equal(render, a.items[same], b.items[same])) same++;
    render_descend(render);
    bool less = same < common ? value_less(render, a.items[same], b.items[same]) : a.count < b.count;
    render_ascend(render);
    return less;
}

// Sorts `count` indexes into `keys`, with as many again as spare space.
static void merge_sort(Render *render, const Value *keys, bool reverse, size_t *order, size_t *spare,
                       size_t count) {
    if (count < 2) return;
    size_t half = count / 2;
    merge_sort(render, keys, reverse, order, spare, half);
    merge_sort(render, keys, reverse, order + half, spare, count - half);
    memcpy(spare, order, half * sizeof *order);
    for (size_t left = 0, right = half; left < half;) {
        bool take_right =
            right < count && (reverse ? value_less(render, keys[spare[left]], keys[order[right]])
                                      : value_less(render, keys[order[right]], keys[spare[left]]));
        size_t place = left + right - half;
        order[place] = take_right ? order[right++] : spare[left++];
    }
}

Value value_sort(Render *render, Value items, Value keys, bool reverse) {
    size_t *order = render_allocate(render, 2 * items.count, sizeof *order);
    for (size_t i = 0; i < items.count; i++) order[i] = i;
    merge_sort(render, keys.items, reverse, order, order + items.count, items.count);
    Value sorted = value_new(render, VALUE_LIST, items.count);
    for (size_t i = 0; i < items.count; i++) sorted.items[sorted.count++] = items.items[order[i]];
    return sorted;
}

void value_require_hashable(Render *render, Value key) {
    if (key.kind == VALUE_LIST || key.kind == VALUE_DICT) value_refuse(render, key, "a key");
}

ptrdiff_t value_search(Render *render, Str text, Str needle) {
    ptrdiff_t found = str_find(text, needle);
    render_spend(render, 1 + (found < 0 ? text.size : (size_t)found + needle.size) / BYTES_PER_STEP);
    return found;
}

static bool contains(Render *render, Value container, Value item) {
    if (container.kind == VALUE_STRING)
        return value_search(render, container.text, value_as_text(render, item)) >= 0;
    if (container.kind == VALUE_DICT) {
        value_require_hashable(render, item);
        return dict_find(render, container, item) != NULL;
    }
    Value list = value_list(render, container);
    for (size_t i = 0; i < list.count; i++) {
        if (!value_equal(render, list.items[i], item)) continue;
        if (container.kind == VALUE_GENERATOR) container.object->position -= list.count - i - 1;
        return true;
    }
    return false;
}

// Returns whether it overflowed, as the built-in functions do.
static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent > 0; exponent /= 2) {
        if (exponent % 2 && __builtin_mul_overflow(*result, base, result)) return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
    }
    return false;
}

static int64_t calculate_integers(Render *render, Operator operation, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflow = false;
    if (operation == OPERATOR_ADD) {
        overflow = __builtin_add_overflow(a, b, &result);
    } else if (operation == OPERATOR_SUBTRACT) {
        overflow = __builtin_sub_overflow(a, b, &result);
    } else if (operation == OPERATOR_MULTIPLY) {
        overflow = __builtin_mul_overflow(a, b, &result);
    } else if (operation == OPERATOR_POWER) {
        overflow = power_overflows(a, b, &result);
    } else if (b == -1) { // the smallest integer divided by it would trap
        overflow = operation == OPERATOR_FLOOR_DIVIDE && __builtin_mul_overflow(a, b, &result);
    } else {
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        result = operation == OPERATOR_MODULO ? a % b + rounded_up * b : a / b - rounded_up;
    }
    if (overflow) render_fail(render, "the result does not fit an integer of 64 bits");
    return result;
}

static double calculate_floats(Operator operation, double a, double b) {
    if (operation == OPERATOR_ADD) return a + b;
    if (operation == OPERATOR_SUBTRACT) return a - b;
    if (operation == OPERATOR_MULTIPLY) return a * b;
    if (operation == OPERATOR_DIVIDE) return a / b;
    if (operation == OPERATOR_POWER) return pow(a, b);
    double rest = fmod(a, b);
    if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
    return operation == OPERATOR_MODULO ? copysign(rest, b) : copysign(round((a - rest) / b), a / b);
}

static Value calculate(Render *render, Operator operation, Value a, Value b) {
    if (!value_is_number(a) || !value_is_number(b)) {
        refuse_pair(render, operation == OPERATOR_ADD ? "add" : "calculate with", a, b);
    }
    double x = value_as_number(render, a), y = value_as_number(render, b);
    bool inverts = operation == OPERATOR_POWER && y < 0;
    bool divides = operation >= OPERATOR_DIVIDE && operation <= OPERATOR_MODULO;
    if ((divides && !value_is_true(b)) || (inverts && x == 0)) render_fail(render, "division by zero");
    if (value_is_whole(a) && value_is_whole(b) && operation != OPERATOR_DIVIDE && !inverts) {
        return value_integer(calculate_integers(render, operation, a.integer, b.integer));
    }
    return value_float(calculate_floats(operation, x, y));
}

static Value add(Render *render, Value a, Value b) {
    if (!are_like_sequences(a, b)) return calculate(render, OPERATOR_ADD, a, b);
    if (!a.markup && !b.markup) return value_concatenate(render, a, b);
    return value_marked(value_concatenate(render, value_escape(render, a), value_escape(render, b)), true);
}

static Value repeat(Render *render, Value sequence, int64_t times) {
    if (sequence.kind == VALUE_STRING) {
        size_t start = render->out->size;
        render_put_repeated(render, sequence.text, times);
        return value_take_like(render, start, sequence);
    }
    size_t count =
        (size_t)calculate_integers(render, OPERATOR_MULTIPLY, (int64_t)sequence.count, MAX(times, 0));
    Value repeated = value_new(render, sequence.kind, count);
    for (size_t i = 0; i < count; i++) repeated.items[repeated.count++] = sequence.items[i % sequence.count];
    return repeated;
}

Value value_operate(Render *render, Operator operation, Value a, Value b) {
    switch (operation) {
    case OPERATOR_EQUAL:
    case OPERATOR_NOT_EQUAL:
        return value_bool(value_equal(render, a, b) == (operation == OPERATOR_EQUAL));
    case OPERATOR_LESS:
    case OPERATOR_LESS_EQUAL:
        return value_bool(value_less(render, a, b) ||
                          (operation == OPERATOR_LESS_EQUAL && value_equal(render, a, b)));
    case OPERATOR_GREATER:
    case OPERATOR_GREATER_EQUAL:
        return value_operate(render, operation == OPERATOR_GREATER ? OPERATOR_LESS : OPERATOR_LESS_EQUAL, b,
                             a);
    case OPERATOR_IN:
    case OPERATOR_NOT_IN:
        return value_bool(contains(render, b, a) == (operation == OPERATOR_IN));
    case OPERATOR_ADD:
        return add(render, a, b);
    case OPERATOR_JOIN:
        return value_marked(value_concatenate(render, value_to_string(render, a), value_to_string(render, b)),
                            false);
    case OPERATOR_MULTIPLY:
        if (are_like_sequences(a, a)) return repeat(render, a, value_as_integer(render, b));
        if (are_like_sequences(b, b)) return repeat(render, b, value_as_integer(render, a));
        break;
    case OPERATOR_MODULO:
        if (a.kind == VALUE_STRING) return value_format_percent(render, a, b);
        break;
    default:
        break;
    }
    return calculate(render, operation, a, b);
}
