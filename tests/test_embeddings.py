"""/v1/embeddings agrees with transformers, in every layout and through the OpenAI client."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
from api_support import CPU, HELLO, client_of, edit_json, refusal
from checkpoints import END_OF_TEXT, make_checkpoint, random_tensors, write_json, write_weights
from nodes import group_in, stop
from ranks import SMALL_GPU, run, wait_until, workers_of
from streams import metric
from support import serve
from test_layouts import checkpoint  # noqa: F401

ROUTE = "/v1/embeddings"
POOLING = ("--runner", "pooling")
CONTEXT = 64
PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 2, 17, 33, CONTEXT)]
TEXTS = ["Hello", "wörld €", ""]
LAST = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}


def write_modules(folder, mode=LAST, names=("Transformer", "Pooling", "Normalize")):
    write_json(folder / "modules.json", [{"type": f"sentence_transformers.models.{name}"} for name in names])
    (folder / "1_Pooling").mkdir(exist_ok=True)
    write_json(folder / "1_Pooling/config.json", mode)


def make_embedder(folder, **config):
    """As Qwen3-Embedding is saved: no lm_head, no "model." in the names, and an end token after each text."""
    make_checkpoint(folder, "qwen3", files=0, max_position_embeddings=CONTEXT, **config)
    tensors = random_tensors(json.loads((folder / "config.json").read_text()))
    write_weights(folder, {name[6:]: tensors[name] for name in tensors if name.startswith("model.")})
    end = "<|endoftext|>"
    single = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": end, "type_id": 0}}]
    special = {end: {"id": end, "ids": [END_OF_TEXT], "tokens": [end]}}
    template = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}
    edit_json(folder / "tokenizer.json", post_processor={"type": "Sequence", "processors": [template]})
    write_modules(folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def server(model):
    with serve(model, *CPU, "--block-size", 16, "--hf-overrides.is_matryoshka", "true") as server:
        yield server


def embed(server, inputs, **fields):
    data = server.post(ROUTE, input=inputs, **fields)["data"]
    assert [item["index"] for item in data] == [*range(len(data))]
    return np.array([item["embedding"] for item in data], np.float32)


def ids(text):
    return [*text.encode(), END_OF_TEXT]


def test_the_openai_client_gets_floats_and_base64(server, model):
    openai = pytest.importorskip("openai")
    with openai.OpenAI(base_url=server.url + "/v1", api_key="unused") as usual, client_of(server) as strict:
        packed = usual.embeddings.with_raw_response.create(model=str(model), input=TEXTS)
        assert isinstance(json.loads(packed.text)["data"][0]["embedding"], str)
        replies = [packed.parse(), strict.embeddings.create(model="", input=TEXTS, encoding_format="float")]
    for reply in replies:
        assert (reply.object, reply.model, reply.usage.total_tokens) == ("list", str(model), 18)
        vectors = np.array([item.embedding for item in reply.data], np.float32)
        assert np.array_equal(vectors, embed(server, [*map(ids, TEXTS)]))
    reference.check_embeddings(model, [*map(ids, TEXTS)], vectors)


def test_each_form_of_input(server):
    whole = embed(server, TEXTS)
    assert np.array_equal(embed(server, TEXTS[1]), whole[1:2])
    assert np.array_equal(embed(server, ids(TEXTS[0])), whole[:1])
    assert np.array_equal(embed(server, "ab", add_special_tokens=False), embed(server, [*b"ab"]))


def test_dimensions_are_cut_and_then_normalised(server):
    raw = embed(server, TEXTS, use_activation=False)
    assert raw.shape == (3, 64) and np.all(np.linalg.norm(raw, axis=1) > 2)
    for size in (1, 7, 64):
        wanted = raw[:, :size] / np.linalg.norm(raw[:, :size], axis=1, keepdims=True)
        np.testing.assert_allclose(embed(server, TEXTS, dimensions=size), wanted, rtol=1e-6)


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 4}, "abc"),
        ({"truncate_prompt_tokens": 4, "truncation_side": "left"}, "xyz"),
        ({"truncate_prompt_tokens": -1}, "abc".ljust(CONTEXT - 1)),
    ],
)
def test_truncation_keeps_the_end_token(server, fields, kept):
    assert np.array_equal(embed(server, "abc".ljust(200) + "xyz", **fields), embed(server, kept))


def test_a_shared_beginning_comes_from_the_cache_and_is_counted(server):
    before = metric(server, "prompt_tokens_total")
    first, again = (server.post(ROUTE, input="instruction " * 4) for _ in range(2))
    salted = server.post(ROUTE, input="instruction " * 4, cache_salt="other")
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, again, salted)]
    assert cached == [0, 48, 0] and first["data"] == again["data"] == salted["data"]
    assert metric(server, "prompt_tokens_total") == before + 3 * 49


@pytest.mark.parametrize(
    ("fields", "param", "complaint"),
    [
        ({"input": None}, "input", "must be a string"),
        ({"input": []}, "input", "no tokens"),
        ({"input": ["a", 1]}, "input", "must be a string"),
        ({"input": [259]}, "input", "258"),
        ({"input": "a" * CONTEXT}, "input", "maximum context length is 64"),
        ({"input": ["a"] * 2049}, "input", "the most is 2048"),
        ({"dimensions": 0}, "dimensions", "1 to 64"),
        ({"dimensions": 65}, "dimensions", "1 to 64"),
        ({"encoding_format": "bytes"}, "encoding_format", '"float" or "base64"'),
        ({"embed_dtype": "float16"}, "embed_dtype", "float32"),
        ({"endianness": "big"}, "endianness", "little"),
        ({"messages": HELLO}, "messages", "send the text as input"),
    ],
)
def test_a_bad_request_names_its_field(server, fields, param, complaint):
    error = refusal(server, ROUTE, **{"input": "a"} | fields)
    assert error["param"] == param and complaint in error["message"]


def test_the_tokens_of_all_inputs_have_a_limit(tmp_path):
    with serve(make_checkpoint(tmp_path, max_position_embeddings=2**14), *CPU, *POOLING) as server:
        error = refusal(server, ROUTE, input=["a" * 2**14] * 2**10 + ["a"])
    assert error["param"] == "input" and "16777217 tokens; the most is 16777216" in error["message"]


def test_a_server_either_embeds_or_generates(server, tmp_path):
    assert "--runner generate" in refusal(server, "/v1/chat/completions", 404, messages=HELLO)["message"]
    write_modules(make_checkpoint(tmp_path))
    with serve(tmp_path, *CPU, "--runner", "generate") as generating:
        assert "--runner pooling" in refusal(generating, ROUTE, 404, input="a")["message"]


def test_the_embeddings_count_in_the_memory_budget(tmp_path):
    model = make_embedder(tmp_path, hidden_size=2048, head_dim=16, num_hidden_layers=1)
    with serve(model, *CPU, "--max-queued-bytes", "16M") as server:
        assert "--max-queued-bytes" in refusal(server, ROUTE, input=[[1]] * 1000)["message"]
        assert embed(server, [[1]] * 300).shape == (300, 2048)


@pytest.mark.parametrize("device", [reference.CPU, reference.CUDA])
def test_many_short_inputs_in_one_step(model, device):
    prompts = [[i % 256, i // 256] for i in range(300)]
    with serve(model, *device, "--max-num-seqs", 300, "--num-gpu-blocks-override", 640) as server:
        reference.check_embeddings(model, prompts[::23], embed(server, prompts)[::23])


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("dense", "-tp 2 --max-num-batched-tokens 16"),
        ("tied", "-pp 2 -dp 2"),
        ("experts", "-tp 2 -ep"),
        ("recurrent", "--max-num-batched-tokens 16"),
    ],
)
def test_layouts_agree_with_transformers(checkpoint, name, flags):  # noqa: F811
    with serve(checkpoint(name), *CPU, *POOLING, "--max-model-len", CONTEXT, *flags.split()) as server:
        reference.check_embeddings(checkpoint(name), PROMPTS * 2, embed(server, PROMPTS * 2))


@pytest.mark.gpu
def test_two_ranks_on_a_gpu(model):
    with serve(model, *SMALL_GPU, "--devices", "0,0", "--comm", "host") as server:
        reference.check_embeddings(model, PROMPTS, embed(server, PROMPTS))


def test_a_stage_on_another_node(server, model, tmp_path):
    with group_in(tmp_path) as group:
        nodes = group.serve(model, *CPU, "-pp", 2)
        assert np.array_equal(embed(nodes[0], PROMPTS), embed(server, PROMPTS))
        stop(*nodes)


def test_a_killed_worker_changes_no_embedding(server, model):
    with serve(model, *CPU) as fragile, ThreadPoolExecutor() as pool:
        (worker,) = workers_of(fragile)
        os.kill(worker, signal.SIGSTOP)
        reply = pool.submit(embed, fragile, PROMPTS)
        wait_until(lambda: metric(fragile, "num_requests_running") > 0)
        os.kill(worker, signal.SIGKILL)
        assert np.array_equal(reply.result(), embed(server, PROMPTS))


def test_weights_that_are_not_finite_fail_the_request(tmp_path):
    tensors = random_tensors(json.loads((make_checkpoint(tmp_path) / "config.json").read_text()))
    tensors["model.norm.weight"][3] = np.nan
    write_weights(tmp_path, tensors)
    with serve(tmp_path, *CPU, "--task", "embed") as server:
        assert "not finite" in refusal(server, ROUTE, 500, input="a")["message"]


@pytest.mark.parametrize(
    ("modules", "flags", "normalised"),
    [
        (None, (), True),
        (({"pooling_mode": "lasttoken"}, ("Transformer", "Pooling")), (), False),
        (
            ({"pooling_mode": "mean"},),
            ("--pooler-config", '{"pooling_type":"LAST","normalize":false}'),
            False,
        ),
    ],
)
def test_the_models_files_choose_the_pooling(server, tmp_path, modules, flags, normalised):
    (make_embedder(tmp_path, architectures=["Qwen3Model"]) / "modules.json").unlink()
    if modules:
        write_modules(tmp_path, *modules)
    with serve(tmp_path, *CPU, *flags) as other:
        assert np.array_equal(embed(other, TEXTS), embed(server, TEXTS, use_activation=normalised))


@pytest.mark.parametrize(
    ("architecture", "modules", "flags", "complaint"),
    [
        ("BertModel", (), "", "BertModel is an encoder"),
        ("XLMRobertaModel", (), "--runner pooling", "XLMRobertaModel is an encoder"),
        ("Qwen3Model", ({"pooling_mode_mean_tokens": True},), "", "pooling_mode_mean_tokens is true"),
        ("Qwen3Model", ({"pooling_mode": ["cls"]},), "", "only the last token"),
        ("Qwen3Model", (LAST, ["Pooling", "Dense"]), "", "models.Dense' is not supported"),
        ("Qwen3Model", (), "--pooler-config.pooling_type MEAN", "LAST"),
        ("Qwen3Model", (), "--pooler-config.enable_chunked_processing true", "is not supported"),
        ("Qwen3Model", (), "--runner generate --pooler-config {}", "needs --runner pooling"),
        ("Qwen3Model", (), "--runner generate --convert embed", "does only one"),
    ],
)
def test_other_kinds_of_embedding_are_refused_by_name(tmp_path, architecture, modules, flags, complaint):
    write_modules(make_checkpoint(tmp_path, "qwen3", files=0, architectures=[architecture]), *modules)
    result = run("serve", tmp_path, *CPU, "--port", 0, *flags.split())
    assert result.returncode != 0 and complaint in result.stderr
