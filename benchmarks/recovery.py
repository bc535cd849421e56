"""How long streams pause when their worker is killed."""

import argparse
import itertools
import json
import os
import random
import signal
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from serving import children_of, serve_random_weights, server_pid
from shapes import SHAPES, Shape

STREAMS, PROMPT, REPLY = 8, 1024, 128
KILL_AFTER = 16  # tokens of every stream
TARGET_SECONDS = 5
CHOICES = SHAPES | {"tiny": Shape("Llama", 2, 128, 256, 4, 2, 32, 1000)}  # for the CPU


def token_times(url: str, prompt: list[int], under_way: threading.Event) -> list[float]:
    fields = {"max_tokens": REPLY, "ignore_eos": True, "stream": True, "return_token_ids": True}
    body = json.dumps({"prompt": prompt} | fields).encode()
    request = urllib.request.Request(url + "/v1/completions", body, {"Content-Type": "application/json"})
    times: list[float] = []
    try:
        with urllib.request.urlopen(request, timeout=120) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    for choice in json.loads(line.removeprefix(b"data: ")).get("choices", []):
                        times += [time.monotonic()] * len(choice["token_ids"])
                if len(times) >= KILL_AFTER:
                    under_way.set()
    finally:
        under_way.set()
    return times


def longest_pause(shape: Shape, *flags: str) -> float:
    prompts = [random.Random(i).choices(range(shape.vocabulary), k=PROMPT) for i in range(STREAMS)]
    under_way = [threading.Event() for _ in prompts]
    with serve_random_weights(shape, *flags) as url, ThreadPoolExecutor(STREAMS) as pool:
        worker = children_of(server_pid())[-1]
        results = pool.map(token_times, itertools.repeat(url), prompts, under_way)
        for event in under_way:
            event.wait()
        os.kill(worker, signal.SIGKILL)
        killed_at = time.monotonic()
        streams = list(results)
    counts = [len(times) for times in streams]
    if counts != [REPLY] * STREAMS:
        raise SystemExit(f"each stream was to get {REPLY} tokens, but they got {counts}")
    if all(times[-1] < killed_at for times in streams):
        raise SystemExit("the streams had ended before the kill: take a larger shape")
    return max(later - earlier for times in streams for earlier, later in itertools.pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `lockstep serve`.")
    parser.add_argument("--shape", choices=CHOICES, default="Llama-3.1-8B")
    arguments, flags = parser.parse_known_args()
    pause = longest_pause(CHOICES[arguments.shape], *flags)
    print(
        f"{arguments.shape}, {STREAMS} streams of {PROMPT} tokens, one kill: the longest pause was "
        f"{pause:.2f} s (target {TARGET_SECONDS} s), and each stream got its {REPLY} tokens"
    )


if __name__ == "__main__":
    main()
