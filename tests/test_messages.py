"""/v1/messages, as the anthropic SDK and Claude Code use it."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest
from agents_support import (
    SCHEMA,
    agent_server,
    hermes,
    named_events,
    parts_of_message,
    post,
    shown,
    stream_message,
)
from api_support import HELLO, call

ROUTE = "/v1/messages"
REPLY = "<think>Hmm.</think>On it." + hermes("weather", '{"city": "Bern"}') + hermes("time", "{}")
TOOLS = [{"name": "weather", "input_schema": SCHEMA}, {"name": "time", "input_schema": {"type": "object"}}]
ASKED = {
    "messages": HELLO,
    "max_tokens": 500,
    "tools": TOOLS,
    "thinking": {"type": "enabled", "budget_tokens": 1024},
}
PARTS = [
    ("reasoning", "Hmm."),
    ("text", "On it."),
    ("call", ("weather", {"city": "Bern"})),
    ("call", ("time", {})),
]


@pytest.fixture(scope="module")
def server():
    with agent_server(REPLY, "--served-model-name", "tiny", "--max-model-len", 2000) as server:
        yield server


@pytest.fixture(params=["whole", "streamed"])
def send(request, server):
    if request.param == "whole":
        return lambda **fields: server.anthropic.messages.create(model="tiny", **ASKED | fields)
    return lambda **fields: stream_message(server, **ASKED | fields)


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def test_each_part_is_a_block(send):
    reply = send(metadata={"user_id": "u"})
    assert (parts_of_message(reply), reply.stop_reason, reply.model) == (PARTS, "tool_use", "tiny")
    assert reply.content[0].signature and reply.content[2].id != reply.content[3].id
    assert (
        parts_of_message(send(tool_choice={"type": "auto", "disable_parallel_tool_use": True})) == PARTS[:3]
    )


def test_why_it_stops(send):
    def stop(**fields):
        reply = send(**fields)
        return reply.stop_reason, reply.stop_sequence

    assert stop(tool_choice={"type": "none"}) == ("end_turn", None)
    assert stop(stop_sequences=["it."]) == ("stop_sequence", "it.")
    assert stop(max_tokens=2) == ("max_tokens", None)
    assert stop(tools=[], messages=[{"role": "user", "content": "a" * 1970}]) == (
        "model_context_window_exceeded",
        None,
    )


def test_the_events_come_in_order_and_fit_the_sdks_types(server):
    events = list(server.anthropic.beta.messages.create(model="", stream=True, **ASKED))
    types = [event.delta.type if event.type == "content_block_delta" else event.type for event in events]

    def block(*deltas):
        return ["content_block_start", *deltas, "content_block_stop"]

    assert [name for name, after in zip(types, [*types[1:], None], strict=True) if name != after] == [
        *("message_start", *block("thinking_delta", "signature_delta"), *block("text_delta")),
        *(*block("input_json_delta") * 2, "message_delta", "message_stop"),
    ]
    first, last = events[0].message.usage, events[-2].usage
    assert (first.input_tokens, first.cache_read_input_tokens) == (
        last.input_tokens,
        last.cache_read_input_tokens,
    )
    assert named_events(call(server, "POST", ROUTE, json.dumps(ASKED | {"stream": True})).content)


def test_broken_arguments_are_wrapped():
    with agent_server(hermes("weather", "{city: 1}")) as server:
        [block] = server.anthropic.messages.create(model="", **ASKED).content
    assert block.input == {"INVALID_JSON": "{city: 1}"}


def test_counted_tokens_are_those_of_the_prompt(server, send):
    fields = {"system": "Be brief.", "tools": TOOLS, "thinking": ASKED["thinking"]}
    counted = server.anthropic.messages.count_tokens(model="tiny", messages=HELLO, **fields).input_tokens
    usage = send(**fields).usage
    assert counted == usage.input_tokens + usage.cache_read_input_tokens
    long = [{"role": "user", "content": "a" * 50_000}]
    assert server.anthropic.messages.count_tokens(model="tiny", messages=long).input_tokens > 50_000
    assert post(server, ROUTE + "/count_tokens", messages=HELLO, instructions="Uncounted.")[0] == 400


def test_blocks_become_turns(server):
    used = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
    thoughts = [
        {"type": "thinking", "thinking": "R", "signature": "s"},
        {"type": "redacted_thinking", "data": "d"},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("E")], "is_error": True}
    messages = [
        {"role": "assistant", "content": [*thoughts, text("T"), used]},
        {"role": "user", "content": [result, text("U"), text("V")]},
    ]
    reply, tool, user = shown(server, ROUTE, "messages", messages=messages)
    assert (reply["reasoning"], reply["content"]) == ("R", "T")
    assert reply["tool_calls"] == [
        {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    ]
    assert tool == {"role": "tool", "content": "Error: E", "tool_call_id": "1"}
    assert user == {"role": "user", "content": "U\nV"}


def result_of(**members):
    return [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"} | members]}]


def test_a_results_other_blocks_become_notes(server):
    blocks = [{"type": "tool_reference", "tool_name": "time"}, {"type": "image"}, {"type": "document"}]
    [turn] = shown(server, ROUTE, "messages", messages=result_of(content=blocks))
    assert [line.split(":")[0] for line in turn["content"].splitlines()] == [
        "You can now call the tool time.",
        "[An image was left out",
        "[A file was left out",
    ]


def test_a_deferred_tool_and_its_examples_are_shown(server):
    tool = TOOLS[0] | {"description": "D", "input_examples": [{"city": "Bern"}], "defer_loading": True}
    [seen] = shown(server, ROUTE, "tools", messages=HELLO, tools=[tool])
    assert seen["function"]["description"] == 'D\n\nExamples of its input: [{"city":"Bern"}]'


def test_a_user_with_no_blocks_still_has_a_turn(server):
    messages = [*HELLO, {"role": "assistant", "content": "A"}, {"role": "user", "content": []}]
    assert shown(server, ROUTE, "messages", messages=messages) == [
        *messages[:2],
        {"role": "user", "content": ""},
    ]


@pytest.mark.parametrize(
    "system",
    [
        [text("x-anthropic-billing-header: cch=1;"), text("A"), text("B")],
        "x-anthropic-billing-header: 2\nA\nB",
    ],
)
def test_the_billing_line_is_dropped(server, system):
    assert shown(server, ROUTE, "messages", system=system, messages=HELLO) == [
        {"role": "system", "content": "A\nB"},
        *HELLO,
    ]


def test_a_late_system_message_keeps_its_role_if_the_template_takes_it():
    template = "{% if tell %}{{ raise_exception(messages | tojson) }}{% endif %}{{ messages | tojson }}"
    messages = [*HELLO, {"role": "system", "content": "A"}]
    with agent_server("Hello", "--chat-template", template) as server:
        assert shown(server, ROUTE, "messages", messages=messages) == messages


def test_a_final_reply_is_continued(server):
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    fields = {"messages": messages, "continue_final_message": True}
    assert server.post(ROUTE + "/count_tokens", messages=messages) == {
        "input_tokens": server.post("/tokenize", **fields)["count"]
    }


def test_the_model_thinks_only_when_asked(server):
    def thinks(server, **fields):
        return shown(server, ROUTE, "thinks", messages=HELLO, **fields)

    effort = {"output_config": {"effort": "low"}}
    assert not any([thinks(server), thinks(server, **effort), thinks(server, thinking={"type": "disabled"})])
    assert thinks(server, thinking={"type": "adaptive"}) and thinks(server, thinking=ASKED["thinking"])
    assert shown(server, ROUTE, "effort", messages=HELLO, **effort) == "low"
    with agent_server("Hello", "--default-chat-template-kwargs", '{"enable_thinking": true}') as thinker:
        assert thinks(thinker) and not thinks(thinker, thinking={"type": "disabled"})


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]


def test_a_format_and_a_chosen_tool_are_enforced(server):
    fields = {"model": "", "messages": HELLO, "max_tokens": 900, "extra_body": {"seed": 1}}
    assert server.anthropic.messages.parse(**fields, output_format=Verdict).parsed_output.answer in (
        "yes",
        "no",
    )
    judge = {"name": "judge", "input_schema": Verdict.model_json_schema()}
    for tools, choice in ([*TOOLS, judge], {"type": "tool", "name": "judge"}), ([judge], {"type": "any"}):
        block = server.anthropic.messages.create(**fields, tools=tools, tool_choice=choice).content[0]
        assert block.name == "judge" and Verdict.model_validate(block.input)


def test_an_overflow_has_the_words_that_claude_code_knows(server, send):
    messages = [{"role": "user", "content": "a" * 2000}]
    count = server.post(ROUTE + "/count_tokens", **ASKED | {"messages": messages})["input_tokens"]
    with pytest.raises(anthropic.BadRequestError) as caught:
        send(messages=messages)
    assert caught.value.body["error"]["message"] == f"prompt is too long: {count} tokens > 1999 maximum"


def test_every_error_has_anthropics_shape():
    def error(method, route, body, **headers):
        response = call(server, method, route, body, **{"x_api_key": "unused"} | headers)
        reply = json.loads(response.content)
        assert reply["type"] == "error" and reply["error"].keys() == {"type", "message"}
        return response.status, reply["error"]["type"]

    with agent_server("Hello", "--api-key", "unused") as server:
        assert server.anthropic.messages.create(model="", **ASKED).content[0].text == "Hello"
        for route in ROUTE + "?beta=true", ROUTE + "/count_tokens":
            assert error("POST", route, "{}", x_api_key="wrong") == (401, "authentication_error")
            assert error("POST", route, "{}", Origin="http://localhost:1") == (403, "permission_error")
            assert error("POST", route, '{"model": "claude"}') == (404, "not_found_error")
            assert error("POST", route, "{") == (400, "invalid_request_error")
            assert error("GET", route, None) == (405, "invalid_request_error")
            assert error("POST", route, None, Content_Length=str(2**30)) == (413, "request_too_large")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": [], "system": "a"}, "messages must hold"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role must be"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages[0].content[0].type is 'image'",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]},
            "messages[0].content[0].type is 'tool_use'",
        ),
        ({"system": [{"type": "image"}]}, "system[0].type is 'image'"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "tools[0].type is 'web_search"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema is missing"),
        ({"tools": [TOOLS[0] | {"name": "a" * 257}]}, "tools[0].name must be 1 to 256"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}}, "tool_choice.name is 'f'"),
        ({"tool_choice": {"type": "any"}}, "tool_choice.type is any"),
        ({"stop_sequences": ["a"] * 257}, "stop_sequences holds 257"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "output_config.format.schema cannot",
        ),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"container": "c"}, "container is not supported"),
        ({"compaction": {"type": "summarize"}}, "compaction is not supported"),
        (
            {"thread": {"type": "continue", "previous_message_id": "m"}},
            "thread.previous_message_id is not supported",
        ),
        ({"thinking": {"type": "off"}}, "thinking.type must be"),
        ({"systme": "a"}, "systme is not a field; use system"),
        ({"stop": "a", "stop_sequences": ["b"]}, "stop cannot be given together with stop_sequences"),
        ({"output_config": {"schema": SCHEMA}}, "output_config.schema is not a field; use format"),
        (
            {"messages": [{"role": "assistant", "content": "a", "tool_calls": [{}]}]},
            "messages[0].tool_calls is not",
        ),
        ({"messages": result_of(output="a")}, "messages[0].content[0].output is not a field; use content"),
        (
            {"messages": result_of(content=[{"type": "search_result"}])},
            "messages[0].content[0].content[0].type is",
        ),
        (
            {
                "messages": [
                    {
                        "role": "assistant",
                        "content": [{"type": "tool_use", "id": "1", "name": "f", "arguments": SCHEMA}],
                    }
                ]
            },
            "messages[0].content[0].arguments is not a field; use input",
        ),
    ],
)
def test_a_refusal_names_the_clients_field(server, body, words):
    status, reply = post(server, ROUTE, **{"messages": HELLO} | body)
    assert status == 400 and reply["error"]["message"].startswith(words)
