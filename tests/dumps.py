"""The weights that a rank holds once it has loaded them."""

import io
import subprocess

import numpy as np
from support import tool


def load_with_formats(folder, rank=0, ranks=1, *modes):
    """Each weight under the name of the first tensor in it, and likewise each format and group size."""
    command = [tool("dump_weights"), folder, str(rank), str(ranks), *modes]
    stream = io.BytesIO(subprocess.check_output(command))
    weights, formats = {}, {}
    while line := stream.readline():
        name, rows, columns, form, group_size = line.decode().split()
        values = np.frombuffer(stream.read(4 * int(rows) * int(columns)), np.float32)
        weights[name], formats[name] = values.reshape(int(rows), int(columns)), (form, int(group_size))
    return weights, formats


def load_shard(folder, rank=0, ranks=1, *modes):
    return load_with_formats(folder, rank, ranks, *modes)[0]


def unfuse(weights, queries):
    """A shard's part of each tensor of the checkpoint."""
    parts = {}
    for name, values in weights.items():
        if "q_proj" in name:
            parts[name], keys_and_values = np.split(values, [queries])
            parts[name.replace("q_", "k_")], parts[name.replace("q_", "v_")] = np.split(keys_and_values, 2)
        elif "gate_proj" in name:
            parts[name], parts[name.replace("gate", "up")] = values[0::2], values[1::2]
        else:
            parts[name] = values
    return parts
