"""bf16 that is packed into 12 bits keeps its bound and the model's answers, or is left in 16."""

import json
import os
import random
import signal

import numpy as np
import pytest
from checkpoints import held_by_bf16, make_checkpoint, random_tensors, write_weights
from dumps import load_shard, load_with_formats
from on_gpu import check_on_gpu
from ranks import workers_of
from reference import check_accuracy
from scores import complete
from support import serve
from test_fp8 import MODELS as FP8_MODELS

NEW_TOKENS = 12
PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 70)]
MODELS = FP8_MODELS | {"tied": FP8_MODELS["dense"] | {"tie_word_embeddings": True}}
ON_CPU = ("--device", "cpu", "--max-total-tokens", 1024)
PACKED = (*ON_CPU, "--pack-bf16", "on")


def answers_from(server):
    return complete(server, PROMPTS, NEW_TOKENS, echo=True)[1]


def tensors_of(folder):
    return random_tensors(json.loads((folder / "config.json").read_text()))


@pytest.mark.parametrize("model", MODELS)
def test_model(tmp_path, model):
    folder = make_checkpoint(tmp_path, **MODELS[model])
    for layout in (), ("-pp" if model == "tied" else "-tp", 2):
        with serve(folder, *PACKED, *layout) as server:
            check_accuracy(folder, answers_from(server), NEW_TOKENS)
            assert "bf16 weights are packed into 12 bits, as --pack-bf16 is on" in server.log
    for name, (form, _) in load_with_formats(folder, 0, 1, "packed")[1].items():
        is_head = name.startswith("model.embed_tokens" if model == "tied" else "lm_head")
        assert form == ("bf12" if is_head or ("_proj" in name and name.endswith("weight")) else "bf16"), name


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [(), ("-tp", 2), ("--portable-kernels",)], ids=["tp1", "tp2", "portable"])
@pytest.mark.parametrize("packing", ["on", "off"])
@pytest.mark.parametrize("model", MODELS)
def test_model_on_a_gpu(tmp_path, model, packing, flags):
    check_on_gpu(
        make_checkpoint(tmp_path, **MODELS[model]), PROMPTS, NEW_TOKENS, "--pack-bf16", packing, *flags
    )


def check_bound(folder, *modes):
    """Returns the names of the projections that stay in bf16."""
    packed, formats = load_with_formats(folder, 0, 1, "packed", *modes)
    for name, values in load_shard(folder, 0, 1, *modes).items():
        if formats[name][0] == "bf16":
            np.testing.assert_array_equal(packed[name], values, name)
        else:
            largest = np.abs(values).max(1, keepdims=True).astype(np.float64)
            assert (np.abs(packed[name] - values) <= largest * 2**-22).all(), name
    return {name for name, (form, _) in formats.items() if form == "bf16" and "_proj.weight" in name}


def with_one(value):
    def change(weights):
        weights[-1, -1] = value
        return weights

    return change


@pytest.mark.parametrize(
    ("change", "is_packed"),
    [
        pytest.param(np.zeros_like, True, id="zeros"),
        pytest.param(lambda weights: weights * np.float32(2**-128), True, id="subnormal"),
        pytest.param(lambda weights: weights * np.float32(2**120), True, id="huge"),
        pytest.param(lambda weights: weights * (np.arange(weights.shape[1]) % 4 < 2), True, id="pruned-2-4"),
        pytest.param(lambda weights: weights * (np.abs(weights) > 0.2), True, id="pruned-by-size"),
        pytest.param(with_one(20), True, id="outlier"),
        pytest.param(with_one(1e7), False, id="huge-outlier"),
        pytest.param(with_one(np.inf), False, id="infinity"),
        pytest.param(with_one(np.nan), False, id="nan"),
    ],
)
def test_unusual_matrices(tmp_path, change, is_packed):
    tensors = tensors_of(make_checkpoint(tmp_path, files=0, **MODELS["experts"]))
    experts = [f"model.layers.1.mlp.experts.{expert}.down_proj.weight" for expert in range(4)]
    for name in "model.layers.0.self_attn.v_proj.weight", experts[2]:
        tensors[name] = held_by_bf16(change(tensors[name]))
    write_weights(tmp_path, tensors)
    unpacked = set() if is_packed else {"model.layers.0.self_attn.q_proj.weight", *experts}
    assert check_bound(tmp_path, "staged") == unpacked


@pytest.mark.parametrize("modes", [("staged",), ("staged", "dummy")], ids=str)
def test_matrices_larger_than_a_staging_buffer(tmp_path, modes):
    files = "dummy" not in modes
    make_checkpoint(
        tmp_path, files=files, hidden_size=136, head_dim=16, intermediate_size=62000, num_hidden_layers=1
    )
    assert not check_bound(tmp_path, *modes)


def with_an_outlier(folder):
    """It lies in the second rank's share, and meets an input that is always zero."""
    tensors = tensors_of(make_checkpoint(folder, files=0))
    tensors["model.layers.1.mlp.up_proj.weight"][-1] = 0
    tensors["model.layers.1.mlp.down_proj.weight"][:, -1] = 2**30
    write_weights(folder, tensors)
    return folder


def test_one_rank_s_outlier_makes_all_load_again_and_so_do_new_workers(tmp_path):
    with serve(with_an_outlier(tmp_path), *PACKED, "-tp", 2) as server:
        answers = answers_from(server)
        assert server.log.count("rank 1 keeps model.layers.1.mlp.down_proj.weight in 16 bits") == 1
        os.kill(workers_of(server)[0], signal.SIGKILL)
        assert answers_from(server) == answers
        assert server.log.count("rank 1 keeps") == 2 and "rank 0 keeps" not in server.log
    check_accuracy(tmp_path, answers, NEW_TOKENS)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [(), ("-tp", 2)], ids=["tp1", "tp2"])
def test_an_outlier_on_a_gpu(tmp_path, ranks):
    check_on_gpu(with_an_outlier(tmp_path), PROMPTS, NEW_TOKENS, "--pack-bf16", "on", *ranks)


def test_a_cpu_packs_only_when_told_to(tmp_path):
    with serve(make_checkpoint(tmp_path), *ON_CPU) as server:
        assert "bf16 weights stay in 16 bits, as is the default on a CPU" in server.log
