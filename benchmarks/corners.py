"""Loads that nobody tuned for."""

import contextlib
import dataclasses
import os
import statistics
import tempfile
import time
import urllib.request
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from rows import Row, may_fail
from serving import bench, first_token_ms, post, seconds_to_first_token, serve_random_weights
from shapes import LARGE, SHAPES, SMALL, Shape
from steps import Steps

# A model's name, shape and flags, the counts of streams, and the lengths of prompts.
ODD_STEPS = [
    (LARGE, SHAPES[LARGE], ["--max-num-seqs", "1024"], [3, 17, 40, 100, 300, 440, 1024], [100, 440]),
    (
        "Llama-3.3-70B, 8 of 80 layers",
        Shape("Llama", 8, 8192, 28672, 64, 8, 128, 128256),
        [],
        [1, 16],
        [2048],
    ),
    (f"{LARGE}, sm_80 kernels", SHAPES[LARGE], ["--portable-kernels"], [1, 16], [8192]),
]
LONG_PROMPT, SHORT_PROMPT, NEIGHBOURS = 100_000, 8192, 16
TURNS, TOOLS = 30, 100
# Not every copy of a tokenizer has a template that shows tools.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}assistant:"
)


def running_requests(url: str) -> float:
    with urllib.request.urlopen(url + "/metrics") as reply:
        return sum(float(line.split()[-1]) for line in reply if line.startswith(b"vllm:num_requests_running"))


def long_prompt_rows(url: str, baseline: float) -> Iterator[Row]:
    short = first_token_ms(url, SHORT_PROMPT)
    with ThreadPoolExecutor() as pool:
        streams = pool.submit(bench, url, NEIGHBOURS, NEIGHBOURS, 128, 1024)
        while not streams.done() and running_requests(url) < NEIGHBOURS:
            time.sleep(0.005)
        long = bench(url, 1, 1, LONG_PROMPT, 1)
    first, gap = long["median_ttft_ms"], 1000 * max(map(max, streams.result()["itls"]))
    if streams.result()["duration"] < long["duration"]:
        raise RuntimeError("the streams ended before the long prompt did")
    work = f"first token after {LONG_PROMPT}, beside {NEIGHBOURS} streams"
    yield Row(SMALL, work, "ms", first, 1.1 * baseline, library_baseline=baseline)
    yield Row(
        SMALL,
        f"their longest gap, against a prompt of {SHORT_PROMPT}",
        "ms",
        gap,
        2 * short,
        None,
        None,
        short,
    )


def chat(url: str, **fields: object) -> tuple[float, int]:
    """The ms to the first token, and the prompt's length."""
    start = time.monotonic()
    reply = post(url, "/v1/chat/completions", max_tokens=1, **fields)
    return 1000 * (time.monotonic() - start), reply["usage"]["prompt_tokens"]


def late_turn_row(url: str) -> Row:
    messages, cached = [], []
    for turn in range(TURNS):
        messages.append({"role": "user", "content": f"What happened on day {turn} of the voyage? " * 10})
        cached.append(chat(url, messages=messages)[0])
        messages.append({"role": "assistant", "content": f"On day {turn} the wind turned north. " * 30})
    anew = [chat(url, messages=messages[:-1], cache_salt=uuid.uuid4().hex) for _ in range(3)]
    late, (uncached, tokens) = statistics.median(cached[-3:]), sorted(anew)[1]
    work = f"first token of turn {TURNS} ({tokens} tokens), against no cache"
    return Row(SMALL, work, "ms", late, uncached / 4, comparison=uncached)


def new_tool() -> dict[str, Any]:
    """No cache has seen its name."""
    properties = {
        "query": {"type": "string", "description": "What to look for"},
        "limit": {"type": "integer", "minimum": 1, "maximum": 50},
        "order": {"enum": ["newest", "oldest"]},
    }
    function = {
        "name": f"find_{uuid.uuid4().hex[:8]}",
        "description": "Searches one archive, and returns the records that match.",
        "parameters": {"type": "object", "properties": properties, "required": ["query"]},
    }
    return {"type": "function", "function": function}


def tools_row(url: str, choice: str) -> Row:
    messages = [{"role": "user", "content": "Find my last order."}]
    toolboxes = [[new_tool() for _ in range(TOOLS)] for _ in range(5)]
    first, tokens = sorted(chat(url, messages=messages, tools=box, tool_choice=choice) for box in toolboxes)[
        2
    ]
    plain = first_token_ms(url, tokens)
    work = f"first token with {TOOLS} tools, {choice} ({tokens} tokens), against plain ids"
    return Row(SMALL, work, "ms", first, 1.25 * plain, comparison=plain)


def small_model_rows(bandwidth: float, tokenizer: str | None) -> Iterator[Row]:
    shape = dataclasses.replace(SHAPES[SMALL], settings={"max_position_embeddings": 131072})
    baseline = Steps(shape, bandwidth, [], [LONG_PROMPT]).prefills[LONG_PROMPT]
    flags = ["--tokenizer", tokenizer, "--chat-template", TEMPLATE] if tokenizer else []
    with serve_random_weights(shape, *flags) as url:
        with may_fail("a long prompt"):
            yield from long_prompt_rows(url, baseline)
        if not tokenizer:
            return
        with may_fail("a late turn"):
            yield late_turn_row(url)
        for choice in "auto", "required":
            with may_fail(f"tools, {choice}"):
                yield tools_row(url, choice)


def front_row(tokenizer: str) -> Row:
    """The model's steps take next to no time, so the front process and the client set the pace."""
    with serve_random_weights(Shape("Llama", 1, 256, 256, 4, 4, 64, 2048), "--tokenizer", tokenizer) as url:
        rate = bench(url, 512, 256, 16, 1000, temperature=1)["output_throughput"]
    return Row("One tiny layer", "a streamed token, 256 streams", "µs", 1e6 / rate, 5)


def drop_pages(file: BinaryIO) -> None:
    """Dirty pages stay, but are sent on their way to the disk."""
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold_start_row(folder: Path, weights: BinaryIO) -> Row:
    os.fsync(weights.fileno())
    drop_pages(weights)
    first = seconds_to_first_token(folder)
    drop_pages(weights)
    start, piece = time.monotonic(), bytearray(1 << 24)
    while os.readv(weights.fileno(), [piece]):
        pass
    read = time.monotonic() - start
    work = f"from exec to first token off a cold disk, against reading its {weights.tell() / 1e9:.1f} GB"
    return Row(f"{LARGE}, cut", work, "s", first, read + 2, comparison=read)


def warm_rows(bandwidth: float, tokenizer: str | None) -> Iterator[Row]:
    with may_fail(SMALL):
        yield from small_model_rows(bandwidth, tokenizer)
    for name, shape, flags, streams, prompts in ODD_STEPS:
        with may_fail(name):
            steps = Steps(shape, bandwidth, streams, prompts)
            with serve_random_weights(shape, *flags) as url:
                yield from steps.rows(url, name)
    if tokenizer:
        with may_fail("the front process"):
            yield front_row(tokenizer)


def corner_rows(bandwidth: float, tokenizer: str | None) -> Iterator[Row]:
    """A checkpoint can take long to reach the disk, so it does so while the other rows are timed."""
    shape = dataclasses.replace(SHAPES[LARGE], layers=4, vocabulary=16384)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as files:
        with may_fail("writing a checkpoint"):
            weights = files.enter_context(shape.write_llama_checkpoint(Path(folder)).open("rb", buffering=0))
            drop_pages(weights)
        yield from warm_rows(bandwidth, tokenizer)
        with may_fail("a cold disk"):
            yield cold_start_row(Path(folder), weights)
