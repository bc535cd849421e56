"""/v1/responses, as the openai SDK, the Agents SDK and Codex use it."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from agents_support import SCHEMA, agent_server, hermes, named_events, post, shown, stream_response, text_of
from api_support import HELLO, call, refusal

ROUTE = "/v1/responses"
PATCH = '*** Begin\n+"é"\n'
REPLY = (
    "<think>Hmm.</think>On it."
    + hermes("weather", '{"city": "Bern"}')
    + hermes("mcp__read", "{}")
    + hermes("patch", json.dumps({"input": PATCH}))
)
WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: A"}
CUSTOM = {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR}
NAMESPACE = {
    "type": "namespace",
    "name": "mcp",
    "description": "Files.",
    "tools": [{"type": "function", "name": "read"}, {"type": "custom", "name": "run"}],
}
TOOLS = [WEATHER, NAMESPACE, CUSTOM]


@pytest.fixture(scope="module")
def server():
    with agent_server(REPLY, "--served-model-name", "tiny", "--max-model-len", 2000) as server:
        yield server


@pytest.fixture(params=["whole", "streamed"])
def respond(request, server):
    if request.param == "whole":
        return lambda **fields: server.openai.responses.create(model="tiny", **fields)
    return lambda **fields: stream_response(server, **fields)


def test_each_part_is_an_item(respond):
    reply = respond(
        input="Hello", tools=[*TOOLS, {"type": "web_search"}], instructions="Be brief.", metadata={"a": "b"}
    )
    assert [
        (item.type, getattr(item, "namespace", None), getattr(item, "name", None), text_of(item))
        for item in reply.output
    ] == [
        ("reasoning", None, None, "Hmm."),
        ("message", None, None, "On it."),
        ("function_call", None, "weather", '{"city": "Bern"}'),
        ("function_call", "mcp", "read", "{}"),
        ("custom_tool_call", None, "patch", PATCH),
    ]
    assert (
        len({item.id for item in reply.output}) == 5 and len({item.call_id for item in reply.output[2:]}) == 3
    )
    assert (reply.status, reply.model, reply.instructions, reply.metadata) == (
        "completed",
        "tiny",
        "Be brief.",
        {"a": "b"},
    )
    assert [tool.to_dict() for tool in reply.tools] == TOOLS
    assert reply.usage.total_tokens == reply.usage.input_tokens + reply.usage.output_tokens


def test_the_events_come_in_order_and_fit_the_sdks_types(server):
    events = server.openai.responses.create(model="", input="Hello", tools=TOOLS, stream=True)
    types = [event.type.removeprefix("response.") for event in events]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    def a_call(name):
        return item(f"{name}.delta", f"{name}.done")

    assert [name for name, after in zip(types, [*types[1:], None], strict=True) if name != after] == [
        *("created", "in_progress", *text("reasoning_text"), *text("output_text")),
        *(*a_call("function_call_arguments") * 2, *a_call("custom_tool_call_input"), "completed"),
    ]
    assert types.count("function_call_arguments.delta") > 4


def test_reasoning_tokens_are_those_up_to_the_closing_tag():
    with agent_server("<think>abcdef</think>ghi", special=["<think>", "</think>"]) as server:
        usage = server.openai.responses.create(model="", input="Hello").usage
        hidden = server.openai.responses.create(
            model="", input="Hello", extra_body={"include_reasoning": False}
        )
    assert (usage.output_tokens_details.reasoning_tokens, usage.output_tokens) == (4, 6)
    assert [item.type for item in hidden.output] == ["message"] and hidden.usage.output_tokens == 6


def test_a_reply_that_is_cut_off_is_incomplete(server, respond):
    most = server.openai.responses.create(model="", input="Hello", tools=TOOLS).usage.output_tokens - 8
    reply = respond(input="Hello", tools=TOOLS, max_output_tokens=most)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in reply.output] == ["completed"] * 4 + ["incomplete"]
    assert reply.output[-1].input.startswith('{"input": "***')  # and so is no patch that could be applied


def test_tools_are_shown_as_functions(server):
    text = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    assert [tool["function"] for tool in shown(server, ROUTE, "tools", input="a", tools=[NAMESPACE])] == [
        {"name": "mcp__read", "description": "Files."},
        {"name": "mcp__run", "parameters": text},
    ]
    [patch] = shown(server, ROUTE, "tools", input="a", tools=[CUSTOM, {"type": "web_search"}])
    assert patch["function"]["description"] == "Edits.\n\nThe input must follow this grammar:\nstart: A"


def test_neighbouring_items_make_one_turn(server):
    items = [
        {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "R"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "T"}]},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": '{"a": 1}'},
        {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "I"},
    ]
    [turn] = shown(server, ROUTE, "messages", input=items)
    assert (turn["role"], turn["reasoning"], turn["content"]) == ("assistant", "R", "T")
    assert [(c["id"], *c["function"].values()) for c in turn["tool_calls"]] == [
        ("1", "n__f", {"a": 1}),
        ("2", "c", {"input": "I"}),
    ]


def test_late_instructions_stay_where_they_are(server):
    items = [
        {"role": "developer", "content": "B"},
        {"role": "user", "content": [{"type": "input_text", "text": "C"}]},
        {"role": "developer", "content": "D"},
        {"type": "reasoning", "summary": [], "encrypted_content": "unreadable"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "E"}]},
        {"role": "system", "content": "F"},
        {"role": "assistant", "content": "G"},
        {"role": "developer", "content": "H"},
        {"role": "user", "content": "I"},
    ]
    turns = shown(server, ROUTE, "messages", instructions="A", input=items)
    assert [(turn["role"], turn["content"]) for turn in turns] == [
        *(("system", "A\n\nB"), ("user", "C\nD"), ("tool", "E\nF"), ("assistant", "G"), ("user", "H\nI"))
    ]


def test_an_image_or_a_file_in_an_output_becomes_a_note(server):
    parts = [
        {"type": "input_text", "text": "A"},
        {"type": "input_image", "image_url": "data:,"},
        {"type": "input_file"},
    ]
    [turn] = shown(
        server, ROUTE, "messages", input=[{"type": "function_call_output", "call_id": "1", "output": parts}]
    )
    assert [line.split(":")[0] for line in turn["content"].splitlines()] == [
        "A",
        "[An image was left out",
        "[A file was left out",
    ]


@pytest.mark.parametrize(
    ("calls", "outputs", "expected"),
    [
        ("abc", "cab", "abc"),
        ("abc", "ca", "ca"),
        ("ab", "bb", "bb"),
        ("aba", "baa", "baa"),
        ("ab", "xa", "xa"),
    ],
)
def test_outputs_that_answer_each_call_once_take_the_calls_order(server, calls, outputs, expected):
    items = [{"type": "function_call", "call_id": name, "name": "f"} for name in calls]
    items += [{"type": "function_call_output", "call_id": name, "output": name} for name in outputs]
    _, *results = shown(server, ROUTE, "messages", input=items)
    assert [(turn["tool_call_id"], turn["content"]) for turn in results] == [
        (name, name) for name in expected
    ]


def test_a_field_may_come_under_the_chats_name_too_if_both_agree(server):
    assert server.post(ROUTE, input="a", max_output_tokens=2, max_tokens=2)["usage"]["output_tokens"] == 2


def test_effort_switches_thinking(server):
    for reasoning, thinks in (
        (None, None),
        ({"effort": "none"}, False),
        ({"effort": "high", "summary": "auto"}, True),
    ):
        assert shown(server, ROUTE, "thinks", input="a", reasoning=reasoning) is thinks


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]


def test_a_format_and_a_chosen_tool_are_enforced(server):
    fields = {"model": "", "input": "Hello", "reasoning": {"effort": "none"}, "extra_body": {"seed": 1}}
    assert server.openai.responses.parse(**fields, text_format=Verdict).output_parsed.answer in ("yes", "no")
    judge = {"type": "function", "name": "judge", "parameters": Verdict.model_json_schema()}
    choice = {"type": "function", "namespace": "mcp", "name": "judge"}
    [item] = server.openai.responses.create(
        **fields, tools=[WEATHER, NAMESPACE | {"tools": [judge]}], tool_choice=choice
    ).output
    assert (item.namespace, item.name) == ("mcp", "judge") and Verdict.model_validate_json(item.arguments)


@pytest.mark.parametrize("size", [2000, 500_000])
def test_an_overflow_has_the_code_that_codex_knows(server, size):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2000") as caught:
        server.openai.responses.create(model="", input="a" * size)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    streamed = call(server, "POST", ROUTE, json.dumps({"input": "a" * size, "stream": True}))
    created, _, failed = named_events(streamed.content)
    assert (streamed.status, created["type"], failed["type"]) == (200, "response.created", "response.failed")
    assert failed["response"]["error"]["code"] == "context_length_exceeded"


def test_the_context_shortens_the_reply_or_on_request_the_prompt(server):
    _, reply = post(server, ROUTE, input="a" * 1970, max_output_tokens=32000)
    assert (reply["status"], reply["usage"]["total_tokens"]) == ("incomplete", 2000)
    _, reply = post(server, ROUTE, input="a" * 3000, max_output_tokens=32000, truncation="auto")
    assert (reply["status"], reply["usage"]["input_tokens"]) == ("completed", 1500)


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": "c"}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].id", "store to false"),
        ({"input": None}, "input", "a string or a list"),
        ({"input": []}, "input", "at least one"),
        ({"messages": HELLO}, "messages", "use input"),
        ({"input": [{"role": "robot"}]}, "input[0].role", "robot"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "web_search_call"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
            "only text",
        ),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "missing"),
        (
            {"tools": [{"type": "function", "function": {"name": "f"}}]},
            "tools[0].function",
            "in the tool itself",
        ),
        ({"tools": [NAMESPACE, {"type": "custom", "name": "mcp__read"}]}, "tools[1].name", "second tool"),
        ({"tools": [NAMESPACE | {"name": "n" * 251}]}, "tools[0].tools[0].name", "256 bytes"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "name": "f"}},
            "tool_choice.name",
            "not in tools",
        ),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type", "web_search"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "text.format.schema",
            "cannot be enforced",
        ),
        ({"include": ["message.output_text.logprobs"]}, "include", "log-probabilities"),
        ({"top_logprobs": 2}, "top_logprobs", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"typical_p": 0.5}, "typical_p", "not supported"),
        ({"moderation": {"model": "m"}}, "moderation", "not supported"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type", "file_search"),
        ({"tools": [NAMESPACE | {"tools": [{"type": "funtion"}]}]}, "tools[0].tools[0].type", "funtion"),
        (
            {"tools": [{"type": "function", "name": "f", "input_schema": SCHEMA}]},
            "tools[0].input_schema",
            "use parameters",
        ),
        ({"instruction": "a"}, "instruction", "use instructions"),
        ({"max_output_token": 1}, "max_output_token", "use max_output_tokens"),
        ({"previousResponseId": "a"}, "previousResponseId", "use previous_response_id"),
        ({"text": {"type": "json_object"}}, "text.type", "use format"),
        ({"max_output_tokens": 2, "max_tokens": 1}, "max_tokens", "together with max_output_tokens"),
        ({"input": [{"role": "user", "text": "a"}]}, "input[0].text", "use content"),
        ({"input": [{"role": "assistant", "tool_calls": [{}]}]}, "input[0].tool_calls", "not a field"),
        ({"input": [{"type": "function_call", "args": "{}"}]}, "input[0].args", "use arguments"),
        ({"input": [{"type": "custom_tool_call", "arguments": "a"}]}, "input[0].arguments", "use input"),
        (
            {"input": [{"type": "function_call_output", "call_id": "1", "content": "a"}]},
            "input[0].content",
            "use output",
        ),
    ],
)
def test_a_refusal_names_the_clients_field(server, body, field, words):
    error = refusal(server, ROUTE, **{"input": "a"} | body)
    assert error["param"] == field and error["message"].startswith(field) and words in error["message"]
