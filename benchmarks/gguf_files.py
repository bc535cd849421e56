"""Checkpoints of random weights for llama.cpp."""

import math
import random
import struct
from pathlib import Path

from shapes import Shape

GGUF_TYPES = {"F32": (0, 4, b"\x3f"), "F16": (1, 2, b"\x24\xa4"), "BF16": (30, 2, b"\x3c\xbc")}


def gguf_text(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def gguf_setting(name: str, value: str | float) -> bytes:
    if isinstance(value, str):
        return gguf_text(name) + struct.pack("<I", 8) + gguf_text(value)
    return gguf_text(name) + (
        struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value)
    )


def write_gguf(shape: Shape, kind: str, path: Path) -> None:
    """Random weights of about 0.01, with no tokenizer."""
    queries, keys, width = shape.heads * shape.head_size, shape.kv_heads * shape.head_size, shape.width
    sizes = {
        "block_count": shape.layers,
        "context_length": 4096,
        "embedding_length": width,
        "feed_forward_length": shape.mlp_width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "vocab_size": shape.vocabulary,
    }
    settings = [gguf_setting("general.architecture", "llama"), gguf_setting("tokenizer.ggml.model", "none")]
    settings += [gguf_setting(f"llama.{name}", value) for name, value in sizes.items()]
    layer = {
        "attn_norm": [width],
        "attn_q": [width, queries],
        "attn_k": [width, keys],
        "attn_v": [width, keys],
        "attn_output": [queries, width],
        "ffn_norm": [width],
        "ffn_gate": [width, shape.mlp_width],
        "ffn_up": [width, shape.mlp_width],
        "ffn_down": [shape.mlp_width, width],
    }
    tensors = {"token_embd": [width, shape.vocabulary], "output_norm": [width]}
    tensors |= {f"blk.{i}.{name}": sides for i in range(shape.layers) for name, sides in layer.items()}
    head = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(settings)) + b"".join(settings)
    parts: list[tuple[int, bytes]] = []
    for name, sides in tensors.items():
        number, value_bytes, tops = GGUF_TYPES[kind if len(sides) == 2 else "F32"]
        offset = sum(size for size, _ in parts)
        head += gguf_text(f"{name}.weight") + struct.pack(
            f"<I{len(sides)}QIQ", len(sides), *sides, number, offset
        )
        run = b"".join(random.randbytes(value_bytes - 1) + bytes([random.choice(tops)]) for _ in range(1021))
        parts.append((value_bytes * math.prod(sides), run))
    with path.open("wb") as file:
        file.write(head + bytes(-len(head) % 32))
        for size, run in parts:
            file.write((run * (size // len(run) + 1))[:size])
