"""Chat completions, Responses and Messages are one pipeline: they agree, and each keeps the prefix cache."""

import json
import random

import pytest
from agents_support import (
    SCHEMA,
    TEMPLATE,
    agent_server,
    as_input,
    hermes,
    named_events,
    parts_of_message,
    parts_of_response,
    stream_message,
    stream_response,
)
from api_support import CPU, HELLO, add_tokens, call, make_scripted_model
from checkpoints import END_OF_TURN
from openai.lib.streaming.chat import ChatCompletionStreamState
from support import serve

FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
CHAT = {"tools": [{"type": "function", "function": FUNCTION}]}
RESPONSES = {"tools": [{"type": "function"} | FUNCTION]}
MESSAGES = {
    "tools": [{"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}],
    "thinking": {"type": "adaptive"},
}
WORDS = [
    "sun",
    "Zürich",
    '"quoted"',
    "a\\b",
    "x < y",
    "line\nbreak",
    "<tool",
    "😀",
    "{}",
    "data:",
    "\x00",
    "END",
]


def random_reply(chance):
    def prose():
        return " ".join(chance.choices(WORDS, k=chance.randint(2, 5)))

    def a_call():
        return hermes("weather", json.dumps({"city": prose()}, ensure_ascii=False))

    thought = [prose(), *chance.choice([[], [], [a_call(), prose()]])]
    answer = [chance.choice([prose, a_call])() for _ in range(chance.randint(1, 4))]
    return chance.choice(["", *["<think>\n" + "\n".join(thought) + "\n</think>\n\n"] * 3]) + "\n".join(answer)


def joined(parts, counts, is_cut):
    texts = {kind: "".join(text for name, text in parts if name == kind) for kind in ("reasoning", "text")}
    return texts | {
        "calls": [value for name, value in parts if name == "call"],
        "counts": counts,
        "cut": is_cut,
    }


def of_chat(reply):
    message, usage = reply.choices[0].message, reply.usage
    parts = [("reasoning", getattr(message, "reasoning", None) or ""), ("text", message.content or "")]
    parts += [("call", (c.function.name, as_input(c.function.arguments))) for c in message.tool_calls or []]
    cached, reasoning = (
        usage.prompt_tokens_details.cached_tokens,
        usage.completion_tokens_details.reasoning_tokens,
    )
    counts = usage.prompt_tokens, cached, usage.completion_tokens, reasoning
    return joined(parts, counts, reply.choices[0].finish_reason == "length")


def of_response(reply):
    usage = reply.usage
    cached, reasoning = usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens
    counts = usage.input_tokens, cached, usage.output_tokens, reasoning
    return joined(parts_of_response(reply), counts, reply.status == "incomplete")


def of_message(reply):
    usage = reply.usage
    cached, reasoning = usage.cache_read_input_tokens, usage.output_tokens_details.thinking_tokens
    counts = usage.input_tokens + cached, cached, usage.output_tokens, reasoning
    return joined(parts_of_message(reply), counts, reply.stop_reason == "max_tokens")


def agreed_reply(server, most, stop):
    """What all three say, whole and streamed."""
    chat = CHAT | {"model": "", "messages": HELLO, "max_tokens": most, "stop": stop}
    state = ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(
        **chat, stream=True, stream_options={"include_usage": True}
    ):
        state.handle_chunk(chunk)
    fields = RESPONSES | {"input": "Hello", "max_output_tokens": most, "extra_body": {"stop": stop}}
    responses = [server.openai.responses.create(model="", **fields), stream_response(server, **fields)]
    fields = MESSAGES | {"messages": HELLO, "max_tokens": most, "stop_sequences": stop}
    messages = [server.anthropic.messages.create(model="", **fields), stream_message(server, **fields)]

    expected = of_chat(server.openai.chat.completions.create(**chat))
    others = [
        of_chat(state.current_completion_snapshot),
        *map(of_response, responses),
        *map(of_message, messages),
    ]
    assert others == [expected] * 5
    orders = [*map(parts_of_response, responses), *map(parts_of_message, messages)]
    assert orders == [orders[0]] * 4
    return expected


@pytest.mark.parametrize("seed", range(8))
def test_the_protocols_agree_however_the_tokens_fall(seed):
    chance = random.Random(seed)
    text, wholes = random_reply(chance), []
    for sizes in [2], [chance.randint(2, 30) for _ in range(9)]:
        with agent_server(text, sizes=sizes) as server:
            server.post("/v1/chat/completions", messages=HELLO, max_tokens=1, **CHAT)  # fills the cache
            wholes.append(agreed_reply(server, 1000, []))
            _, cached, count, reasoning = wholes[-1].pop("counts")
            assert cached and bool(reasoning) == text.startswith("<think>") and reasoning < count
            assert agreed_reply(server, chance.randrange(1, count), [])["cut"]
            agreed_reply(server, 1000, chance.sample(WORDS, 2))
    assert wholes[0] == wholes[1] and len(wholes[0]["calls"]) == text.count("<tool_call>")


RULES = "Follow the rules. " * 20
RESULT = "Sunny. " * 10


def chat_turns(server):
    history = [{"role": "system", "content": RULES}, *HELLO]
    while True:
        reply = server.openai.chat.completions.create(model="", messages=history, **CHAT)
        yield of_chat(reply)
        message = reply.choices[0].message
        history += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": RESULT}]


def responses_turns(server):
    history = [*HELLO]
    while True:
        reply = server.openai.responses.create(model="", instructions=RULES, input=history, **RESPONSES)
        yield of_response(reply)
        history += reply.output
        history.append({"type": "function_call_output", "call_id": history[-1].call_id, "output": RESULT})
        history.append({"role": "developer", "content": f"There are {len(history)} items."})


def messages_turns(server):
    history = [*HELLO]
    while True:
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={len(history):05};"
        system = [{"type": "text", "text": text} for text in (billing, RULES)]
        reply = server.anthropic.messages.create(
            model="", max_tokens=999, system=system, messages=history, **MESSAGES
        )
        yield of_message(reply)
        result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": RESULT}
        history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
        history.append({"role": "system", "content": f"There are {len(history)} messages."})


@pytest.fixture(scope="module")
def caller():
    with agent_server("<think>Ask.</think>One moment." + hermes("weather", '{"city": "Bern"}')) as server:
        yield server


@pytest.mark.parametrize("turns", [chat_turns, responses_turns, messages_turns])
def test_the_tenth_turn_comes_from_the_cache(caller, turns):
    conversation = turns(caller)
    *_, ninth, tenth = (next(conversation)["counts"] for _ in range(10))
    assert 0.95 * ninth[0] <= tenth[1] and ninth[0] + len(RESULT) < tenth[0]


@pytest.mark.parametrize(
    ("route", "body", "last"),
    [
        ("/v1/responses", {"input": "Hello"}, "response.failed"),
        ("/v1/messages", {"messages": HELLO}, "error"),
    ],
)
def test_a_failure_ends_a_stream_in_the_protocols_own_words(route, body, last, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_FAULTS", f"token-{ord('~')}:fail")
    with agent_server("Hello there") as server:
        body = json.loads(json.dumps(body).replace("Hello", "~"))
        events = named_events(call(server, "POST", route, json.dumps(body | {"stream": True})).content)
    error = events[-1].get("response", events[-1])["error"]
    assert events[-1]["type"] == last and error.get("code", error.get("type")) in (
        "server_error",
        "api_error",
    )
    assert "Generation failed" in error["message"]
    assert len(events) == 1 or events[0]["type"] == "response.created"


@pytest.mark.parametrize(
    ("route", "body", "last"),
    [
        ("/v1/responses", RESPONSES | {"input": "Hello"}, "response.failed"),
        ("/v1/messages", MESSAGES | {"messages": HELLO}, "error"),
    ],
)
def test_a_reader_that_is_far_behind_still_gets_the_failure(tmp_path, route, body, last):
    """The model writes only one token, which is a thousand calls."""
    token = END_OF_TURN + 1
    model = make_scripted_model(tmp_path, [], token, vocab_size=token + 1, max_position_embeddings=4096)
    add_tokens(model, [hermes("weather", "{}") * 1000])
    with serve(model, *CPU, "--chat-template", TEMPLATE, "--max-queued-bytes", "16M") as server:
        content = call(server, "POST", route, json.dumps(body | {"stream": True})).content
    assert named_events(content)[-1]["type"] == last and b"outgrown the memory" in content


def test_a_reply_larger_than_a_connections_room_is_written_in_turns():
    cities = [f"{number}" * 4000 for number in range(100, 130)]
    text = "".join(hermes("weather", json.dumps({"city": city})) for city in cities)
    with agent_server(text, sizes=[len(text) // 2]) as server:
        server.post("/v1/chat/completions", messages=HELLO, max_tokens=1, **CHAT)
        assert agreed_reply(server, 1000, [])["calls"] == [("weather", {"city": city}) for city in cities]
