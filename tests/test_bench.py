"""`lockstep bench`, against a mock that records what it is sent and against the real server."""

import contextlib
import json
import os
import pty
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from checkpoints import END_OF_TEXT, make_checkpoint
from support import LOCKSTEP, serve

SMALL = ["--num-prompts", 6, "--random-input-len", 12, "--random-output-len", 5]
# Generated text that looks like the protocol.
PIECE = 'é"error":{"choices":[{\n'


def event(value):
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"


def whole_stream(body):
    chat = "messages" in body
    count = body["max_completion_tokens" if chat else "max_tokens"]
    choice = {"delta": {"content": PIECE}} if chat else {"text": PIECE}
    prompt = body["messages"][0]["content"] if chat else body["prompt"]
    usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
    token = event({"choices": [choice], "usage": None})
    return [token] * count + [event({"choices": [], "usage": usage}), "data: [DONE]\n\n"]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, parts):
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for part in parts:
            data = part.encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def refuse(self, status, message):
        self.answer(status, [json.dumps({"error": {"message": message}})])

    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            self.refuse(401, "Unauthorized")
        else:
            self.answer(200, [json.dumps({"data": [{"id": "org/mock", **self.server.card}]})])

    def do_POST(self):
        mock = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize" and mock.tokenizes:
            self.answer(200, [json.dumps({"tokens": list(body["prompt"].encode())})])
        elif self.path == "/detokenize" and mock.tokenizes:
            self.answer(200, [json.dumps({"prompt": bytes(body["tokens"]).decode()})])
        elif self.path in ("/v1/completions", "/v1/chat/completions"):
            mock.bodies.append(body)
            mock.last_headers = self.headers
            self.answer(200, mock.stream(body))
        else:
            self.refuse(404, "no such route")


class Mock(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.card, self.tokenizes, self.key = {"vocab_size": 7}, False, None
        self.stream, self.bodies = whole_stream, []

    def handle_error(self, *_):
        """The client hangs up on a stream that has failed."""


@pytest.fixture
def mock():
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def bench(tmp_path):
    """Runs it, and returns the process with the saved result, if any, as its `result`."""

    def run(url, *flags, status=0, env=None, stderr=subprocess.PIPE):
        for old in tmp_path.glob("*.json"):
            old.unlink()
        process = subprocess.run(
            [LOCKSTEP, "bench", "serve", "--base-url", url, "--save-result", *map(str, [*SMALL, *flags])],
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            cwd=tmp_path,
            env={**os.environ, "no_proxy": "*", "OPENAI_API_KEY": "", **(env or {})},
            timeout=120,
        )
        assert process.returncode == status and "Sanitizer" not in (process.stderr or ""), process.stderr
        process.path = next(tmp_path.glob("*.json"), None)
        process.result = process.path and json.loads(process.path.read_text())
        return process

    return run


def test_requests_carry_valid_ids_and_no_sampling_of_their_own(mock, bench):
    run = bench(mock.url + "/v1/")
    assert len({tuple(body["prompt"]) for body in mock.bodies}) == 6
    for body in mock.bodies:
        prompt = body.pop("prompt")
        assert len(prompt) == 12 and set(prompt) <= set(range(7))
        assert body == {
            "model": "org/mock",
            "max_tokens": 5,
            "stream": True,
            "stream_options": {"include_usage": True},
            "ignore_eos": True,
            "repetition_penalty": 1,
        }
    assert run.path.name.startswith("openai-infqps-mock-")
    expected = {"completed": 6, "failed": 0, "total_input_tokens": 72, "total_output_tokens": 30}
    expected |= {"request_rate": "inf", "max_concurrency": None, "request_goodput": None}
    assert run.result.items() >= expected.items() and "itls" not in run.result
    assert run.stdout.startswith("============ Serving Benchmark Result ============\n")
    assert "\nTotal generated tokens:                  30        \n" in run.stdout


def test_flags_reach_the_request_and_the_result(mock, bench):
    flags = "--temperature 0.7 --top-p 0.9 --top-k -1 --min-p 0.05 --no-ignore-eos --header X-Team=a=b"
    flags += " --model folder --served-model-name org/mock --label trial --metadata tp=2"
    run = bench(mock.url, *flags.split(), "--extra-body", '{"min_p": 0.5, "stop": ["x"]}')
    expected = {"temperature": 0.7, "top_p": 0.9, "top_k": -1, "min_p": 0.5, "stop": ["x"]}
    assert mock.bodies[0].items() >= expected.items() and "ignore_eos" not in mock.bodies[0]
    assert isinstance(mock.bodies[0]["top_k"], int) and mock.last_headers["X-Team"] == "a=b"
    assert run.result.items() >= {"model_id": "folder", "label": "trial", "tp": "2"}.items()


def test_lengths_vary_after_one_prefix_and_the_seed_decides(mock, bench):
    def bodies(*flags):
        mock.bodies = []
        shape = "--num-prompts 150 --random-range-ratio 0.5 --random-prefix-len 9 --max-concurrency 1"
        assert bench(mock.url, *shape.split(), *flags).result["completed"] == 150
        return mock.bodies

    first = bodies()
    assert {len(body["prompt"]) for body in first} == set(range(9 + 6, 9 + 19))
    assert {body["max_tokens"] for body in first} == set(range(2, 9))
    assert len({tuple(body["prompt"][:9]) for body in first}) == 1
    warmed = bodies("--num-warmups", 3)
    assert warmed[3:] == first and not any(body in first for body in warmed[:3])
    assert bodies("--seed", 1) != first


def test_figures_follow_from_each_requests_times(mock, bench):
    together = threading.Barrier(4)

    def in_step(body):
        for part in whole_stream(body):
            together.wait(60)
            yield part
            threading.Event().wait(0.002)

    mock.stream = in_step
    flags = "--num-prompts 4 --random-output-len 40 --save-detailed --metric-percentiles 25,99.9"
    run = bench(mock.url, *flags.split(), "--goodput", "ttft:100000", "e2el:100000")
    result = run.result
    ttfts, itls = np.array(result["ttfts"]), np.array(result["itls"])
    samples = {"ttft": ttfts, "itl": itls, "tpot": itls.sum(1) / 39, "e2el": ttfts + itls.sum(1)}
    for metric, seconds in samples.items():
        expected = {"mean": seconds.mean(), "std": seconds.std(), "median": np.median(seconds)}
        expected |= {"p25": np.percentile(seconds, 25), "p99.9": np.percentile(seconds, 99.9)}
        for statistic, value in expected.items():
            assert result[f"{statistic}_{metric}_ms"] == pytest.approx(1000 * value, abs=1e-4)
    assert result["generated_texts"] == [PIECE * 40] * 4 and result["errors"] == [""] * 4
    assert result["output_throughput"] == pytest.approx(160 / result["duration"])
    assert result["request_goodput"] == result["request_throughput"]
    assert result["max_concurrent_requests"] == 4

    firsts = (result["start_times"] + ttfts)[:, None]
    times = np.hstack([firsts, firsts + itls.cumsum(1)])
    steady = itls[(times[:, :-1] >= firsts.max()) & (times[:, 1:] <= times[:, -1].min())]
    assert result["median_steady_itl_ms"] == pytest.approx(1000 * np.median(steady), abs=1e-4)
    assert "Median steady ITL (ms):" in run.stdout and "P99.9 TPOT (ms):" in run.stdout
    assert "E2EL" not in run.stdout


def test_requests_one_at_a_time_have_no_steady_state(mock, bench):
    result = bench(mock.url, "--max-concurrency", 1, "--goodput", "e2el:0").result
    assert result["max_concurrent_requests"] == 1 and "median_steady_itl_ms" not in result
    assert result["request_goodput"] == 0


@pytest.mark.parametrize("burstiness", ["0.2", "1", "inf"])
def test_no_request_is_sent_before_its_time(mock, bench, burstiness):
    run = bench(mock.url, "--request-rate", 30, "--burstiness", burstiness, "--save-detailed")
    starts = np.array(run.result["start_times"])
    assert starts[-1] >= 6 / 30 - 1e-9
    assert burstiness != "inf" or all(starts >= np.arange(1, 7) / 30 - 1e-9)


def test_a_stream_may_be_spelled_and_cut_any_way(mock, bench):
    text = ": ping\r\n\r\n" + 'event: x\r\ndata:{ "choices": [ {"text": "a"} ] }\r\n\r\n' * 3
    mock.stream = lambda _: list(text + "data: [DONE]\r\n\r\n")
    result = bench(mock.url).result
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (72, 18)


def test_usage_counts_tokens_that_share_an_event(mock, bench):
    usage = {"prompt_tokens": 13, "completion_tokens": 9}
    mock.stream = lambda _: [event({"choices": [{"text": "abc"}], "usage": usage}), "data: [DONE]\n\n"]
    result = bench(mock.url).result
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (78, 54)


def test_a_server_with_no_stated_vocabulary_is_asked_for_ids_and_text(mock, bench):
    mock.card, mock.tokenizes = {}, True
    bench(mock.url)
    assert all(len(body["prompt"]) == 12 and max(body["prompt"]) < 128 for body in mock.bodies)
    result = bench(mock.url, "--backend", "openai-chat", "--save-detailed").result
    assert result["input_lens"] == [12] * 6 and result["generated_texts"] == [PIECE * 5] * 6


def test_a_server_with_no_tokenizer_gets_words_and_a_warning(mock, bench):
    mock.card = {}
    assert "--tokenizer" in bench(mock.url).stderr
    assert [len(body["prompt"].split()) for body in mock.bodies] == [12] * 6


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([event({"choices": [{}]}), event({"error": {"message": "out of luck"}})], "out of luck"),
        ([event({"choices": [{}]})], "ended before its [DONE]"),
        (['{"choices":[{"text":"not streamed"}]}'], "not a stream"),
        (["data: {oops\n\n"], "not JSON"),
    ],
)
def test_a_failed_request_is_named_counted_and_sets_the_status(mock, bench, parts, cause):
    mock.stream = lambda body: parts if len(mock.bodies) == 2 else whole_stream(body)
    run = bench(mock.url, "--max-concurrency", 1, status=1)
    assert cause in run.stderr and "1 of 6 requests" in run.stderr
    assert (run.result["completed"], run.result["failed"], run.result["total_output_tokens"]) == (5, 1, 25)


def test_a_refusal_is_quoted_once(mock, bench):
    assert bench(mock.url, "--endpoint", "/x", status=1).stderr.count("HTTP 404: no such route") == 1
    assert "a warm-up failed" in bench(mock.url, "--endpoint", "/x", "--num-warmups", 1, status=1).stderr


def test_the_key_comes_from_the_environment(mock, bench):
    mock.key = "sesame"
    assert "OPENAI_API_KEY" in bench(mock.url, status=1).stderr
    run = bench(mock.url, env={"OPENAI_API_KEY": "sesame"})
    assert mock.last_headers["Authorization"] == "Bearer sesame"
    assert "sesame" not in run.stdout + run.stderr + run.path.read_text()


def test_a_header_flag_replaces_the_usual_header(mock, bench):
    mock.key = "sesame"
    headers = ["authorization=Bearer sesame", "Content-Type=text/json"]
    bench(mock.url, "--header", *headers, env={"OPENAI_API_KEY": "another"})
    assert mock.last_headers.get_all("Content-Type") == ["text/json"]


def test_no_server_is_one_line(bench):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        run = bench(f"http://127.0.0.1:{unlistening.getsockname()[1]}", status=1)
    assert run.stderr.count("\n") == 1 and "start the server" in run.stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--request-rate 0",
        "--dataset-name sharegpt",
        "--goodput itl:5",
        "--goodput ttft",
        "--metric-percentiles 50,101",
        "--percentile-metrics ttft,speed",
        "--metadata alone",
        "--endpoint /v1/chat/completions",
        "--num-prompts 9000000 --random-input-len 9000",
    ],
)
def test_a_bad_flag_is_named(mock, bench, flags):
    assert flags.split()[0] in bench(mock.url, *flags.split(), status=2).stderr


def test_a_result_that_cannot_be_written_stops_the_run_before_it_starts(mock, bench):
    assert "cannot write" in bench(mock.url, "--result-filename", "absent/x", status=1).stderr
    assert not mock.bodies


def test_results_can_be_appended_in_a_new_folder(mock, bench, tmp_path):
    for _ in range(2):
        bench(mock.url, "--result-dir", "my runs/a", "--result-filename", "all.jsonl", "--append-result")
    lines = (tmp_path / "my runs/a" / "all.jsonl").read_text().splitlines()
    assert [json.loads(line)["completed"] for line in lines] == [6, 6]


def test_a_terminal_gets_a_progress_bar(mock, bench):
    screen, terminal = pty.openpty()
    bench(mock.url, stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as reader:
        while part := reader.read(4096):
            shown += part
    assert b"[####################] 100% 6/6" in shown


def test_the_real_server(bench, tmp_path):
    model = make_checkpoint(tmp_path / "model")
    with serve(model, "--device", "cpu") as server:
        for flags in [], ["--tokenizer", model], ["--temperature", 0.7, "--top-p", 0.9, "--top-k", 5]:
            result = bench(server.url, "--save-detailed", *flags).result
            assert result["input_lens"] == [12] * 6 and result["output_lens"] == [5] * 6
        result = bench(server.url, "--backend", "openai-chat", "--save-detailed").result
        template_tokens = len("user\n\nassistant\n") + 3
        assert result["input_lens"] == [12 + template_tokens] * 6 and result["output_lens"] == [5] * 6
        assert "maximum context length" in bench(server.url, "--random-input-len", 5000, status=1).stderr


def test_the_real_server_with_dummy_weights_and_no_tokenizer(bench, tmp_path):
    model = make_checkpoint(tmp_path / "model", files=0)
    for path in model.glob("tokenizer*"):
        path.unlink()
    with serve(model, "--device", "cpu", "--load-format", "dummy") as server:
        result = bench(server.url, "--save-detailed").result
    assert result["total_input_tokens"] == 72 and [len(gaps) for gaps in result["itls"]] == [4] * 6


def test_a_local_tokenizer_gives_no_special_ids(mock, bench, tmp_path):
    mock.card = {}
    model = make_checkpoint(tmp_path / "model", files=0)
    bench(mock.url, "--tokenizer", model, "--random-input-len", 2000)
    assert {token for body in mock.bodies for token in body["prompt"]} == set(range(END_OF_TEXT))
    assert bench(mock.url, "--tokenizer", model, "--backend", "openai-chat").result["completed"] == 6
