"""tokenizer_speed.py FOLDER... prints the rows of the table in docs/tokenizers.md."""

import os
import random
import sys
import time
import timeit
from pathlib import Path
from pydoc_data.topics import topics

from test_tokenizer import ask
from tokenizers import Tokenizer

TRIES = 5


def chinese(commas):
    """The first level of GB 2312, about 3,700 characters, and this many commas to draw among them."""
    common = [bytes([row, cell]).decode("gb2312") for row in range(0xB0, 0xD7) for cell in range(0xA1, 0xFF)]
    return "".join(random.Random(0).choices(common + ["，"] * commas, k=150_000))


def best_seconds(work):
    return min(timeit.repeat(work, timer=time.process_time, repeat=TRIES, number=1))


def compare_rates(folder, text):
    runs = [ask(folder, [{"text": text}])[0] for _ in range(TRIES)]
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs = best_seconds(lambda: reference.encode_batch_fast([text], add_special_tokens=False))
    assert runs[0]["ids"] == reference.encode(text, add_special_tokens=False).ids
    megabytes = len(text.encode()) / 1e6
    return f"{megabytes / min(run['seconds'] for run in runs):.1f} / {megabytes / theirs:.1f}"


def compare_loads(folder):
    ours = min(ask(folder, [{}])[0]["seconds"] for _ in range(TRIES))
    kept = []  # so that freeing them is not timed
    theirs = best_seconds(lambda: kept.append(Tokenizer.from_file(str(folder / "tokenizer.json"))))
    return f"{1000 * ours:.0f} / {1000 * theirs:.0f}"


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for folder in map(Path, sys.argv[1:]):
        rates = [
            compare_rates(folder, text)
            for text in ["".join(topics.values()), chinese(commas=300), chinese(commas=0)]
        ]
        print("|", " | ".join([folder.name, compare_loads(folder), *rates]), "|", flush=True)
