"""A model whose answers are known in advance, and plain ways to call a server."""

import contextlib
import http.client
import itertools
import json
import re
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from checkpoints import (
    CHAT_TEMPLATE,
    END_OF_TEXT,
    END_OF_TURN,
    make_checkpoint,
    random_tensors,
    write_weights,
)
from support import serve

REPLY = "Hi, wörld€!"
REPLY_IDS = [*REPLY.encode(), END_OF_TURN]
# In each, a token is followed by the next. Any other token is followed by "x".
SCRIPTS = [
    [ord("\n"), *REPLY_IDS],
    [*b"xyzx"],
    [*b"q?", END_OF_TEXT],
    [*b'0\x00"\\\xff1', END_OF_TURN],
    [*b"aa"],
]
HELLO = [{"role": "user", "content": "Hello"}]
HELLO_PROMPT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
CPU = ("--device", "cpu")
# Shows the tools, but not how to call them.
TOOL_TEMPLATE = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHAT_TEMPLATE


def make_scripted_model(folder, scripts=SCRIPTS, otherwise=b"x"[0], sharpness=4, **config):
    """Its layers add nothing, so a token's successor depends on that token alone: see SCRIPTS."""
    make_checkpoint(folder, files=0, **{"hidden_size": 320, "head_dim": 16, "num_hidden_layers": 1} | config)
    config = json.loads((folder / "config.json").read_text())
    tensors = {name: np.zeros_like(values) for name, values in random_tensors(config).items()}
    successors = dict(pair for script in scripts for pair in itertools.pairwise(script))
    tensors["model.norm.weight"] += 1
    for token in range(config["vocab_size"]):
        tensors["model.embed_tokens.weight"][token, token] = 1
        tensors["lm_head.weight"][successors.get(token, otherwise), token] = sharpness
    write_weights(folder, tensors)
    return folder


def distinct_pieces(text, special, sizes):
    """Pieces of at least these sizes in turn, no two alike; each of `special` is one."""
    pieces = []
    for part in re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]:
        first, rest = len(pieces), ""
        for character in part:
            rest += character
            is_enough = len(rest) >= sizes[len(pieces) % len(sizes)]
            if rest == part or (part not in special and is_enough and rest not in pieces):
                pieces.append(rest)
                rest = ""
        if rest:
            assert len(pieces) > first
            pieces[-1] += rest
    assert len(set(pieces)) == len(pieces) and min(map(len, pieces)) > 1
    return pieces


def make_speaker(folder, text, special=(), sizes=(3,)):
    """A model that answers every prompt with the text, in tokens of its own."""
    pieces = distinct_pieces(text, special, sizes)
    ids = range(END_OF_TURN + 1, END_OF_TURN + 1 + len(pieces))
    size = {"vocab_size": ids.stop, "hidden_size": ids.stop + -ids.stop % 64, "max_position_embeddings": 8192}
    return add_tokens(make_scripted_model(folder, [[*ids, END_OF_TURN]], ids[0], **size), pieces, special)


def add_tokens(folder, pieces, special=()):
    """Gives the tokenizer these texts, after its other tokens."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    letters = list(vocabulary)
    for token, piece in enumerate(pieces, END_OF_TURN + 1):
        if piece in special:
            added.append(added[0] | {"id": token, "content": piece})
        else:
            vocabulary["".join(letters[byte] for byte in piece.encode())] = token
    vocabulary |= {token["content"]: token["id"] for token in added}
    edit_json(folder / "tokenizer.json", **tokenizer)
    return folder


def client_of(server):
    import openai  # the tests on a GPU run without it

    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=server.url + "/v1", **options)


@contextlib.contextmanager
def speaker(text, *flags, template=TOOL_TEMPLATE, special=()):
    """A client of a server whose model says the text."""
    with tempfile.TemporaryDirectory() as folder:
        model = make_speaker(Path(folder), text, special)
        with serve(model, *CPU, "--chat-template", template, *flags) as server, client_of(server) as client:
            yield client


def function(name, **properties):
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    return {
        "type": "function",
        "function": {"name": name, "parameters": schema | {"additionalProperties": False}},
    }


def summary(choice):
    """A whole choice as a dictionary, without what is empty."""
    message = choice.message.to_dict()
    assert message.get("reasoning") == message.get("reasoning_content")
    calls = choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls) and all(call.type == "function" for call in calls)
    parts = {
        "reasoning": message.get("reasoning"),
        "content": message["content"],
        "calls": [(call.function.name, call.function.arguments) for call in calls],
        "finish": choice.finish_reason,
    }
    return {name: part for name, part in parts.items() if part}


def chat(client, messages=HELLO, extra_body=None, **fields):
    """The summary of a reply, which must be the same when the client rebuilds it from a stream."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    fields = {"model": "", "messages": messages, "extra_body": extra_body, "seed": 0} | fields
    whole = summary(client.chat.completions.create(**fields).choices[0])
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot.choices[0]) == whole
    return whole


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def address(server):
    url = urlsplit(server.url)
    return url.hostname, url.port


def call(server, method, route, body=None, **headers):
    """The response, with its body as `content`. An underscore in a header's name stands for a hyphen."""
    with contextlib.closing(http.client.HTTPConnection(*address(server), timeout=60)) as connection:
        connection.request(method, route, body, {name.replace("_", "-"): headers[name] for name in headers})
        response = connection.getresponse()
        response.content = response.read()
        return response


def error_of(response, status):
    assert response.status == status, response.content
    error = json.loads(response.content)["error"]
    assert set(error) == {"message", "type", "param", "code"} and error["code"] == status
    return error


def refusal(server, route, status=400, **body):
    return error_of(call(server, "POST", route, json.dumps(body)), status)


def parse_events(content):
    *events, done, rest = content.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "") and all(event.startswith("data: ") for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


def stream(server, route, **body):
    response = call(server, "POST", route, json.dumps(body | {"stream": True}))
    assert response.status == 200 and response.headers.get_content_type() == "text/event-stream"
    return parse_events(response.content)


def complete(server, prompt, **fields):
    """The first choice of a completion."""
    return server.post("/v1/completions", prompt=prompt, **fields)["choices"][0]
