"""Times the planner's choices over models' matrices, whole and sharded, and lists the worst cliffs.

A cliff is a GEMM that is slower than the same one with more rows, or than a plan that can be forced.
"""

import argparse
import json
import random
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from serving import BUILD

ROWS = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024]
MOST_LOGIT_ROWS = 256  # that the runner takes at once
TOLERANCE = 1.10


class Matrix(NamedTuple):
    epilogue: str
    outputs: int
    inputs: int


def attention_matrices(config: dict[str, Any], ranks: int) -> Iterator[Matrix]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"] // ranks
    if latent := config.get("kv_lora_rank"):
        rope, compressed = config["qk_rope_head_dim"], config.get("q_lora_rank")
        queries = heads * (config["qk_nope_head_dim"] + rope)
        yield Matrix("store", (compressed or queries) + latent + rope, hidden)
        if compressed:
            yield Matrix("store", queries, compressed)
        yield Matrix("add", hidden, heads * config["v_head_dim"])
        return
    size = config.get("head_dim") or hidden // config["num_attention_heads"]
    kv_heads = max(config["num_key_value_heads"] // ranks, 1)
    has_delta_nets = "linear_num_key_heads" in config  # whose attention has a gate for each query
    yield Matrix("store", ((1 + has_delta_nets) * heads + 2 * kv_heads) * size, hidden)
    yield Matrix("add", hidden, heads * size)
    if has_delta_nets:
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"] // ranks
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"] // ranks
        yield Matrix("store", 2 * (keys + values), hidden)
        yield Matrix("add", hidden, values)


def matrices(config: dict[str, Any], ranks: int) -> Iterator[Matrix]:
    """The dense ones of one rank. Where there are several, an all-reduce takes the place of the fused add."""
    hidden, vocabulary = config["hidden_size"], config.get("vocab_size", 1 << 18)
    own = [*attention_matrices(config, ranks), Matrix("logits", -(-vocabulary // ranks), hidden)]
    if isinstance(mlp := config.get("intermediate_size"), int):
        mlp = -(-mlp // (8 * ranks)) * 8
        own += [Matrix("swiglu", 2 * mlp, hidden), Matrix("add", hidden, mlp)]
    for matrix in own:
        yield matrix._replace(epilogue="store") if matrix.epilogue == "add" and ranks > 1 else matrix


def list_cases(folders: list[Path], formats: list[str], sample: int | None) -> list[str]:
    found: set[Matrix] = set()
    for folder in folders:
        config = json.loads((folder / "config.json").read_text())
        config = config.get("text_config", config)
        for ranks in 1, 2, 4, 8:
            if config["num_attention_heads"] % ranks == 0:
                found.update(matrices(config, ranks))
    chosen = sorted(found) if sample is None else random.Random(0).sample(sorted(found), sample)
    return [
        f"{name} {matrix.epilogue} {rows} {matrix.outputs} {matrix.inputs}"
        for name in formats
        for matrix in chosen
        for rows in ROWS
        if matrix.epilogue != "logits" or rows <= MOST_LOGIT_ROWS
    ]


def report(timings: str, most: int) -> bool:
    """Prints the worst cliffs, and returns whether there are none."""
    cases: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for line in timings.splitlines()[1:]:
        case, measured, _, plan = line.split("\t")
        cases[case].append((float(measured), plan))
    by_matrix: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for case in cases:
        name, epilogue, rows, *sizes = case.split()
        by_matrix[" ".join([name, epilogue, *sizes])].append((int(rows), case))
    ratios = []
    for series in by_matrix.values():
        series.sort()
        for index, (_, case) in enumerate(series):
            (time, plan), *_ = cases[case]
            time = min(own for own, same in cases[case] if same == plan)
            longer = [(cases[other][0][0], f"{rows} rows") for rows, other in series[index + 1 :]]
            best, rival = min(cases[case] + longer)
            ratios.append((time / best, f"{case}: {time:.1f} us as {plan}, but {best:.1f} for {rival}"))
    ratios.sort(reverse=True)
    cliffs = [(ratio, text) for ratio, text in ratios if ratio > TOLERANCE]
    mean = sum(ratio for ratio, _ in ratios) / len(ratios)
    print(f"{len(cliffs)} of {len(ratios)} GEMMs are over {TOLERANCE} times the best; the mean is {mean:.3f}")
    for ratio, text in cliffs[:most]:
        print(f"{ratio:.2f} {text}")
    return not cliffs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="each with a model's config.json")
    parser.add_argument("--formats", nargs="+", default=["bf12"], help="as gemm_speed names them")
    parser.add_argument("--sample", type=int, help="time only so many of the matrices")
    parser.add_argument(
        "--within", default="1.5", help="force plans estimated at up to so many times the best"
    )
    parser.add_argument("--most", type=int, default=30, help="cliffs to print")
    parser.add_argument("--timings", type=Path, help="write every plan's time to this file")
    options = parser.parse_args()
    cases = "".join(f"{case}\n" for case in list_cases(options.folders, options.formats, options.sample))
    command = [BUILD / "benchmarks" / "gemm_speed", options.within]
    timings = subprocess.check_output(command, input=cases, text=True)
    if options.timings:
        options.timings.write_text(timings)
    raise SystemExit(not report(timings, options.most))


if __name__ == "__main__":
    main()
