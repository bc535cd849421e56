"""A model with random weights is held to schemas, patterns and choices."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from api_support import CPU, HELLO, add_tokens, chat, client_of, complete, refusal
from checkpoints import END_OF_TURN, make_checkpoint
from schemas import schemas
from support import serve

# As in real vocabularies, some tokens reach over the end of a string or a value.
CLOSERS = ['",', '"}', '"]', '":', '"},', "},", "],", "}]", "]}"]
PIECES = [
    *CLOSERS,
    '{"',
    '["',
    '":"',
    ', "',
    "true",
    "null",
    "name",
    "00",
    "-1",
    "e+",
    "\\u",
    "\\n",
    "é",
    "中",
]
IDS = {piece: END_OF_TURN + 1 + place for place, piece in enumerate(PIECES)}
NUDGE = {IDS[piece]: 3 for piece in CLOSERS} | dict.fromkeys([*b'"]}', END_OF_TURN], 5) | {ord(","): 3}
BRIEF = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2]}},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = make_checkpoint(tmp_path_factory.mktemp("random"), vocab_size=320, num_hidden_layers=1)
    with serve(add_tokens(model, PIECES), *CPU) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


def test_200_schemas(client):
    def answer(seed, max_tokens):
        fields = {
            "response_format": format_of(schemas()[seed]),
            "logit_bias": NUDGE,
            "max_tokens": max_tokens,
        }
        return client.chat.completions.create(model="", messages=HELLO, seed=seed, **fields).choices[0]

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda seed: answer(seed, 200), range(200)))
    assert sum(choice.finish_reason == "stop" for choice in answers) >= 180
    for seed, choice in enumerate(answers):
        # An unfinished answer is a valid prefix if, given more room, it grows into a valid one.
        whole = choice if choice.finish_reason == "stop" else answer(seed, 2000)
        assert whole.message.content.startswith(choice.message.content.removesuffix("\ufffd"))
        jsonschema.validate(json.loads(whole.message.content), schemas()[seed])


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)
    tag: str | None = pydantic.Field(pattern=r"^[A-Z]{2}\d$")


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


def test_the_client_parses_a_pydantic_model(client):
    fields = {"model": "", "messages": HELLO, "response_format": Owner, "seed": 0, "logit_bias": NUDGE}
    owners = [choice.message.parsed for choice in client.chat.completions.parse(**fields, n=4).choices]
    assert all(isinstance(owner, Owner) for owner in owners) and len(set(map(repr, owners))) == 4
    with client.chat.completions.stream(**fields) as events:
        assert events.get_final_completion().choices[0].message.parsed == owners[0]


def test_any_object(client):
    for seed in range(5):
        reply = chat(client, response_format={"type": "json_object"}, logit_bias=NUDGE, seed=seed)
        assert isinstance(json.loads(reply["content"]), dict)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"json": BRIEF}}, r'\{\s*"a":\s*[12]\s*\}'),
        ({"structured_outputs": {"json": json.dumps(BRIEF)}}, r'\{\s*"a":\s*[12]\s*\}'),
        ({"structured_outputs": {"regex": r"\d{3}-[à-é]{2}"}}, r"[0-9]{3}-[à-é]{2}"),
        ({"structured_outputs": {"choice": ["a.b", "a.b|c", "中"]}}, r"a\.b(\|c)?|中"),
        ({"guided_json": BRIEF}, r'\{\s*"a":\s*[12]\s*\}'),
        ({"response_format": {"type": "json_object", "schema": BRIEF}}, r'\{\s*"a":\s*[12]\s*\}'),
        ({"response_format": format_of(BRIEF) | {"type": "json_object"}}, r'\{\s*"a":\s*[12]\s*\}'),
        (
            {"structured_outputs": {"json": BRIEF, "disable_any_whitespace": True}, "logit_bias": {32: 50}},
            r'\{"a":[12]\}',
        ),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_regex": "x{4}"}, "xxxx"),
        ({"regex": "x{4}"}, "xxxx"),
    ],
)
def test_each_way_to_ask_on_both_routes(server, client, fields, pattern):
    assert re.fullmatch(pattern, chat(client, extra_body=fields)["content"])
    for temperature in (0, 1):
        choice = complete(server, "x", max_tokens=40, temperature=temperature, seed=0, **fields)
        assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"


def test_a_shape_wins_over_biases_and_lengths(server):
    fields = {"structured_outputs": {"choice": ["yes"]}, "logit_bias": {ord("n"): 100, ord("y"): -100}}
    assert complete(server, "x", min_tokens=10, **fields)["text"] == "yes"
    reply = server.post("/v1/completions", prompt="x", ignore_eos=True, max_tokens=9, **fields)
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("yes", 9)


@pytest.mark.parametrize("keyword", ["not", "if", "contains", "dependentRequired"])
def test_an_unsupported_keyword_is_named(client, keyword):
    schema = {"type": "object", "properties": {"a": {keyword: {"type": ["string"]}}}}
    with pytest.raises(
        openai.BadRequestError, match=rf"json_schema\.schema cannot be enforced.*\b{keyword}\b"
    ):
        chat(client, response_format=format_of(schema))


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"structured_outputs": {"grammar": 'root ::= "a"'}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice"),
        ({"structured_outputs": {"json": {"$ref": "#/missing"}}}, "structured_outputs.json"),
        ({"structured_outputs": {"json": {"enum": []}}}, "structured_outputs.json"),
        ({"structured_outputs": {"regex": "a"}, "allowed_token_ids": [1]}, "allowed_token_ids"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"structured_outputs": {"schema": BRIEF}}, "structured_outputs.schema"),
        (
            {"structured_outputs": {"json": BRIEF, "whitespace_pattern": " "}},
            "structured_outputs.whitespace_pattern",
        ),
        ({"structured_outputs": {"disable_any_whitespace": True}}, "structured_outputs"),
        ({"guided_json": {"name": "answer", "schema": BRIEF}}, "guided_json"),
        ({"guided_json": BRIEF["properties"]}, "guided_json"),
        ({"guided_json": {"type": "string", "max_length": 3}}, "guided_json"),
        ({"guided_json": {"type": "string", "maxLenght": 3}}, "guided_json"),
        ({"response_format": format_of(BRIEF) | {"type": "text"}}, "response_format.type"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ],
)
def test_a_bad_shape_is_refused_by_name_even_in_a_stream(server, fields, name):
    assert refusal(server, "/v1/chat/completions", messages=HELLO, stream=True, **fields)["param"] == name


def test_a_stop_string_ends_a_constrained_answer(server):
    reply = server.post("/v1/completions", prompt="a", regex="abc,def", stop="c,", min_tokens=1)
    [choice] = reply["choices"]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("ab", "stop", "c,")
