"""All that a request holds counts in --max-queued-bytes. The server runs under a cap of twice that."""

import contextlib
import json
import re
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from api_support import CPU, HELLO, REPLY, add_tokens, call, complete, error_of, make_scripted_model, refusal
from checkpoints import CHAT_TEMPLATE, END_OF_TURN
from ranks import wait_until
from support import ROOT, serve
from test_http import ENDLESS, Wire, head, post
from test_overload import has_answered
from test_recovery import metric

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BUDGET = 32 << 20
SCORED = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = make_scripted_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2**19)
    template = "{{ 'a' * fill | default(0) }}" + CHAT_TEMPLATE
    flags = ("--max-queued-bytes", BUDGET, "--max-num-seqs", 128, "--chat-template", template)
    with serve(model, *CPU, *flags, env={"OMP_NUM_THREADS": "1"}) as server:
        pid = server.process.pid
        idle = int(re.search(r"VmData:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
        if idle < 2**40:  # a sanitizer maps terabytes, and keeps what is freed
            resource.prlimit(pid, resource.RLIMIT_DATA, (idle + 2 * BUDGET,) * 2)
        yield server


NEVER_FITS = {
    "scores": (400, CHAT, SCORED | {"max_tokens": 2000}),
    "choices": (400, COMPLETIONS, {"prompt": "a", "n": 128, "max_tokens": 100_000}),
    "echo": (
        400,
        COMPLETIONS,
        {"prompt": "a" * 2900, "logprobs": 20, "n": 128, "max_tokens": 0, "echo": True},
    ),
    "values": (413, COMPLETIONS, {"prompt": "a", "user": [0] * 2_000_000}),
    "values in a string": (413, COMPLETIONS, {"prompt": "a", "json_schema": json.dumps([0] * 2_000_000)}),
    "rendering": (413, CHAT, {"messages": HELLO, "chat_template_kwargs": {"fill": 60 << 20}}),
    "tokens": (413, "/tokenize", {"prompt": "a" * 8_000_000}),
    "constraint": (400, COMPLETIONS, {"prompt": "a", "json_schema": {"const": "a" * 500_000}}),
}


@pytest.mark.parametrize("name", NEVER_FITS)
def test_a_request_that_can_never_fit_is_told_so(server, name):
    status, route, body = NEVER_FITS[name]
    assert "--max-queued-bytes allows 32.0 MiB" in refusal(server, route, status, **body)["message"]
    assert complete(server, "\n")["text"] == REPLY


def named(count, **members):
    return [{"name": f"{number}"} | members for number in range(count)]


TRANSLATED = {
    "custom tools": lambda n: ("/v1/responses", {"input": "a", "tools": named(n, type="custom")}),
    "namespace": lambda n: (
        "/v1/responses",
        {"input": "a", "tools": [{"type": "namespace", "name": "n" * 200, "tools": named(n, type="custom")}]},
    ),
    "calls": lambda n: ("/v1/responses", {"input": named(n, type="custom_tool_call", call_id="")}),
    "repeated": lambda n: ("/v1/responses", {"input": "a", "stream": True, "metadata": "m" * 100 * n}),
    "images": lambda n: (
        "/v1/responses",
        {
            "input": [{"type": "function_call_output", "call_id": "", "output": [{"type": "image"}] * 3 * n}],
            "truncate_prompt_tokens": 8,
        },
    ),
    "blocks": lambda n: (
        "/v1/messages",
        {"messages": [{"role": "assistant", "content": named(n, type="tool_use", id="")}]},
    ),
}


@pytest.mark.parametrize("name", TRANSLATED)
def test_a_translated_body_is_served_or_refused_at_any_size(server, name):
    statuses = []
    for count in 1000, 16_000, 32_000, 64_000:
        route, body = TRANSLATED[name](count)
        response = call(server, "POST", route, json.dumps(body | {"max_tokens": 1}))
        statuses.append(b"--max-queued-bytes" in response.content)
    assert not statuses[0] and statuses[-1] and complete(server, "\n")["text"] == REPLY


def test_a_reply_may_be_larger_than_the_budget(server):
    response = call(server, "POST", CHAT, json.dumps(SCORED | {"max_tokens": 250}))
    assert len(response.content) > BUDGET
    choices = json.loads(response.content)["choices"]
    assert [len(choice["logprobs"]["content"]) for choice in choices] == [250] * 128


def test_unread_replies_count_and_are_kept(server):
    text = "\x01" * 30_000
    request = post({"prompt": text, "n": 128, "max_tokens": 0, "echo": True})
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(server, request)) for _ in range(12)]
        heads = [wire.response(has_body=False) for wire in wires]
        assert {each.status for each in heads} == {200, 429}
        assert complete(server, "\n")["text"] == REPLY
        for wire, each in zip(wires, heads, strict=True):
            reply = json.loads(wire.body(each.headers))
            if each.status == 200:
                assert [choice["text"] for choice in reply["choices"]] == [text] * 128


def test_the_schemas_of_waiting_requests_count(server):
    body = {"prompt": "a", "max_tokens": 1, "json_schema": {"const": 1, "examples": [0] * 60_000}}
    with contextlib.ExitStack() as stack:
        with Wire(server, post(ENDLESS | {"n": 128, "max_tokens": 3000})):
            wait_until(lambda: metric(server, "num_requests_running") == 128)
            wires = []
            while not wires or not has_answered(wires[-1]):
                assert len(wires) < 12
                wires.append(stack.enter_context(Wire(server, post(body))))
                wait_until(
                    lambda: has_answered(wires[-1]) or metric(server, "num_requests_waiting") == len(wires)
                )
            assert "--max-queued-bytes" in error_of(wires.pop().response(), 429)["message"]
        assert {wire.text() for wire in wires} == {"1"}


def test_unfinished_heads_and_bodies_count(server):
    with contextlib.ExitStack() as stack:
        for data in [head("Content-Length: 4000001") + b" " * 4_000_000] * 20 + [
            b"GET /" + b"a" * 60_000
        ] * 500:
            stack.enter_context(Wire(server, data))
        assert complete(server, "\n")["text"] == REPLY


@pytest.mark.parametrize("n", [1, 64])
def test_a_reply_that_outgrows_all_memory_fails_alone(tmp_path, n):
    """Unasked, the model writes only a token of 8 kB."""
    long = END_OF_TURN + 1
    model = make_scripted_model(tmp_path, otherwise=long, vocab_size=long + 1, max_position_embeddings=4096)
    with (
        serve(add_tokens(model, ["long" * 2000]), *CPU, "--max-queued-bytes", "16M") as server,
        ThreadPoolExecutor(1) as pool,
    ):
        body = {"prompt": "b", "n": n, "max_tokens": 4000}
        errors = [pool.submit(refusal, server, COMPLETIONS, 429, **body) for _ in range(20)]
        while not errors[-1].done():  # a connection that comes at the moment of a failure is served too
            assert call(server, "GET", "/health").status == 200
        assert all("outgrown the memory" in error.result()["message"] for error in errors)
        assert complete(server, "b", max_tokens=2)["text"] == "long" * 4000


def test_a_small_soak_in_heavy_requests():
    flags = ("--requests", "200", "--connections", "24", "--kills", "0", "--budget", "24", "--heavy", "0.5")
    output = subprocess.check_output([sys.executable, ROOT / "benchmarks" / "soak.py", *flags], timeout=300)
    assert b"heavy 200" in output and b"heavy 429" in output
