"""The wire: how requests arrive, how connections end, and who may call."""

import contextlib
import http.client
import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from api_support import (
    CPU,
    HELLO,
    REPLY,
    address,
    call,
    complete,
    error_of,
    make_scripted_model,
    parse_events,
)
from ranks import wait_until
from support import serve
from test_recovery import metric

HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
GREETING = json.dumps({"prompt": "\n"}).encode()
# Would hold the only place in the batch for far longer than any test waits.
ENDLESS = {"prompt": "x", "max_tokens": 500_000}
PAGE = "https://chat.example"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_scripted_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2**19)


@pytest.fixture(scope="module")
def server(model):
    with serve(model, *CPU, "--max-num-seqs", 1) as server:
        yield server


@pytest.fixture(scope="module")
def guarded(model):
    flags = ("--api-key", "first", "second", "--allowed-origins", json.dumps([PAGE]), "--max-model-len", 64)
    with serve(model, *CPU, *flags, env={"VLLM_API_KEY": "unused"}) as server:
        yield server


class Wire:
    """A raw connection, whose responses are read one after another."""

    def __init__(self, server, data=b""):
        self.socket = socket.create_connection(address(server), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")
        self.socket.sendall(data)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def response(self, has_body=True):
        response = SimpleNamespace()
        response.status = int(self.file.readline().split()[1])
        response.headers = http.client.parse_headers(self.file)
        response.content = self.body(response.headers) if has_body else None
        return response

    def body(self, headers):
        if headers["Transfer-Encoding"] != "chunked":
            return self.file.read(int(headers.get("Content-Length", -1)))
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(self.file.read(int(self.file.readline(), 16)))
            assert self.file.read(2) == b"\r\n"
        return b"".join(chunks)

    def text(self):
        return json.loads(self.response().content)["choices"][0]["text"]

    def has_ended(self):
        return self.file.read(1) == b""


def head(*headers, route="/v1/completions", version="1.1"):
    return "\r\n".join([f"POST {route} HTTP/{version}", "Host: localhost", *headers, "", ""]).encode()


def post(body, *headers, **options):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head(f"Content-Length: {len(body)}", *headers, **options) + body


def streamed_text(content):
    return "".join(event["choices"][0]["text"] for event in parse_events(content))


@pytest.mark.parametrize("options", [[], ["--http2"], ["--http1.0"], ["-H", "Transfer-Encoding: chunked"]])
def test_plain_curl(server, options):
    body = json.dumps({"messages": HELLO, "stream": True})
    command = ["curl", "-sSf", "--noproxy", "*", *options, server.url + "/v1/chat/completions", "-d", body]
    events = parse_events(subprocess.check_output(command, timeout=30))
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == REPLY


def test_pipelined_requests_are_answered_in_order(server):
    upgrade = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQ")
    requests = [
        post({"prompt": "\n", "stream": True}),
        b"HEAD /v1/models HTTP/1.1\r\n\r\n",
        post(GREETING + b" " * 3_000_000),
        post(b"{") + b"\r\n",
        post(b"", *upgrade),
        post(GREETING, *upgrade),
        post(GREETING, "Connection: close"),
        HEALTH,
    ]
    with Wire(server, b"".join(requests)) as wire:
        assert streamed_text(wire.response().content) == REPLY
        assert wire.response(has_body=False).status == 200
        assert wire.text() == REPLY
        assert wire.response().status == wire.response().status == 400
        assert wire.text() == wire.text() == REPLY
        assert wire.has_ended()


def test_a_flood_of_requests_waits_for_its_reader(server):
    count = 40_000
    with Wire(server) as wire, ThreadPoolExecutor() as pool:
        pool.submit(wire.socket.sendall, b"GET /v1/models HTTP/1.1\r\n\r\n" * count)
        assert complete(server, "\n")["text"] == REPLY
        assert (
            sum(line.endswith(b" 200 OK\r\n") for _, line in zip(range(4 * count), wire.file, strict=False))
            == count
        )


def test_a_chunked_request_sent_byte_by_byte(server):
    chunks = b"".join(b"%x;note\r\n%s\r\n" % (len(part), part) for part in (GREETING[:5], GREETING[5:]))
    with Wire(server) as wire:
        for byte in head("Transfer-Encoding: chunked", "Empty:") + chunks + b"0\r\nOrigin: late\r\n\r\n":
            wire.socket.send(bytes([byte]))
            assert call(server, "GET", "/health").status == 200  # by now the byte has been read
        assert wire.text() == REPLY


def test_expect_continue(server):
    with Wire(server, head(f"Content-Length: {len(GREETING)}", "expect: 100-Continue")) as wire:
        assert wire.response(has_body=False).status == 100
        wire.socket.sendall(GREETING)
        assert wire.text() == REPLY


def test_an_http_1_0_stream_has_no_chunks_and_ends_by_closing(server):
    with Wire(
        server, post({"prompt": "\n", "stream": True}, "Connection: keep-alive", version="1.0")
    ) as wire:
        response = wire.response()
    assert "Transfer-Encoding" not in response.headers and streamed_text(response.content) == REPLY


def test_a_client_that_has_finished_sending_still_gets_ready_replies(server):
    with Wire(server, HEALTH * 2) as wire:
        wire.socket.shutdown(socket.SHUT_WR)
        assert wire.response().status == wire.response().status == 200 and wire.has_ended()


UNREADABLE = {
    "not http": (400, b"\x16\x03\x01 hello\r\n\r\n"),
    "http/2": (400, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
    "two lengths": (400, head("Content-Length: 2", "Transfer-Encoding: chunked")),
    "bad chunk": (400, head("Transfer-Encoding: chunked") + b"zz\r\n"),
    "long header": (431, head("Cookie: " + "a" * 70_000)),
    "long target": (431, head(route="/" + "a" * 70_000)),
    "long body announced": (413, head(f"Content-Length: {2**25 + 1}", "Expect: 100-continue")),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_request_is_refused_and_ends_its_connection(server, name):
    status, data = UNREADABLE[name]
    with Wire(server, data) as wire:
        error_of(wire.response(), status)
        assert wire.has_ended()


def test_a_client_that_sends_too_much_before_reading_still_learns_why(server):
    for body in (b" " * (2**25 + 1), [b" " * 2**20] * 33):
        assert "33554432 bytes" in error_of(call(server, "POST", "/v1/completions", body), 413)["message"]


def test_wrong_routes_methods_and_encodings(server):
    assert error_of(call(server, "GET", "/v1/nothing"), 404)["type"] == "NotFoundError"
    response = call(server, "GET", "/v1/completions")
    assert error_of(response, 405) and response.headers["Allow"] == "POST"
    assert error_of(call(server, "POST", "/v1/completions", GREETING, Content_Encoding="gzip"), 415)


@pytest.mark.parametrize("fields", [{"stream": True}, {}, {"n": 3}, {"user": "a" * 100_000}], ids=range(4))
def test_leaving_cancels_the_generation(server, fields):
    with Wire(server, post(ENDLESS | fields)):
        assert call(server, "GET", "/health").status == 200
    with Wire(server, post(GREETING)) as wire:
        assert wire.text() == REPLY


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_after_sending_more_than_is_read_cancels_too(server, stream):
    with Wire(server, post(ENDLESS)):  # so that the next has nothing to write
        wait_until(lambda: metric(server, "num_requests_running") == 1)
        with Wire(server, post(ENDLESS | {"stream": stream})) as wire:
            wait_until(lambda: metric(server, "num_requests_waiting") == 1)
            wire.socket.settimeout(0.3)
            if stream:
                wire.response(has_body=False)
            with contextlib.suppress(TimeoutError):
                wire.socket.sendall(b" " * 2**25)
        wait_until(lambda: metric(server, "num_requests_waiting") == 0)


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_client_that_has_finished_sending_gets_its_generations(server, version):
    with contextlib.ExitStack() as stack:
        with Wire(server, post(ENDLESS)):
            wait_until(lambda: metric(server, "num_requests_running") == 1)
            bodies = [{"prompt": "\n", "stream": stream} for stream in (False, True)]
            whole, streamed = [
                stack.enter_context(Wire(server, post(body, version=version))) for body in bodies
            ]
            for wire in whole, streamed:
                wire.socket.shutdown(socket.SHUT_WR)
            wait_until(lambda: metric(server, "num_requests_waiting") == 2)
        assert whole.text() == streamed_text(streamed.response().content) == REPLY
        assert whole.has_ended() and streamed.has_ended()


def test_a_client_that_reads_slowly_is_not_idle(model):
    """The kernel's buffer would take many timeouts to make room for more."""
    fields = {"prompt": "a" * 100_000, "echo": True, "n": 64, "max_tokens": 0}
    with serve(model, *CPU, "--idle-timeout", 1) as server, socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(address(server))
        client.sendall(post(fields, "Connection: close"))
        received = b""
        for _ in range(60):
            received += client.recv(4096)
            time.sleep(0.05)
        received += client.makefile("rb").read()
    choices = json.loads(received.partition(b"\r\n\r\n")[2])["choices"]
    assert [choice["text"] for choice in choices] == [fields["prompt"]] * 64


def test_a_stop_string_cancels_the_generation(server):
    with Wire(server, post(ENDLESS | {"stop": "zx"}) + post(GREETING)) as wire:
        assert (wire.text(), wire.text()) == ("y", REPLY)


def serve_long_chunks(model, size, *flags):
    """Every chunk carries the model's name."""
    return serve(model, *CPU, "--max-num-seqs", 1, "--served-model-name", "m" * size, *flags)


def test_silent_clients_are_dropped_but_waiting_ones_are_not(model):
    with serve_long_chunks(model, 10_000, "--idle-timeout", 0.3) as server, contextlib.ExitStack() as stack:
        deaf = stack.enter_context(Wire(server, post(ENDLESS | {"stream": True})))
        assert deaf.response(has_body=False).status == 200
        waiting = stack.enter_context(Wire(server, post(GREETING)))
        silent = [stack.enter_context(Wire(server, data)) for data in (b"", HEALTH[:9], post(GREETING)[:-1])]
        assert all(wire.has_ended() for wire in silent)
        assert waiting.text() == REPLY  # only once the client that does not read is gone
        assert waiting.has_ended()


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_a_stream_far_ahead_of_its_reader_loses_nothing(model, route):
    """A chunk for each token would make 200 MB."""
    chat = "chat" in route
    fields = {"n": 2, "max_tokens": 1000, "logit_bias": {"97": 100}}
    fields |= {"stream": True} | (
        {"messages": HELLO, "logprobs": True} if chat else {"prompt": "x", "logprobs": 1}
    )
    with serve_long_chunks(model, 100_000) as server, Wire(server, post(fields, route=route)) as late:
        headers = late.response(has_body=False).headers
        assert complete(server, "\n")["text"] == REPLY  # once the other has left the batch
        events = parse_events(late.body(headers))
    for index in range(2):
        parts = [choice for event in events for choice in event["choices"] if choice["index"] == index]
        assert "".join(part["delta"]["content"] if chat else part["text"] for part in parts) == "a" * 1000
        scores = [part["logprobs"]["content" if chat else "tokens"] for part in parts if part["logprobs"]]
        assert sum(map(len, scores)) == 1000 and parts[-1]["finish_reason"] == "length"


def test_many_streams_at_once(guarded):
    request = post({"prompt": "\n", "stream": True}, "Authorization: Bearer first")
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(guarded, request)) for _ in range(200)]
        assert {streamed_text(wire.response().content) for wire in wires} == {REPLY}


def test_stopping_tells_the_clients_that_wait(model):
    with contextlib.ExitStack() as stack:
        with serve(model, *CPU, "--shutdown-timeout", 0.2) as server:
            whole = stack.enter_context(Wire(server, post(ENDLESS)))
            streamed = stack.enter_context(Wire(server, post(ENDLESS | {"stream": True})))
            headers = streamed.response(has_body=False).headers
            stack.enter_context(Wire(server, post({"prompt": "x" * 500_000}, route="/tokenize")))
        error_of(whole.response(), 503)
        assert parse_events(streamed.body(headers))[-1]["error"]["code"] == 503


def test_the_key_guards_all_but_health(guarded):
    assert call(guarded, "GET", "/health").status == 200
    for route in (
        "/v1/models",
        "/v1/completions",
        "/tokenize",
        "/version",
        "/ping",
        "/nothing",
        "/health/../ping",
    ):
        assert error_of(call(guarded, "GET", route), 401)["type"] == "AuthenticationError"
    for wrong in (
        "",
        "Bearer",
        "Bearer firs",
        "Bearer firstfirst",
        "Bearer FIRST",
        "Basic first",
        "Bearer unused",
    ):
        error_of(call(guarded, "GET", "/v1/models", Authorization=wrong), 401)
    for right in ("Bearer first", "bearer second"):
        assert call(guarded, "GET", "/v1/models", Authorization=right).status == 200
    assert "second" not in guarded.log


@pytest.mark.parametrize(
    ("status", "route", "headers"),
    [
        (401, "/v1/completions", []),
        (401, "/v1/completions", ["Expect: 100-continue"]),
        (403, "/v1/completions", ["Authorization: Bearer first", "Origin: https://other.example"]),
        (405, "/health", []),
        (404, "/nothing", ["Authorization: Bearer first"]),
    ],
)
def test_a_request_that_will_be_refused_is_refused_before_its_body(guarded, status, route, headers):
    with Wire(guarded, head(f"Content-Length: {2**25}", *headers, route=route)) as wire:
        error_of(wire.response(), status)
        assert wire.has_ended()


def test_on_loopback_a_strangers_host_name_is_refused(server, guarded):
    for host in (
        "rebound.example",
        "localhost.rebound.example:80",
        "127.0.0.1.rebound.example",
        "notlocalhost.com.",
    ):
        for route in ("/v1/models", "/metrics"):
            assert "--allowed-hosts" in error_of(call(server, "GET", route, Host=host), 403)["message"]
        error_of(call(server, "POST", "/v1/completions", GREETING, Host=host, X_Forwarded_For="::1"), 403)
        error_of(call(guarded, "GET", "/metrics", Host=host), 403)
        assert call(server, "GET", "/health", Host=host).status == 200
        assert call(guarded, "GET", "/v1/models", Host=host, Authorization="Bearer first").status == 200
    local = (
        "LOCALHOST:1 localhost. a.localhost 127.0.0.2:80 [::1]:8000 10.1.2.3 upstream host.docker.internal"
    )
    assert {call(server, "GET", "/v1/models", Host=host).status for host in local.split()} == {200}
    assert call(guarded, "GET", "/metrics", Host="chat.example").status == 200


def test_a_proxys_host_name_can_be_allowed(model):
    with serve(model, *CPU, "--allowed-hosts", "llm.example") as server:
        hosts = ("LLM.example:443", "a.llm.example")
        assert [call(server, "GET", "/v1/models", Host=host).status for host in hosts] == [200, 403]


def test_metrics_do_not_show_a_path_that_the_key_hides(guarded, model):
    page = call(guarded, "GET", "/metrics").content.decode()
    assert f'model_name="{model.name}"' in page and str(model.parent) not in page


def test_only_listed_origins_may_call(server, guarded):
    error_of(call(server, "POST", "/v1/completions", GREETING, Origin=PAGE), 403)
    for method in ("GET", "OPTIONS"):
        response = call(guarded, method, "/health", Origin=PAGE + ".org")
        assert error_of(response, 403) and "Access-Control-Allow-Origin" not in response.headers

    preflight = call(
        guarded, "OPTIONS", "/v1/completions", Origin=PAGE, Access_Control_Request_Headers="authorization"
    )
    assert preflight.status == 200 and preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    streamed = json.dumps({"prompt": "\n", "stream": True})
    allowed = call(guarded, "POST", "/v1/completions", streamed, Origin=PAGE, Authorization="Bearer first")
    keyless = call(guarded, "POST", "/v1/completions", streamed, Origin=PAGE)
    assert (allowed.status, keyless.status) == (200, 401)
    assert {reply.headers["Access-Control-Allow-Origin"] for reply in (preflight, allowed, keyless)} == {PAGE}
