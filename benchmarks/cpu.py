"""Times the CPU back end, beside llama.cpp if it is given, and what the front process spends on a token."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from gguf_files import write_gguf
from serving import bench, front_seconds, serve_random_weights, step_ms
from shapes import SHAPES, Shape

MODELS = {
    "SmolLM2-135M": Shape("Llama", 30, 576, 1536, 9, 3, 64, 49152),
    "Llama-3.2-1B": SHAPES["Llama-3.2-1B"],
}
CONTEXT = 512


def time_llama_cpp(program: str, shape: Shape, kind: str, threads: int) -> tuple[float, float]:
    """Tokens a second: decoding at the context, and for a prompt that long."""
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        write_gguf(shape, kind, Path(file.name))

        def rate(*flags: object) -> float:
            command = [program, "-m", file.name, "-t", threads, "-r", 1, "-o", "json", *flags]
            output = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
            return float(json.loads(output)[0]["avg_ts"])

        return rate("-p", 0, "-n", 128, "-d", CONTEXT - 64), rate("-p", CONTEXT, "-n", 0)


def time_lockstep(shape: Shape) -> tuple[float, float]:
    with serve_random_weights(shape, "--device", "cpu") as url:
        step, first = step_ms(url, 1, CONTEXT), bench(url, 1, 1, CONTEXT, 1)["median_ttft_ms"]
    return 1000 / step, 1000 * CONTEXT / first


def time_front(tokenizer: str, streams: int, choices: int) -> float:
    """Streamed tokens for each second of the front process's threads, over a tiny model."""
    shape = Shape("Llama", 1, 16, 16, 1, 1, 16, 2048)
    limits = "--max-num-seqs", "1024", "--max-num-batched-tokens", "2048"
    with serve_random_weights(shape, "--device", "cpu", "--tokenizer", tokenizer, *limits) as url:
        before = front_seconds()
        result = bench(url, 2048 // choices, streams, 16, 256, temperature=1, n=choices)
        return float(result["total_output_tokens"] / (front_seconds() - before))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--llama-bench", help="the path of llama.cpp's llama-bench")
    parser.add_argument("--tokenizer", help="a folder or hub name; with it, the front process is timed too")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    for name in arguments.models:
        rates = {"lockstep": time_lockstep(MODELS[name])}
        for kind in ("BF16", "F16") if arguments.llama_bench else ():
            rates[f"llama.cpp {kind}"] = time_llama_cpp(
                arguments.llama_bench, MODELS[name], kind, arguments.threads
            )
        for program, (decode, prefill) in rates.items():
            print(
                f"{name:14}{program:16}{decode:7.1f} tokens/s decoding,{prefill:7.1f} for a prompt",
                flush=True,
            )
    for streams, choices in ((16, 1), (256, 1), (1024, 1), (256, 4)) if arguments.tokenizer else ():
        rate = time_front(arguments.tokenizer, streams, choices)
        print(f"front process, {streams:4} streams of n = {choices}: {rate:,.0f} tokens a processor second")


if __name__ == "__main__":
    main()
