"""The front process under strain: stopping, a full queue, slow clients, heavy requests and limits."""

import contextlib
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from api_support import (
    CPU,
    HELLO,
    REPLY,
    address,
    call,
    complete,
    error_of,
    function,
    make_scripted_model,
    refusal,
    stream,
)
from checkpoints import CHAT_TEMPLATE, make_checkpoint
from ranks import status_of, wait_until, workers_of
from support import ROOT, serve
from test_http import ENDLESS, GREETING, HEALTH, Wire, head, post, streamed_text
from test_recovery import descriptor_count, metric

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# Does as much as a request asks.
TEMPLATE = (
    "{% for a in range(spin | default(0)) %}{% for b in range(spin) %}{% endfor %}{% endfor %}"
    "{{ 'a' * fill | default(0) }}{% if complaint %}{{ raise_exception(complaint) }}{% endif %}"
) + CHAT_TEMPLATE
FORGERY = '"}\r\n\r\ndata: [DONE]\n\nX-Forged: 1\x1b[2J\u2028%s%n\\'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_scripted_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2**19)


@pytest.fixture(scope="module")
def server(model):
    flags = ("--chat-template", TEMPLATE, "--enable-log-requests", "--allowed-origins", "*")
    with serve(model, *CPU, *flags, env={"OMP_NUM_THREADS": "1"}) as server:
        yield server


@pytest.fixture
def opened():
    """Opens wires that last as long as the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(Wire(*arguments))


def begin_stopping(server, ending=signal.SIGTERM):
    server.process.send_signal(ending)
    wait_until(lambda: "stopping" in server.log)


def has_answered(wire):
    return bool(select.select([wire.socket], [], [], 0)[0])


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_lets_every_request_that_has_begun_finish(model, opened, ending):
    with serve(model, *CPU, "--max-num-seqs", 1, "--shutdown-timeout", 1000) as server:
        [worker] = workers_of(server)
        with Wire(server, post(ENDLESS)):
            wait_until(lambda: metric(server, "num_requests_running") == 1)
            idle, arriving = opened(server), opened(server, post(GREETING)[:-1])
            whole = opened(server, post(GREETING))
            streamed = opened(server, post({"prompt": "\n", "stream": True}))
            wait_until(lambda: metric(server, "num_requests_waiting") == 2)
            os.kill(worker, ending)  # as a service manager does
            begin_stopping(server, ending)
            assert idle.has_ended()
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(address(server))
            arriving.socket.sendall(GREETING[-1:])
        for wire in whole, arriving:
            with wire:
                response = wire.response()
            assert REPLY.encode() in response.content and response.headers["Connection"] == "close"
        assert streamed_text(streamed.response().content) == REPLY
        assert server.process.wait(30) == 0 and "WARNING" not in server.log and not status_of(worker)


def test_a_signal_loses_no_request_that_the_kernel_holds(model):
    with serve(model, *CPU) as server, contextlib.ExitStack() as stack:
        known = [stack.enter_context(Wire(server, HEALTH)) for _ in range(20)]
        assert all(wire.response().status == 200 for wire in known)
        server.process.send_signal(signal.SIGSTOP)
        for wire in known:
            wire.socket.sendall(post(GREETING) * 2)
        fresh = [stack.enter_context(Wire(server, post(GREETING))) for _ in range(100)]
        server.process.terminate()
        server.process.send_signal(signal.SIGCONT)
        assert [wire.text() for wire in known + known + fresh] == [REPLY] * 140
        stack.close()
        assert server.process.wait(30) == 0


def test_a_second_signal_exits_at_once(model, opened):
    with serve(model, *CPU, "--shutdown-timeout", 1000) as server:
        [worker] = workers_of(server)
        opened(server, post(ENDLESS))
        wait_until(lambda: metric(server, "num_requests_running") == 1)
        os.kill(worker, signal.SIGSTOP)
        begin_stopping(server)
        server.process.terminate()
        assert server.process.wait(30) == 0
        wait_until(lambda: not status_of(worker))


def check_busy(response, flag):
    error = error_of(response, 429)
    assert flag in error["message"] and error["type"] == "RateLimitError"
    assert response.headers["Retry-After"] == "1"


def test_a_full_queue_refuses_and_loses_nothing(model, opened):
    with serve(model, *CPU, "--max-num-seqs", 1, "--max-queued-requests", 3) as server:
        with Wire(server, post(ENDLESS)):
            wait_until(lambda: metric(server, "num_requests_running") == 1)
            waiting = [opened(server, post({"prompt": "\n", "n": n})) for n in (1, 2)]
            wait_until(lambda: metric(server, "num_requests_waiting") == 3)
            late = opened(server, post({"prompt": "\n", "stream": True}))
            check_busy(late.response(), "--max-queued-requests")
            assert call(server, "GET", "/health").status == 200
        assert [wire.text() for wire in waiting] == [REPLY] * 2
        late.socket.sendall(post(GREETING))
        assert late.text() == REPLY


def test_the_queue_counts_a_requests_own_choices(model):
    with serve(model, *CPU, "--max-num-seqs", 2, "--max-queued-requests", 4) as server:
        assert len(server.post(COMPLETIONS, prompt="\n", n=6)["choices"]) == 6
        assert "--max-queued-requests is 4" in refusal(server, COMPLETIONS, prompt="\n", n=7)["message"]
        with Wire(server, post(ENDLESS)):
            wait_until(lambda: metric(server, "num_requests_running") == 1)
            check_busy(call(server, "POST", COMPLETIONS, json.dumps({"prompt": "\n", "n": 6})), "-requests")
            assert complete(server, "\n")["text"] == REPLY


def test_the_loop_escapes_an_echo_only_as_it_is_read(server):
    """Escaping it all at once would keep the loop from every other client."""
    pid, text = server.process.pid, "\x01" * 60_000

    def loop_nanoseconds():
        return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0])

    start = loop_nanoseconds()
    with Wire(server, post({"prompt": text, "n": 128, "max_tokens": 0, "echo": True})) as wire:
        headers = wire.response(has_body=False).headers
        assert call(server, "GET", "/health").status == 200
        unread = loop_nanoseconds() - start
        choices = json.loads(wire.body(headers))["choices"]
    assert [choice["text"] for choice in choices] == [text] * 128
    assert unread < 0.75 * (loop_nanoseconds() - start)


def test_many_biases_hold_up_nobody_else(tmp_path):
    """The device's table holds 32 such lists."""
    vocabulary = 2**15
    model = make_checkpoint(
        tmp_path, vocab_size=vocabulary, num_hidden_layers=1, max_position_embeddings=2**15
    )
    biases = dict.fromkeys(range(vocabulary), -1) | {ord("a"): 100}
    heavy = {"prompt": "x", "max_tokens": 30_000, "logit_bias": biases}
    with serve(model, *CPU, env={"OMP_NUM_THREADS": "1"}) as server, contextlib.ExitStack() as stack:
        stack.enter_context(Wire(server, post(heavy | {"n": 40})))
        wait_until(lambda: metric(server, "num_requests_running") == 40)
        assert (
            complete(server, "x", max_tokens=2, logit_bias=biases | {ord("a"): 0, ord("b"): 100})["text"]
            == "bb"
        )
        for _ in range(34):
            stack.enter_context(Wire(server, post(heavy)))
        wait_until(lambda: metric(server, "num_requests_running") == 74)
        assert complete(server, "x", max_tokens=2, logit_bias={ord("c"): 100})["text"] == "cc"
        assert server.post(COMPLETIONS, prompt="x", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_large_requests_share_a_budget_of_memory(model):
    large = GREETING + b" " * 300_000
    copied = json.dumps({"prompt": "a" * 400, "n": 100, "max_tokens": 1})
    with serve(model, *CPU, "--max-queued-bytes", "200k") as server:
        with Wire(server, post(ENDLESS | {"user": "a" * 150_000, "stream": True})) as wire:
            wait_until(lambda: has_answered(wire))  # it fits only alone, and not beside a reply of /metrics
            wait_until(lambda: metric(server, "num_requests_running") == 1)
            for body in large, copied:
                check_busy(call(server, "POST", COMPLETIONS, body), "--max-queued-bytes")
            assert complete(server, "\n")["text"] == REPLY
        wait_until(lambda: metric(server, "num_requests_running") == 0)
        assert [call(server, "POST", COMPLETIONS, body).status for body in (large, copied)] == [200, 200]


def test_a_trickle_is_dropped_but_a_slow_upload_is_not(model, opened):
    with serve(model, *CPU, "--idle-timeout", 0.5) as server:
        trickles = [opened(server, start) for start in (b"GET /", head("Content-Length: 100000"))]
        upload = opened(server, head("Transfer-Encoding: chunked"))
        for _ in range(24):
            upload.socket.sendall(b"400\r\n" + b" " * 1024 + b"\r\n")
            for wire in trickles:
                with contextlib.suppress(ConnectionError):
                    wire.socket.send(b"a")
            time.sleep(0.05)
        assert all(map(has_answered, trickles))
        upload.socket.sendall(b"%x\r\n%s\r\n0\r\n\r\n" % (len(GREETING), GREETING))
        assert upload.text() == REPLY


def test_running_out_of_descriptors_harms_only_new_connections(model):
    with serve(model, *CPU) as server, Wire(server, HEALTH) as early:
        assert early.response().status == 200
        most = descriptor_count(server) + 4
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (most, most))
        with contextlib.ExitStack() as stack:
            wires = [stack.enter_context(Wire(server)) for _ in range(40)]
            assert wires[-1].has_ended()
            early.socket.sendall(post({"messages": HELLO, "regex": "Hi"}, route=CHAT))
            assert json.loads(early.response().content)["choices"][0]["message"]["content"] == "Hi"
        wait_until(lambda: descriptor_count(server) <= most - 4)
        assert complete(server, "\n")["text"] == REPLY


def chat_with(**variables):
    return {"messages": HELLO, "chat_template_kwargs": variables}


def test_slow_templates_hold_up_only_their_like(server):
    request = post(chat_with(spin=3000) | {"user": "a" * 300_000}, route=CHAT)
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(server, request)) for _ in range(40)]
        assert server.post(CHAT, messages=HELLO, regex="Hi")["choices"][0]["message"]["content"] == "Hi"
        assert sum(map(has_answered, wires)) < 30


def test_long_lists_are_copied_beside_the_loop_for_clients_that_stay_or_leave(server):
    fields = {"prompt": "\n", "n": 128, "max_tokens": 2, "allowed_token_ids": [ord("z")] * 20_000}
    for delay in range(20):
        with Wire(server, post(fields)):
            time.sleep(delay / 1000)
    assert [choice["text"] for choice in server.post(COMPLETIONS, **fields)["choices"]] == ["zz"] * 128
    wait_until(lambda: metric(server, "num_requests_running") == metric(server, "num_requests_waiting") == 0)


def test_a_pipelined_flood_takes_turns_with_others(server, opened):
    flood, other = opened(server, HEALTH), opened(server, HEALTH)
    assert flood.response().status == other.response().status == 200
    before = len(server.log)
    server.process.send_signal(signal.SIGSTOP)
    flood.socket.sendall(post({"tokens": []}, route="/detokenize") * 200)
    other.socket.sendall(post(b""))
    server.process.send_signal(signal.SIGCONT)
    assert other.response().status == 400 and all(flood.response().status == 200 for _ in range(200))
    assert server.log[before:].partition(COMPLETIONS)[0].count("/detokenize") <= 32


def ambiguous(count):
    """Objects that all match at once, to the end of their string."""
    texts = [{"type": "string", "maxLength": 1000 + i} for i in range(count)]
    return {"anyOf": [function("", a=text)["function"]["parameters"] for text in texts]}


def wasted_draws(server):
    useful = metric(server, "generation_tokens_total") + metric(server, "prompt_tokens_total")
    return metric(server, "iteration_tokens_total_sum") - useful


def test_a_slow_schema_makes_way_and_keeps_its_answer(server):
    """Each of its masks takes several bursts, after which the other choices must wait."""
    fields = {
        "max_tokens": 12,
        "seed": 1,
        "n": 4,
        "logit_bias": {ord(c): -100 for c in '" \n'},
        "logprobs": 1,
    }
    fields["json_schema"] = ambiguous(1500)
    before = wasted_draws(server)
    with Wire(server, post(ENDLESS)):
        wait_until(lambda: metric(server, "num_requests_running") == 1)
        crowded = server.post(COMPLETIONS, prompt="a", **fields)["choices"]
    assert crowded == server.post(COMPLETIONS, prompt="a", **fields)["choices"]
    assert wasted_draws(server) > before


def test_a_schema_too_ambiguous_to_follow_fails_alone(server):
    error = refusal(server, COMPLETIONS, prompt="a", max_tokens=100, json_schema=ambiguous(7000))
    assert "limit of 10 million steps" in error["message"]
    assert complete(server, "\n", regex="Hi")["text"] == "Hi"


LIMITS = {
    "depth": ({"user": json.loads("[" * 128 + "]" * 128)}, "128"),
    "n": ({"n": 129}, "n must be from 1 to 128"),
    "choices": ({"prompt": ["a"] * 17, "n": 128}, "the most is 2048"),
    "copied prompts": ({"prompt": "a" * (2**17 + 1), "n": 128}, "the most is 16777216"),
    "copied lists": ({"allowed_token_ids": [1] * 2**17, "n": 128}, "the most is 16777216"),
    "stop strings": ({"stop": ["a"] * 257}, "the most is 256"),
    "stop string": ({"stop": "a" * 4097}, "4096 bytes"),
    "stop tokens": ({"stop_token_ids": [1] * 1025}, "the most is 1024"),
    "schema": ({"json_schema": {"const": "a" * 2**20}}, "the limit is 1048576"),
    "template work": (chat_with(spin=10**5), "steps"),
    "template output": (chat_with(fill=2**26 + 1), "64 MiB"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_refusal_names_its_limit(server, name):
    fields, words = LIMITS[name]
    route = CHAT if "messages" in fields else COMPLETIONS
    assert words in refusal(server, route, **{"prompt": "a"} | fields)["message"]


def test_a_clients_text_stays_text_in_replies_and_out_of_logs_and_metrics(server):
    events = stream(server, COMPLETIONS, prompt=FORGERY, echo=True, max_tokens=1, logprobs=0, user=FORGERY)
    assert events[0]["choices"][0]["text"].startswith(FORGERY)
    [choice] = server.post(COMPLETIONS, prompt="a", max_tokens=99, guided_choice=[FORGERY], stop=FORGERY)[
        "choices"
    ]
    assert choice["stop_reason"] == FORGERY
    for status, route, body in [
        (404, COMPLETIONS, {"prompt": "a", "model": FORGERY}),
        (400, COMPLETIONS, {"prompt": "a", "logit_bias": {FORGERY: 1}}),
        (400, COMPLETIONS, {"prompt": "a", "json_schema": {"$ref": FORGERY}}),
        (400, CHAT, chat_with(complaint=FORGERY)),
    ]:
        message = refusal(server, route, status, **body)["message"]
        assert "X-Forged" in message and min(message) >= " "
    assert "Forged" not in server.log and b"Forged" not in call(server, "GET", "/metrics").content


@pytest.mark.parametrize("name", [b"Origin", b"Access-Control-Request-Headers"])
@pytest.mark.parametrize("gap", [b"\r", b"\n", b"\r\n ", b"\r\n\t", b"\0", b"\x85", b"%0d%0a"])
def test_a_reflected_header_cannot_add_another(server, name, gap):
    with Wire(server, b"OPTIONS / HTTP/1.1\r\n%s: a%sX-Forged: 1\r\n\r\n" % (name, gap)) as wire:
        headers = wire.response().headers
    assert "X-Forged" not in headers and not any(set(value) & set("\r\n\0") for value in headers.values())


def test_a_small_soak():
    flags = ("--requests", "1500", "--connections", "100", "--kills", "1", "--most-growth", "inf")
    command = [sys.executable, ROOT / "benchmarks" / "soak.py", *flags]
    assert "worker_restarts_total: 1\n" in subprocess.check_output(command, text=True, timeout=300)
