"""Token masks for JSON schemas, judged by the jsonschema library and by Pydantic."""

import datetime
import enum
import ipaddress
import itertools
import json
import math
import random
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from constraints import END_TOKENS, published_masker, small_masker
from pydantic import BaseModel, Field
from schemas import cases

LAYOUTS = [
    {"separators": (",", ":"), "ensure_ascii": False},
    {"ensure_ascii": True},
    {"indent": 2, "ensure_ascii": False},
    {"indent": 4, "ensure_ascii": False},
    {"indent": "\t", "ensure_ascii": False},
]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with small_masker(tmp_path_factory.mktemp("tokenizer")) as masker:
        yield masker


def validator(schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


def layouts(instances):
    return [json.dumps(instance, **layout) for instance in instances for layout in LAYOUTS]


def taken(masker, schema, texts):
    """Those of the texts that the masks let through to the end."""
    verdicts = masker.verdicts({"json_schema": schema}, texts)
    return [text for text in texts if verdicts[text] == "whole"]


def check_walks(masker, schema, **request):
    texts, judge = masker.outputs({"json_schema": schema}, **request), validator(schema)
    for text in texts:
        assert judge.is_valid(json.loads(text)), (schema, text)
    return texts


def test_random_walks_end_in_valid_instances(small):
    ended = [check_walks(small, schema, walks=5, seed=seed) for seed, (schema, _) in enumerate(cases())]
    assert all(ended) and sum(map(len, ended)) >= 950


def test_valid_instances_are_never_masked(small):
    for schema, instances in cases():
        assert all(map(validator(schema).is_valid, instances))
        assert taken(small, schema, layouts(instances)) == layouts(instances), schema


def test_masks_agree_with_advancing_on_every_token(small):
    for seed, (schema, _) in enumerate(cases()):
        check_walks(small, schema, walks=1, steps=40, nudge=0.1, seed=seed, exhaustive=True)


@pytest.mark.parametrize("counts", [{"minItems": 30}, {"maxItems": 30}, {"minItems": 20, "maxItems": 40}])
def test_counts_are_exact_where_a_token_holds_many_items(tmp_path, counts):
    pieces = [b",1" * repeats + end for repeats in range(1, 6) for end in (b",", b"]")]
    schema = {"type": "array", "items": {"const": 1}} | counts
    with small_masker(tmp_path, pieces=pieces) as masker:
        assert check_walks(masker, schema, walks=100, steps=600, exhaustive=True)


def test_damaged_instances_pass_only_if_valid(small):
    rng, passed = random.Random(0), 0
    for schema, instances in cases():
        texts, judge = [], validator(schema)
        for text in map(json.dumps, instances * 4):
            at = rng.randrange(len(text))
            texts.append(text[:at] + rng.choice(["", *'019-.e",:[]{}a\\']) + text[at + rng.randrange(2) :])
        for text in taken(small, schema, texts):
            assert judge.is_valid(json.loads(text)), (schema, text)
            passed += 1
    assert passed > 100


@pytest.mark.parametrize("family", END_TOKENS)
def test_published_tokenizers(family, shared, tmp_path):
    share = list(END_TOKENS).index(family)
    with published_masker(shared, family, tmp_path) as masker:
        for schema, instances in cases()[share :: len(END_TOKENS)]:
            # SentencePiece puts a space before the text that it encodes.
            shape = {"sequence": [{"regex": " ?"}, {"json_schema": schema}]}
            assert set(masker.verdicts(shape, layouts(instances[:2])).values()) == {"whole"}, schema
            check_walks(masker, schema, walks=1, steps=200, nudge=0.5)
        for bounds in [{"maxLength": 3}, {"minLength": 2, "maxLength": 9, "pattern": r"^\S+ \w"}]:
            check_walks(masker, {"type": "string"} | bounds, walks=1, steps=2, nudge=0, exhaustive=True)


def test_json_object(small):
    texts = small.outputs({"json_object": 0}, walks=200)
    assert len(texts) > 150 and all(isinstance(json.loads(text), dict) for text in texts)
    objects = [items[0] for _, items in cases() if isinstance(items[0], dict)]
    good = [*layouts(objects), '{"a":' + "[" * 5000 + "]" * 5000 + "}", r'{"\/\u0041":-1.5E+10}']
    bad = ["[]", "1", '{"a":01}', '{"a":1,}', '{"a":NaN}', '{"\n":1}', r'{"\x":1}', r'{"\ud83d":1}', "{}{}"]
    expected = dict.fromkeys(good, "whole") | dict.fromkeys(bad, "banned") | {'{"a":1': "prefix"}
    assert small.verdicts({"json_object": 0}, list(expected)) == expected


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog", "puppy"]
    weight: float = Field(gt=0, lt=99.5)


class Person(BaseModel):
    """Someone, and whom they know."""

    name: str = Field(min_length=1, max_length=8, description="Given name", examples=["Ada"])
    code: str = Field(pattern=r"^[A-Z]{2}\d+$")
    pet: Annotated[Cat | Dog, Field(discriminator="kind")] | None = None
    colour: Colour = Colour.RED
    place: tuple[float, int, str] | None = None
    scores: dict[Colour, list[Annotated[int, Field(multiple_of=5)]]] = {}
    labels: dict[Annotated[str, Field(pattern="^x-")], Any] = {}
    friends: list["Person"] = Field([], max_length=1)


class Typed(BaseModel):
    day: datetime.date
    time: datetime.time
    moment: datetime.datetime
    wait: datetime.timedelta
    id: uuid.UUID
    id4: pydantic.UUID4
    four: ipaddress.IPv4Address
    six: ipaddress.IPv6Address
    secret: pydantic.SecretStr
    data: bytes
    anything: pydantic.JsonValue


@pytest.mark.parametrize("model", [Person, Typed])
def test_pydantic_reads_what_its_schema_lets_through(small, model):
    schema = model.model_json_schema()
    texts = check_walks(small, schema, walks=100)
    assert len(texts) > 80
    dumped = [model.model_validate_json(text).model_dump_json() for text in texts]
    if model is Person:
        assert taken(small, schema, dumped) == dumped


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
ZOD_TIME = r"^(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?$"
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
SAFE = 2**53 - 1
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


# A schema, instances that must pass, and values that must not.
KEYWORDS = [
    (INTEGER | {"minimum": -SAFE, "maximum": SAFE}, [-SAFE, 0, SAFE], [SAFE + 1, -SAFE - 1, 0.5]),
    (STRING | {"format": "email", "pattern": ZOD_EMAIL}, ["a.b@c.org"], ["a..b@c.org", "a@b"]),
    (STRING | {"format": "email"}, ["o'neil+x@c.org"], ["a'@c.org", "a|b@c.org"]),
    (STRING | {"format": "time", "pattern": "^1"}, ["10:15:00Z"], ["1", "20:15:00Z"]),
    (STRING | {"format": "cidrv6", "pattern": "/64$"}, ["fe80::/64"], ["::abcde/64"]),
    (STRING | {"format": "own", "allOf": [{"pattern": "^a"}, {"pattern": "z$"}]}, ["az"], ["a"]),
    (STRING | {"contentEncoding": "base64"}, ["", "QQ=="], ["Q", "a b "]),
    (STRING | {"format": "starts_with", "pattern": "^ab.*"}, ["ab", "abc"], ["b"]),
    (STRING | {"pattern": "b+c", "maxLength": 4}, ["abcd", "bc"], ["ac", "abbcd"]),
    (STRING | {"pattern": "^(ab)+$", "minLength": 3, "maxLength": 7}, ["abab", "ababab"], ["ab", "ab" * 4]),
    (STRING | {"minLength": 2, "maxLength": 2}, ["🙂🙂", '\n"', "é中"], ["🙂", "abc"]),
    (STRING | {"format": "date"}, ["2000-02-29"], ["1900-02-29", "2023-04-31"]),
    (STRING | {"format": "uri"}, ["https://a.example:8080/b?c=%20#d", "mailto:a@b.c"], ["a b", ""]),
    (STRING | {"format": "ipv6"}, ["::1", "fe80::1:2", "1:2:3:4:5:6:7:8"], ["1::2::3"]),
    ({"type": ["string", "null"], "enum": ["a", None, 1]}, ["a", None], [1, "b"]),
    ({"enum": ["a", "abc", 1, 7], "maxLength": 2, "minimum": 5}, ["a", 7], ["abc", 1]),
    ({"enum": [[], {}, {"a": [1, 2]}]}, [[], {}, {"a": [1, 2]}], [[1], {"a": []}]),
    ({"const": None}, [None], [0]),
    ({"anyOf": [{"not": {}}, STRING]}, ["a"], [None]),
    ({"oneOf": [STRING, INTEGER, record(a=STRING), record(b=STRING)]}, ["a", 1, {"b": ""}], [None, {}]),
    ({"allOf": [record(a=INTEGER), record(a={"minimum": 3}, b=STRING)]}, [{"a": 3, "b": ""}], [{"a": 3}]),
    (record(a=INTEGER, b={"$ref": "#/properties/a"}), [{"a": 1, "b": 2}], [{"a": 1, "b": ""}]),
    ({"$ref": "#/$defs/a~1b%20c", "maximum": 3, "$defs": {"a/b c": INTEGER}}, [3], [4, "a"]),
    (record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}), [{"next": {"next": None}}], [{"next": {}}]),
    ({"properties": {"a": {"$ref": "#/$defs/x"}}, "$defs": {"x": record(x={"$ref": "#/$defs/x"})}}, [{}], []),
    ({"properties": {"a": False, "b": True}}, [{}, {"b": [None]}], [{"a": 1}]),
    (record(a=STRING) | {"additionalProperties": INTEGER}, [{"a": "", "ab": 1}], [{"a": "", "b": ""}]),
    ({"type": "object", "required": ["a"]}, [{"a": 1, "b": 2}], [{"b": 2}]),
    (
        {"type": "object", "patternProperties": {"^n": INTEGER, "^s": STRING}},
        [{"n1": 1, "s": ""}],
        [{"n": ""}],
    ),
    ({"type": "object", "propertyNames": {"enum": ["a", "b"]}}, [{"b": 1, "a": 2}], [{"c": 1}]),
    (
        {"type": "object", "propertyNames": {"anyOf": [{"const": "a"}, {"pattern": "^x", "maxLength": 2}]}},
        [{"x1": 1, "a": 2}],
        [{"b": 1}, {"x12": 1}],
    ),
    (
        {"properties": dict.fromkeys("abc", INTEGER), "minProperties": 1, "maxProperties": 2},
        [{"c": 1}, {"a": 1, "c": 1}],
        [{}, dict.fromkeys("abc", 1)],
    ),
    ({"prefixItems": [STRING], "items": INTEGER, "minItems": 2}, [["", 1], ["", 1, 2]], [[""], [1, 1]]),
    ({"prefixItems": [STRING, STRING], "items": False}, [[], [""], ["", ""]], [["", "", ""]]),
    (DRAFT_7 | {"items": [STRING], "additionalItems": INTEGER}, [["", 1]], [["", ""], []]),
    ({"type": "array", "prefixItems": [STRING, INTEGER]}, [["", 1]], [[], [""], ["", 1, 1]]),
    ({"type": "array", "prefixItems": [STRING], "items": INTEGER}, [[""], ["", 1, 2]], [[]]),
    ({"type": "array", "prefixItems": []}, [[]], [[1]]),
    ({"type": "array", "maxItems": 0}, [[]], [[1]]),
    ({"type": "array", "items": {"const": 0}, "minItems": 300}, [[0] * 300], [[0] * 299]),
    (INTEGER | {"multipleOf": 7, "minimum": -14, "exclusiveMaximum": 700}, [-14, 0, 693], [-21, 8, 700]),
    (INTEGER | {"multipleOf": 3600, "maximum": 10**6}, [-3600, 0, 36000], [360, 1800, 3601]),
    ({"type": "number", "multipleOf": 10**6}, [0, 7 * 10**6], [10**5, 10**6 + 0.5]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, [1, 1.0, 1e-300, 0.1], [0, 0.0, 1.0001]),
    ({"title": "T", "x-order": 1, "deprecated": True, "$comment": ""}, [None, 1.5, "a", [{}]], []),
]


@pytest.mark.parametrize(("schema", "good", "bad"), KEYWORDS, ids=range(len(KEYWORDS)))
def test_keywords(small, schema, good, bad):
    assert taken(small, schema, layouts(good + bad)) == layouts(good)
    assert check_walks(small, schema, walks=30)


def keyword_soup(rng, depth):
    """Keywords thrown together with no thought for their sense."""

    def inner():
        return keyword_soup(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.5

    values = [None, True, 0, 1, 2.5, "", "a", "ab", [], [1], {}, {"a": 1}]
    types = ["null", "boolean", "integer", "number", "string", "array", "object"]
    counts = "minLength maxLength minItems maxItems minProperties maxProperties minimum exclusiveMaximum"
    makers = dict.fromkeys(counts.split(), lambda: rng.randrange(3)) | {
        "type": lambda: rng.sample(types, rng.randint(1, 3)),
        "enum": lambda: rng.sample(values, 5),
        "pattern": lambda: rng.choice(["a", "^b", "^.?$"]),
        "required": lambda: rng.sample("abc", rng.randint(1, 2)),
        "multipleOf": lambda: rng.randint(1, 3),
        "uniqueItems": lambda: rng.random() < 0.3,
    }
    if depth:
        makers |= dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [inner(), inner()])
        makers |= dict.fromkeys(
            ["properties", "patternProperties"], lambda: {k: inner() for k in rng.sample("abc", 2)}
        )
        makers |= dict.fromkeys(["additionalProperties", "propertyNames"], inner)
        makers["items"] = lambda: rng.choice([inner(), {"$ref": "#"}])
    names = rng.sample(list(makers), rng.randint(1, 4)) + ["type"] * rng.randrange(2)
    return {name: makers[name]() for name in names}


def test_any_mix_of_keywords_is_kept_or_refused(small):
    rng = random.Random(0)
    schemas = [keyword_soup(rng, 2) for _ in range(400)]
    kept = [schema for schema in schemas if "error" not in small.ask({"json_schema": schema})]
    assert len(kept) > 250
    for schema in kept:
        check_walks(small, schema, walks=10, steps=200)


def test_other_dialects(small):
    assert taken(small, STRING | {"nullable": True}, ['"a"', "null", "1"]) == ['"a"', "null"]
    assert taken(small, INTEGER | {"minimum": 1, "exclusiveMinimum": True}, ["1", "2"]) == ["2"]


LABEL = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"


@pytest.mark.parametrize(
    ("name", "pattern", "good", "bad"),
    [
        ("time", ZOD_TIME, "10:15", "1"),
        ("date-time", r"^\d{4}-\d\d-\d\dT\d\d:\d\dZ$", "2020-01-02T10:15Z", "2020-01-02T10:15:00Z"),
        ("hostname", rf"^(?=.{{1,253}}\.?$){LABEL}(?:\.{LABEL})*\.?$", "a-1.example", "a-.example"),
    ],
)
def test_formats_as_zod_defines_them(small, name, pattern, good, bad):
    schema = STRING | {"format": name, "pattern": pattern}
    assert taken(small, schema, layouts([good, bad])) == layouts([good])


def test_listed_integers_beyond_64_bits_keep_their_digits(small):
    good, near = 2**64 + 1, 2**64 + 2
    schema = {"allOf": [{"enum": [good, near]}, {"const": good}]}
    assert taken(small, schema, [str(good), str(near), str(float(good))]) == [str(good)]


def test_an_extra_key_cannot_replace_a_named_one(small):
    schema = record(a=INTEGER) | {"additionalProperties": True}
    texts = ['{"a":1,"b":""}', '{"a":1,"a":""}', r'{"a":1,"\u0061":""}']
    assert taken(small, schema, texts) == texts[:1]


def test_numeric_bounds_are_exact(small):
    rng = random.Random(0)
    for _ in range(100):
        ends = [rng.choice([-1, 1]) * round(rng.random(), rng.randrange(17)) for _ in range(2)]
        low, high = sorted(end * 10.0 ** rng.choice([-30, -5, 0, 0, 1, 3, 17, 40]) for end in ends)
        if low == high:
            continue
        lower, upper = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        schema = {"type": "number", lower: low, upper: high}
        near = [math.nextafter(end, to) for end in (low, high) for to in (-math.inf, end, math.inf)]
        values = [value + 0.0 for value in [*near, (low + high) / 2, 0, round(low), round(high)]]
        expected = [repr(value) for value in values if validator(schema).is_valid(value)]
        assert taken(small, schema, list(map(repr, values))) == expected, schema
        assert check_walks(small, schema, walks=10)


@pytest.mark.parametrize("factor", ["0.01", "0.1", "0.25", "0.5", "1.5", "0.003", "12.5", "7"])
def test_multiples_are_exact_in_decimal(small, factor):
    def fits(text):
        return Fraction(text) % Fraction(factor) == 0 and -3 <= Fraction(text) < 30

    schema = {"type": "number", "multipleOf": float(factor), "minimum": -3, "exclusiveMaximum": 30}
    texts = [str(Decimal(count) / 1000) for count in [*range(-3500, 31000, 125), *range(100)]]
    texts += [text + "00" for text in texts if "." in text]
    assert taken(small, schema, texts) == list(filter(fits, texts))
    outputs = small.outputs({"json_schema": schema})
    assert outputs and all(map(fits, outputs))


@pytest.mark.parametrize("counts", [{}, {"minItems": 2, "maxItems": 3}, {"minItems": 4}])
def test_a_set_of_listed_values_comes_in_any_order(small, counts):
    values = ["a", "ab", 1, 12, "long"]
    schema = {"items": {"enum": [*values, "a"], "maxLength": 2}, "uniqueItems": True} | counts
    lists = [list(items) for size in range(5) for items in itertools.product(values, repeat=size)]
    valid = filter(validator(schema).is_valid, lists)
    assert taken(small, schema, list(map(json.dumps, lists))) == list(map(json.dumps, valid))
    assert check_walks(small, schema, walks=10)


@pytest.mark.parametrize(
    "kind",
    [
        set[enum.IntEnum("Month", list("abcdefghijkl"))],
        Annotated[float, Field(multiple_of=0.5, ge=0, le=5)],
        *(pydantic.UUID6, pydantic.UUID8, pydantic.Base64UrlBytes, pydantic.IPvAnyInterface, Fraction),
        *(ipaddress.IPv4Interface, ipaddress.IPv6Interface),
    ],
)
def test_pydantic_takes_what_its_types_give(small, kind):
    adapter = pydantic.TypeAdapter(kind)
    outputs = small.outputs({"json_schema": adapter.json_schema()})
    assert len([adapter.validate_json(text) for text in outputs]) > 4


def test_space_and_digits_cannot_run_for_ever(small):
    runs = [" " * 40, "\n" * 2, "\t" * 10, "\n" + " " * 40, " \n", "\r"]
    texts = [
        before + run for before in ["", "{", '{"a"', '{"a":', '{"a":[1', '{"a":[1,', "{}"] for run in runs
    ]
    texts += ['{"a":' + start + "1" * 21 for start in ["", "0.", "1e", "1e-"]]
    assert set(small.verdicts({"json_object": 0}, texts).values()) == {"banned"}


def nested(depth):
    """A chain of definitions, since JSON itself may not nest as deep."""
    links = {str(i): record(a={"$ref": f"#/$defs/{i + 1}"}) for i in range(depth)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(depth): INTEGER}}


UNSUPPORTED = (
    "if contains dependencies dependentRequired dependentSchemas unevaluatedItems unevaluatedProperties"
)
REFUSALS = [
    *[(record(a={name: {}}), f'property "a": the keyword {name} ') for name in UNSUPPORTED.split()],
    ({"$dynamicRef": "#a"}, "$dynamicRef"),
    ({"not": STRING}, "keyword not"),
    ({"type": "array", "uniqueItems": True}, "uniqueItems"),
    (STRING | {"format": "sonnet"}, 'format "sonnet"'),
    (STRING | {"pattern": r"(a)\1"}, "back-references"),
    ({"items": {"enum": list(range(13))}, "uniqueItems": True}, "uniqueItems"),
    ({"prefixItems": [INTEGER], "items": {"enum": [1, 2]}, "uniqueItems": True}, "uniqueItems"),
    ({"items": {"enum": [1, 1.0]}, "uniqueItems": True, "minItems": 2}, "minItems and uniqueItems"),
    *[({"type": "number", "multipleOf": bad}, "multipleOf") for bad in (0, -2, 1 / 3, 1e-10, 1001, math.inf)],
    ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
    ({"allOf": [record(a={}) | {"additionalProperties": False}, record(b={})]}, "additionalProperties"),
    ({"type": "object", "propertyNames": {"oneOf": [{}]}}, "propertyNames supports no oneOf"),
    ({"type": "object", "propertyNames": {"anyOf": [{"$ref": "#/propertyNames"}]}}, "no anyOf within"),
    ({"type": "object", "minProperties": 2}, "minProperties"),
    ({"type": "text"}, 'not "text"'),
    ({"required": "a"}, "required must be"),
    ({"minLength": -1}, "minLength must be"),
    ({"properties": {"a": 1}}, "a schema must be"),
    ({"$ref": "#/$defs/Missing"}, "#/$defs/Missing"),
    ({"$ref": "other.json"}, "other.json"),
    ({"$ref": "#"}, "circle"),
    ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "circle"),
    (record(a={"$ref": "#"}), "never stops"),
    ({"enum": []}, "enum"),
    (INTEGER | {"minimum": 1.2, "maximum": 1.8}, "minimum"),
    (STRING | {"pattern": "^a{5}$", "maxLength": 4}, "maxLength"),
    ({"type": "array", "minItems": 2, "maxItems": 1}, "minItems"),
    ({"description": "x" * 2**20}, "limit is 1048576"),
    (nested(300), "limit of 256"),
    ({"allOf": [INTEGER] * 40}, "limit of 32"),
    (STRING | {"minLength": 10**9}, "limit is 100000"),
    (STRING | {"pattern": "a.{30}$"}, "limit of"),
    ({"anyOf": [STRING | {"maxLength": i} for i in range(65)]}, "limit of 64"),
    (
        record() | {"allOf": [{"anyOf": [record(a={}), record(b={})]}] * 15 + [{"anyOf": [{}] * 99}]},
        "limit of 40000000",
    ),
]


@pytest.mark.parametrize(("schema", "words"), REFUSALS, ids=[words for _, words in REFUSALS])
def test_refusals_name_the_cause(small, schema, words):
    assert words in small.ask({"json_schema": schema}).get("error", "")


NOTES = dict.fromkeys(map(str, range(20_000)), 0)


@pytest.mark.parametrize(
    "schema",
    [
        {"const": [0.5] * 20_000, "anyOf": [{"maxItems": 0}] * 1000},
        {"const": "a" * 100_000, "anyOf": [{"maxLength": 0}] * 1000},
        NOTES | {"prefixItems": [{}] * 10_000},
        NOTES | {"type": "object", "required": list(NOTES)},
        {"$defs": {"a": {"type": ["null"] * 20_000}}, "anyOf": [{"$ref": "#/$defs/a"}] * 1000},
    ],
    ids=range(5),
)
def test_a_long_part_that_is_read_many_times_counts_as_work(small, schema):
    assert "limit of 40000000" in small.ask({"json_schema": schema}).get("error", "")


def test_large_schemas_within_the_limits(small):
    names = [f"name_{i}" for i in range(5000)]
    kinds = [record(kind={"const": name}, value=INTEGER) for name in names[:100]]
    for schema, instance in [
        ({"enum": names}, "name_4321"),
        ({"properties": dict.fromkeys(names[:2000], STRING)}, {"name_7": "", "name_1999": ""}),
        ({"anyOf": [{"const": name, "title": name} for name in names[:500]]}, "name_499"),
        ({"properties": dict.fromkeys(names[:200], INTEGER | {"multipleOf": 60})}, {"name_9": 120}),
        ({"oneOf": kinds}, {"kind": "name_42", "value": 1}),
        (STRING | {"minLength": 1000, "maxLength": 10**12}, "a" * 1000),
        (nested(100), json.loads('{"a":' * 100 + "1" + "}" * 100)),
    ]:
        assert taken(small, schema, [json.dumps(instance)])


def test_a_mask_that_takes_too_long_still_spells_every_text(shared, tmp_path):
    """Each branch would cost a walk through the whole vocabulary."""
    branches = [record(a=STRING | {"pattern": f"^[^{chr(0x4E00 + i)}]*$"}) for i in range(100)]
    with published_masker(shared, "Llama-3.1", tmp_path) as masker:
        assert taken(masker, {"anyOf": branches}, ['{"a": "any text at all"}'])
        assert check_walks(masker, {"anyOf": branches}, walks=4)
