"""Includes run one way: down the layers of docs/architecture.md, and never in a circle between folders."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAYERS = ["base", "kernels", "comm", "text", "models", "engine", "server"]


def includes():
    """Each source file, with each of the project's headers that it includes."""
    sources = [path for layer in LAYERS for path in (ROOT / layer).rglob("*.[ch]*")]
    assert sources
    for source in sources:
        for header in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
            yield source.relative_to(ROOT), Path(header)


def test_no_layer_includes_one_above_it():
    def height(path):
        return LAYERS.index(path.parts[0])

    assert [(source, header) for source, header in includes() if height(header) > height(source)] == []


def test_no_folders_include_each_other():
    needs = defaultdict(set)
    for source, header in includes():
        needs[source.parent] |= {header.parent} - {source.parent}
    assert next(graphlib.TopologicalSorter(needs).static_order()) == Path("base")  # a circle raises
