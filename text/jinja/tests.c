// Jinja's tests: what follows `is`.
#include "text/jinja/builtins.h"

#define KIND(name) (1 << VALUE_##name)

enum {
    NUMBERS = KIND(BOOL) | KIND(INTEGER) | KIND(FLOAT),
    // Whatever has a length and items, which Jinja's undefined value pretends to.
    SEQUENCES = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT),
    ITERABLES = SEQUENCES | KIND(KEYS) | KIND(VALUES) | KIND(ITEMS) | KIND(GENERATOR) | KIND(LOOP),
    CALLABLES = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION)
};

static Value has_kind(Render *render, const Call *call) {
    (void)render;
    return value_bool(call->variant & 1 << call->self.kind);
}

static Value is_bool(Render *render, const Call *call) {
    (void)render;
    return value_bool(call->self.kind == VALUE_BOOL && call->self.integer == call->variant);
}

static Value is_escaped(Render *render, const Call *call) {
    (void)render;
    return value_bool(call->self.markup);
}

static Value compares(Render *render, const Call *call) {
    return value_operate(render, (Operator)call->variant, call->self, call->at[0]);
}

static Value has_remainder(Render *render, const Call *call) {
    Value remainder =
        value_operate(render, OPERATOR_MODULO, call->self, value_or(call->at[0], value_integer(2)));
    return value_bool(value_equal(render, remainder, value_integer(call->variant)));
}

static Value is_same(Render *render, const Call *call) {
    Value a = call->self, b = call->at[0];
    if (a.kind != b.kind || a.kind == VALUE_UNDEFINED) return value_bool(false);
    return value_bool(value_has_count(a) ? a.items == b.items && a.count == b.count
                                         : value_equal(render, a, b));
}

static Value names_builtin(Render *render, const Call *call) {
    value_require_hashable(render, call->self);
    return value_bool(call->self.kind == VALUE_STRING &&
                      (call->variant ? builtin_test : builtin_filter)(call->self.text));
}

const Builtin builtin_tests[] = {
    {"defined", has_kind, "", ~KIND(UNDEFINED)},
    {"undefined", has_kind, "", KIND(UNDEFINED)},
    {"none", has_kind, "", KIND(NONE)},
    {"boolean", has_kind, "", KIND(BOOL)},
    {"integer", has_kind, "", KIND(INTEGER)},
    {"float", has_kind, "", KIND(FLOAT)},
    {"number", has_kind, "", NUMBERS},
    {"string", has_kind, "", KIND(STRING)},
    {"mapping", has_kind, "", KIND(DICT)},
    {"sequence", has_kind, "", SEQUENCES},
    {"iterable", has_kind, "", ITERABLES},
    {"callable", has_kind, "", CALLABLES},
    {"true", is_bool, "", true},
    {"false", is_bool, "", false},
    {"escaped", is_escaped, "", 0},
    {"lower", string_has_case, "", CASE_LOWER},
    {"upper", string_has_case, "", CASE_UPPER},
    {"even", has_remainder, "", 0},
    {"odd", has_remainder, "", 1},
    {"divisibleby", has_remainder, "num", 0},
    {"sameas", is_same, "other", 0},
    {"filter", names_builtin, "", false},
    {"test", names_builtin, "", true},
    {"in", compares, "seq", OPERATOR_IN},
    {"==", compares, "other", OPERATOR_EQUAL},
    {"eq", compares, "other", OPERATOR_EQUAL},
    {"equalto", compares, "other", OPERATOR_EQUAL},
    {"!=", compares, "other", OPERATOR_NOT_EQUAL},
    {"ne", compares, "other", OPERATOR_NOT_EQUAL},
    {"<", compares, "other", OPERATOR_LESS},
    {"lt", compares, "other", OPERATOR_LESS},
    {"lessthan", compares, "other", OPERATOR_LESS},
    {"<=", compares, "other", OPERATOR_LESS_EQUAL},
    {"le", compares, "other", OPERATOR_LESS_EQUAL},
    {">", compares, "other", OPERATOR_GREATER},
    {"gt", compares, "other", OPERATOR_GREATER},
    {"greaterthan", compares, "other", OPERATOR_GREATER},
    {">=", compares, "other", OPERATOR_GREATER_EQUAL},
    {"ge", compares, "other", OPERATOR_GREATER_EQUAL},
    {0},
};
