"""Compares how fast the three protocols stream, over a model of one tiny layer on the CPU."""

import argparse
import json
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from serving import front_seconds, serve_random_weights
from shapes import Shape

REPLY = 256
MESSAGES = [{"role": "user", "content": "a"}]
# Each route's body, and what its stream says at the end if the reply had that many tokens.
ROUTES: dict[str, tuple[dict[str, object], str]] = {
    "/v1/chat/completions": (
        {"messages": MESSAGES, "max_tokens": REPLY, "stream_options": {"include_usage": True}},
        f'"completion_tokens":{REPLY},',
    ),
    "/v1/responses": ({"input": "a", "max_output_tokens": REPLY}, f'"output_tokens":{REPLY},'),
    "/v1/messages": ({"messages": MESSAGES, "max_tokens": REPLY}, f'"output_tokens":{REPLY},'),
}


def stream(url: str, route: str) -> None:
    body, count = ROUTES[route]
    data = json.dumps(body | {"stream": True, "ignore_eos": True}).encode()
    with urllib.request.urlopen(url + route, data) as reply:
        if count.encode() not in reply.read():
            raise RuntimeError(f"a stream of {route} was cut short")


def rates(url: str, route: str, streams: int, requests: int) -> tuple[float, float]:
    """Tokens for each second of the clock, and for each second of the front process's threads."""
    start, spent = time.monotonic(), front_seconds()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(stream, [url] * requests, [route] * requests))
    tokens = requests * REPLY
    return tokens / (time.monotonic() - start), tokens / (front_seconds() - spent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--requests", type=int, default=512, help="for each route, in each round")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    shape = Shape("Llama", 1, 16, 16, 1, 1, 16, 2048)
    text = "--tokenizer", options.tokenizer, "--chat-template", "{{ messages[0].content }}"
    with serve_random_weights(shape, "--device", "cpu", *text) as url:
        # The routes take turns, so that other work on the machine slows them alike.
        rounds = [
            [rates(url, route, options.streams, options.requests) for route in ROUTES]
            for _ in range(options.rounds)
        ]
    print("| Route | Tokens a second | Of chat's | For a second of the front process | Of chat's |")
    print("|---|--:|--:|--:|--:|")
    for index, route in enumerate(ROUTES):
        cells = []
        for kind in range(2):
            rate = statistics.median(results[index][kind] for results in rounds)
            share = statistics.median(results[index][kind] / results[0][kind] for results in rounds)
            cells += [f"{rate:,.0f}", f"{share:.0%}"]
        print(f"| `{route}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
