"""Faults that users have reported in other servers. Each test names its report."""

import contextlib
import json
import lzma
import re
import shutil
import socket
import time

import openai
import pytest
from api_support import (
    CPU,
    HELLO,
    REPLY,
    address,
    call,
    chat,
    client_of,
    complete,
    function,
    make_scripted_model,
    refusal,
    speaker,
    stream,
)
from checkpoints import make_checkpoint
from support import serve

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_scripted_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2**19)


@pytest.fixture(scope="module")
def server(model):
    with serve(model, *CPU) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


@contextlib.contextmanager
def serve_published(shared, folder, tokenizer, template):
    """Random weights behind a published tokenizer and template."""
    make_checkpoint(folder, files=0, vocab_size=152_000, tie_word_embeddings=True)
    source = shared / "tokenizers" / tokenizer
    (folder / "tokenizer.json").write_bytes(lzma.decompress((source / "tokenizer.json.xz").read_bytes()))
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    shutil.copyfile(shared / f"chat-templates/{template}.jinja", folder / "chat_template.jinja")
    with serve(folder, *CPU, "--load-format", "dummy") as server:
        yield server


@pytest.fixture(scope="module")
def qwen(shared, tmp_path_factory):
    with serve_published(shared, tmp_path_factory.mktemp("qwen"), "Qwen3", "Qwen3-0.6B") as server:
        yield server


def test_report_01_a_stop_string_over_several_tokens(client):
    """vllm-project/vllm#3574"""
    assert chat(client, stop="wörl", temperature=0) == {"content": "Hi, ", "finish": "stop"}
    with speaker("<think>a b c</think>Hello!", "--reasoning-parser", "qwen3") as thinker:
        assert chat(thinker, stop=["b c", "llo"]) == {"reasoning": "a b c", "content": "He", "finish": "stop"}


def test_report_02_one_bos(shared, tmp_path):
    """vllm-project/vllm#2012"""
    from transformers import PreTrainedTokenizerFast

    with serve_published(shared, tmp_path, "Llama-3.1", "Llama-3.1-8B-Instruct") as server:
        reply = server.post(CHAT, messages=HELLO, max_tokens=1, return_token_ids=True)
        counted = server.post("/tokenize", messages=HELLO)["tokens"]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert reply["prompt_token_ids"] == counted == expected and expected.count(tokenizer.bos_token_id) == 1
    assert reply["usage"]["prompt_tokens"] == len(expected)


def test_report_03_an_empty_prompt(client):
    """vllm-project/vllm#7283"""
    for prompt in ("", [""], ["a", ""], [[]]):
        with pytest.raises(openai.BadRequestError, match="no tokens"):
            client.completions.create(model="", prompt=prompt)
    assert chat(client)["content"] == REPLY


def test_report_04_a_token_id_outside_the_vocabulary(server, client):
    """vllm-project/vllm#16529"""
    for token in (9999999, 259, -1, 2**32, 2**64):
        fields = {"logit_bias": {str(token): 5}} | dict.fromkeys(
            ["allowed_token_ids", "stop_token_ids", "prompt"], (token,)
        )
        for name, value in fields.items():
            assert refusal(server, COMPLETIONS, **{"prompt": "x", name: value})["param"] == name
    assert chat(client)["content"] == REPLY


def test_report_05_scoring_a_prompt_with_no_new_tokens(server):
    """vllm-project/vllm#6521"""
    fields = {"prompt": "xyz", "echo": True, "logprobs": 1, "max_tokens": 0}
    for (reply,) in ([server.post(COMPLETIONS, **fields)], stream(server, COMPLETIONS, **fields)):
        (choice,) = reply["choices"]
        assert (choice["text"], choice["logprobs"]["token_logprobs"]) == ("xyz", [None, 0, 0])


def test_report_06_the_answer_is_content_when_thinking_is_off(shared):
    """vllm-project/vllm#19839"""
    template = shared / "chat-templates/Qwen3-0.6B.jinja"
    with speaker("Hello!", "--reasoning-parser", "deepseek_r1", template=template) as client:
        for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
            assert chat(client, extra_body=off) == {"content": "Hello!", "finish": "stop"}


@pytest.mark.parametrize("arguments", ["", ', "arguments": {}', ', "arguments": null', ', "arguments": ""'])
def test_report_07_a_streamed_call_with_no_arguments(arguments):
    """vllm-project/vllm#21301"""
    with speaker(
        f'<tool_call>\n{{"name": "f"{arguments}}}\n</tool_call>', "--tool-call-parser", "hermes"
    ) as client:
        assert chat(client, tools=[function("f")]) == {"calls": [("f", "{}")], "finish": "tool_calls"}


def test_report_08_an_offer_of_http_2(server):
    """langchain4j/langchain4j#3682"""
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2_Settings": "AAMAAABk"}
    response = call(server, "POST", CHAT, json.dumps({"messages": HELLO}), **offer)
    assert (
        response.version == 11 and json.loads(response.content)["choices"][0]["message"]["content"] == REPLY
    )


def test_report_09_a_prompt_larger_than_the_cache(model):
    """vllm-project/vllm#35541"""
    with serve(model, *CPU, "--block-size", 16, "--num-gpu-blocks-override", 4) as server:
        assert "maximum context length" in refusal(server, COMPLETIONS, prompt="x" * 100)["message"]
        assert complete(server, "\n")["text"] == REPLY
        assert len(server.post(COMPLETIONS, prompt="x" * 40, n=8)["choices"]) == 8


@pytest.mark.parametrize("unit", ["Z", " ", "\n", "7", "!", "é"])
def test_report_10_a_long_run_of_one_character(qwen, unit):
    """ggml-org/llama.cpp#26965"""
    messages = [{"role": "user", "content": unit * 131_072}]
    tokens = qwen.post("/tokenize", messages=messages)["tokens"]
    assert messages[0]["content"] in qwen.post("/detokenize", tokens=tokens)["prompt"]
    assert "maximum context length" in refusal(qwen, CHAT, messages=messages, max_tokens=2000)["message"]


def test_report_11_unfinished_chunks_have_a_null_finish_reason(server):
    """sgl-project/sglang#3912"""
    for route, fields in ((CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "\n"})):
        *unfinished, last = [
            chunk["choices"][0]["finish_reason"] for chunk in stream(server, route, **fields)
        ]
        assert (set(unfinished), last) == ({None}, "stop")


def test_report_12_an_end_token_that_only_generation_config_lists(server):
    """vllm-project/vllm#4180"""
    for fields in ({}, {"structured_outputs": {"regex": r"\?+"}}):
        choice = complete(server, "q", return_token_ids=True, **fields)
        assert (choice["token_ids"], choice["finish_reason"]) == ([ord("?"), 256], "stop")


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "QwQ-32B"])
def test_report_13_a_past_call_with_null_content(shared, model, name):
    """ggml-org/llama.cpp#13178"""
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]

    def prompt(**content):
        turn = {"role": "assistant", "tool_calls": calls, **content}
        messages = [*HELLO, turn, {"role": "tool", "tool_call_id": "1", "content": None}]
        reply = server.post(
            CHAT, messages=messages, tools=[function("f")], max_tokens=1, return_token_ids=True
        )
        return server.post("/detokenize", tokens=reply["prompt_token_ids"])["prompt"]

    with serve(model, *CPU, "--chat-template", shared / f"chat-templates/{name}.jinja") as server:
        assert prompt(content=None) == prompt(content="") == prompt() and "None" not in prompt()


def wait_until_running(server, count):
    deadline = time.monotonic() + 30
    gauge = re.compile(rb"^vllm:num_requests_running\{.*\} (\S+)$", re.MULTILINE)
    while float(gauge.search(call(server, "GET", "/metrics").content)[1]) != count:
        assert time.monotonic() < deadline, f"the running gauge never became {count}"
        time.sleep(0.01)


@pytest.mark.parametrize(
    "fields", [{}, {"stream": True}, {"n": 3}, {"structured_outputs": {"regex": "[xyz]*"}}], ids=str
)
def test_report_14_closing_the_socket_ends_the_generation(server, fields):
    """vllm-project/vllm#9428"""
    body = json.dumps({"prompt": "x", "max_tokens": 100_000} | fields)
    request = f"POST {COMPLETIONS} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    with socket.create_connection(address(server)) as connection:
        connection.sendall(request)
    with socket.create_connection(address(server)) as connection:
        connection.sendall(request)
        wait_until_running(server, fields.get("n", 1))
    wait_until_running(server, 0)
