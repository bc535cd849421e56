"""Models with gated delta nets agree with transformers, and no schedule disturbs their state."""

import functools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import urllib.request

import numpy as np
import pytest
from checkpoints import DEFAULTS, make_checkpoint, write_json, write_weights
from on_gpu import SMALL, check_on_gpu
from quantizers import METHODS, quantize_folder
from ranks import workers_of
from reference import CPU, CUDA, check_accuracy
from scores import complete
from support import LOCKSTEP, serve

NEW_TOKENS = 40
PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 17, 70, 150)]
SHAPE = DEFAULTS | {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_conv_kernel_dim": 4,
}
# Every expert is chosen, since a near tie that rounding decides would swamp all other errors.
EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
CHILD = SHAPE | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
MODELS = {
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        SHAPE | EXPERTS | {"full_attention_interval": 2, "partial_rotary_factor": 0.25, "rope_theta": 100.0},
    ),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", CHILD | {"tie_word_embeddings": True}),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {key: value for key, value in (CHILD | EXPERTS).items() if key != "intermediate_size"},
    ),
}
# Three layers of Qwen3-Next-80B, with only as many experts as a token chooses.
REAL_WIDTHS = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 10,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def mlp_shapes(prefix, width, inner):
    yield f"{prefix}.gate_proj.weight", (inner, width)
    yield f"{prefix}.up_proj.weight", (inner, width)
    yield f"{prefix}.down_proj.weight", (width, inner)


def delta_net_shapes(name, config):
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    qkv = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    joined, split = {"qkvz": qkv + values, "ba": 2 * heads}, {"qkv": qkv, "z": values, "b": heads, "a": heads}
    for part, rows in (joined if name == "qwen3_next" else split).items():
        yield f"linear_attn.in_proj_{part}.weight", (rows, width)
    yield "linear_attn.conv1d.weight", (qkv, 1, config["linear_conv_kernel_dim"])
    yield "linear_attn.A_log", (heads,)
    yield "linear_attn.dt_bias", (heads,)
    yield "linear_attn.norm.weight", (config["linear_value_head_dim"],)
    yield "linear_attn.out_proj.weight", (width, values)


def layer_shapes(name, config, layer):
    width, size = config["hidden_size"], config["head_dim"]
    yield "input_layernorm.weight", (width,)
    yield "post_attention_layernorm.weight", (width,)
    if layer == 1:
        queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
        for part, rows in {"q": 2 * queries, "k": keys, "v": keys}.items():
            yield f"self_attn.{part}_proj.weight", (rows, width)
        yield "self_attn.o_proj.weight", (width, queries)
        yield "self_attn.q_norm.weight", (size,)
        yield "self_attn.k_norm.weight", (size,)
    else:
        yield from delta_net_shapes(name, config)
    if name == "qwen3_5":
        yield from mlp_shapes("mlp", width, config["intermediate_size"])
        return
    count, inner = config["num_experts"], config["moe_intermediate_size"]
    yield "mlp.gate.weight", (count, width)
    yield "mlp.shared_expert_gate.weight", (1, width)
    yield from mlp_shapes("mlp.shared_expert", width, config["shared_expert_intermediate_size"])
    if name == "qwen3_5_moe":
        yield "mlp.experts.gate_up_proj", (count, 2 * inner, width)
        yield "mlp.experts.down_proj", (count, width, inner)
        return
    for expert in range(count):
        yield from mlp_shapes(f"mlp.experts.{expert}", width, inner)


def random_tensors(name, config):
    prefix = "model." if name == "qwen3_next" else "model.language_model."
    table = (config["vocab_size"], config["hidden_size"])
    shapes = {f"{prefix}embed_tokens.weight": table, f"{prefix}norm.weight": table[1:]}
    shapes |= {"mtp.norm.weight": table[1:]} | (
        {} if config["tie_word_embeddings"] else {"lm_head.weight": table}
    )
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"{prefix}layers.{layer}.{key}": shape for key, shape in layer_shapes(name, config, layer)}
    generator, tensors = np.random.default_rng(0), {}
    for key, shape in shapes.items():
        values = generator.standard_normal(shape, dtype=np.float32)
        if key.endswith("A_log"):
            values = 2 * values - 3  # some heads remember a token or two, and others the whole prompt
        elif len(shape) == 1:
            values = 0.3 * values + ("linear_attn.norm" in key)
        else:
            values *= (1 if "layers" in key else 2) / shape[-1] ** 0.5
        values.view(np.uint32)[...] &= 0xFFFF0000
        tensors[key] = values
    return tensors


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(name, **changes):
        architecture, text = MODELS[name]
        text = text | changes
        folder = make_checkpoint(tmp_path_factory.mktemp(name), files=0)
        nested = {"text_config": text | {"model_type": f"{name}_text"}, "vision_config": {"depth": 1}}
        config = {"architectures": [architecture], "model_type": name}
        write_json(folder / "config.json", config | (text if name == "qwen3_next" else nested))
        write_weights(folder, random_tensors(name, text))
        return folder

    return make


def serve_on_cpu(folder, *flags):
    return serve(folder, "--device", "cpu", *flags)


@pytest.mark.parametrize("device", [CPU, CUDA])
@pytest.mark.parametrize(("name", "method"), [("qwen3_next", "awq"), ("qwen3_5_moe", "modelopt-nvfp4")])
def test_quantized_and_packed(checkpoint, tmp_path, name, method, device):
    twin = shutil.copytree(checkpoint(name), tmp_path / "twin")
    narrow, _ = quantize_folder(twin, tmp_path / "narrow", METHODS[method](False))
    ranks = ("-tp", 2) if "cpu" in device else ()
    with serve(narrow, *device, *SMALL, *ranks, "--pack-bf16", "on") as server:
        check_accuracy(twin, complete(server, PROMPTS, NEW_TOKENS, echo=True)[1], NEW_TOKENS)


def cached_tokens(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def plain(checkpoint):
    """Computes each prompt alone and in one piece."""
    with serve_on_cpu(checkpoint("qwen3_next"), "--no-enable-prefix-caching", "--max-num-seqs", 1) as server:
        yield server


@pytest.fixture(scope="module")
def caching(checkpoint):
    with serve_on_cpu(checkpoint("qwen3_next")) as server:
        yield server


def metric(server, name):
    with urllib.request.urlopen(server.url + "/metrics") as response:
        return float(re.search(rf"^{name}\S* (\S+)$", response.read().decode(), re.MULTILINE)[1])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_architecture(checkpoint, name, ranks):
    with serve_on_cpu(checkpoint(name), "-tp", ranks) as server:
        _, answers = complete(server, PROMPTS[::2], NEW_TOKENS, echo=True)
    check_accuracy(checkpoint(name), answers, NEW_TOKENS)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "flags"),
    [(name, ()) for name in MODELS]
    + [
        ("qwen3_next", ("-tp", 2)),
        ("qwen3_next", ("--max-num-batched-tokens", 37, "--block-size", 4)),
        # All the prompts fit at once, but not with their answers.
        ("qwen3_5", ("--block-size", 4, "--num-gpu-blocks-override", 70)),
    ],
)
def test_architecture_on_a_gpu(checkpoint, name, flags):
    check_on_gpu(checkpoint(name), PROMPTS, NEW_TOKENS, *flags)


@pytest.mark.gpu
def test_real_widths(checkpoint):
    check_on_gpu(checkpoint("qwen3_next", **REAL_WIDTHS), PROMPTS[:3], 16)


def test_chunks_and_prefix_hits_give_equal_bits(checkpoint, plain):
    with serve_on_cpu(checkpoint("qwen3_next"), "--max-num-batched-tokens", 7, "--block-size", 2) as server:
        for echo in (True, False):
            usage, answers = complete(server, PROMPTS, NEW_TOKENS, echo=echo)
            assert answers == complete(plain, PROMPTS, NEW_TOKENS, echo=echo)[1]
    assert cached_tokens(usage) >= 8 + 62 + 142


def test_preemption_gives_equal_bits(checkpoint, plain):
    # All the prompts fit at once, but not with their answers.
    with serve_on_cpu(checkpoint("qwen3_next"), "--block-size", 4, "--num-gpu-blocks-override", 70) as server:
        _, answers = complete(server, PROMPTS, NEW_TOKENS, echo=True)
        assert metric(server, "vllm:num_preemptions_total") > 0
    assert answers == complete(plain, PROMPTS, NEW_TOKENS, echo=True)[1]


@pytest.mark.parametrize("constraint", [{}, {"structured_outputs": {"regex": "[a-m]{30}"}}])
def test_choices_give_equal_bits(caching, plain, constraint):
    body = {"prompt": PROMPTS[3], "n": 4, "seed": 3, "max_tokens": NEW_TOKENS, "logprobs": 1} | constraint
    choices = caching.post("/v1/completions", **body)["choices"]
    assert len({choice["text"] for choice in choices}) == 4
    assert choices == plain.post("/v1/completions", **body)["choices"]


def test_a_second_turn_goes_on_from_the_first_reply(caching, plain):
    letters = list(range(ord("a"), ord("z")))  # so that the reply's text spells the same tokens again
    chat = functools.partial(caching.post, "/v1/chat/completions", seed=1, allowed_token_ids=letters)
    messages = [{"role": "user", "content": "Tell me about the delta rule, and take your time."}]
    first = chat(messages=messages, max_tokens=100)
    messages += [{"role": "assistant", "content": first["choices"][0]["message"]["content"]}]
    messages += [{"role": "user", "content": "Go on."}]
    body = {"messages": messages, "max_tokens": 10, "logprobs": True}
    second = chat(**body)
    assert cached_tokens(second["usage"]) == (first["usage"]["total_tokens"] - 1) // 16 * 16
    assert second["choices"] == plain.post(*chat.args, **chat.keywords, **body)["choices"]


def test_new_workers_do_not_trust_old_snapshots(caching, plain):
    expected = complete(plain, PROMPTS, NEW_TOKENS, echo=False)[1]
    assert complete(caching, PROMPTS, NEW_TOKENS, echo=False)[1] == expected
    for worker in workers_of(caching):
        os.kill(worker, signal.SIGKILL)
    assert complete(caching, PROMPTS, NEW_TOKENS, echo=False)[1] == expected


def test_a_gpu_would_refuse_larger_heads(checkpoint):
    command = [LOCKSTEP, "serve", checkpoint("qwen3_5"), "--dry-run", "--device-memory", "24G"]
    for size in 128, 136:
        overrides = ["--hf-overrides", json.dumps({"text_config": {"linear_value_head_dim": size}})]
        log = subprocess.run(
            command + overrides, capture_output=True, text=True, timeout=60, check=True
        ).stderr
        assert ("no kernels for delta nets with heads over 128" in log) == (size > 128)


@pytest.mark.parametrize(
    "overrides, ranks, complaint",
    [
        ({"linear_num_value_heads": 6}, 1, "a multiple of linear_num_key_heads"),
        ({"linear_key_head_dim": 12}, 1, "linear_key_head_dim"),
        ({"layer_types": ["sliding_attention"] * 3}, 1, "full_attention or linear_attention"),
        ({"linear_conv_kernel_dim": 3}, 1, "conv1d.weight"),
        ({"linear_num_key_heads": 3}, 2, "3 linear key heads"),
    ],
)
def test_refusals(checkpoint, overrides, ranks, complaint):
    flags = ["--device", "cpu", "--port", "0", "-tp", str(ranks)]
    flags += ["--hf-overrides", json.dumps({"text_config": overrides})]
    result = subprocess.run(
        [LOCKSTEP, "serve", checkpoint("qwen3_5"), *flags],
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert result.returncode == 1 and complaint in result.stderr, result.stderr
