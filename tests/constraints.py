"""Drives tests/tools/constrain.c."""

import contextlib
import json
import lzma
import subprocess

from checkpoints import SPECIAL_TOKENS, write_json, write_tokenizer
from support import tool

END_TOKENS = {
    "DeepSeek-V3": "<｜end▁of▁sentence｜>",
    "Llama-2": "</s>",
    "Llama-3.1": "<|eot_id|>",
    "Qwen3": "<|im_end|>",
}

# Tokens that cross the borders of strings, values, escapes and characters.
WORDS = (
    r'{" ": ":" ", "," "} "] "}, }, }] ]] [{ [] {} "" \" \\ \n \u \u00 a" true null '
    "ab abc name 12 00 .5 e- -1 é 中 中a 🙂 </ </think> think> >{"
)
PIECES = [
    *WORDS.encode().split(),
    *[b'": "', b", ", b"  ", b"    ", b",\n", b"{\n ", b"\n\n", b" a", b">\n"],
    *[b"\xe4\xb8", b"\xb8\xad", b'\xad"', b"\xad\xe4", b"a\xe4", b"\x9f\x99", b"\x99\x82"],
]


class Masker:
    def __init__(self, process):
        self.process = process

    def ask(self, shape, **request):
        self.process.stdin.write(json.dumps({"shape": shape} | request) + "\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, f"the program died on {str(shape)[:1000]}"
        return json.loads(line)

    def run(self, shape, **request):
        reply = self.ask(shape, **request)
        assert "error" not in reply, (reply["error"], shape)
        return reply

    def verdicts(self, shape, texts):
        return dict(zip(texts, self.run(shape, texts=texts)["verdicts"], strict=True))

    def outputs(self, shape, walks=8, steps=1500, nudge=0.3, **request):
        """The texts of the random walks that ended."""
        reply = self.run(shape, walks=walks, steps=steps, nudge=nudge, **request)
        return [bytes.fromhex(walk["hex"]).decode() for walk in reply["walks"] if walk["ended"]]


@contextlib.contextmanager
def masker(folder, end_token):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    size = max(ids.values()) + 4  # models have spare logits
    command = [tool("constrain"), folder, str(size), str(ids[end_token])]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
    ) as process:
        yield Masker(process)
    assert process.returncode == 0


def published_masker(shared, family, folder):
    packed = shared / "tokenizers" / family / "tokenizer.json.xz"
    (folder / "tokenizer.json").write_bytes(lzma.decompress(packed.read_bytes()))
    return masker(folder, END_TOKENS[family])


def small_masker(folder, missing=b"", pieces=PIECES):
    """A token for each byte that is not missing, and the pieces."""
    write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    letters = list(vocabulary)
    vocabulary |= {text: 256 + i for i, text in enumerate(SPECIAL_TOKENS)}
    for piece in pieces:
        text = "".join(letters[byte] for byte in piece)
        for end in range(2, len(text) + 1):
            if text[:end] not in vocabulary:
                vocabulary[text[:end]] = len(vocabulary)
                merges.append([text[: end - 1], text[end - 1]])
    for byte in missing:
        del vocabulary[letters[byte]]
    tokenizer["model"]["merges"] = [pair for pair in merges if pair[0] in vocabulary]
    tokenizer["pre_tokenizer"]["use_regex"] = False
    write_json(folder / "tokenizer.json", tokenizer)
    return masker(folder, "<|im_end|>")
