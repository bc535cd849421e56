"""Writes quantised checkpoints as each method does, beside twins with the dequantised weights in float32."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from checkpoints import make_checkpoint, write_json
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
ROUTERS = "re:.*mlp.gate$"


def in_groups(weight, size):
    """[outputs, groups, size]. -1 is the whole row, and the last group is filled up with zeros."""
    size = weight.shape[1] if size == -1 else size
    return torch.nn.functional.pad(weight, (0, -weight.shape[1] % size)).unflatten(1, (-1, size))


def slack(shape):
    """Makes scales differ more than they would, so that mix-ups show."""
    return 1 + torch.rand(shape)


def words_of(nibbles, order=range(8)):
    """Packs the last axis."""
    eights = in_groups(nibbles.long(), 8)[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def round_to_int4(weight, group_size):
    groups = in_groups(weight, group_size)
    scales = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-3) / 7 * slack(groups[..., :1].shape)).half()
    zeros = torch.randint(5, 11, scales.shape)
    zeros[::5, ::2], zeros[1::7, 1::2] = 0, 15
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    exact, codes = (part.flatten(1)[:, : weight.shape[1]] for part in ((codes - zeros) * scales, codes))
    return codes, scales[..., 0], zeros[..., 0], exact


def awq(group_size):
    def pack(weight):
        codes, scales, zeros, exact = round_to_int4(weight, group_size)
        qweight, qzeros = words_of(codes.T, AWQ_ORDER), words_of(zeros.T, AWQ_ORDER)
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, exact

    return pack


def gptq(group_size, version):
    def pack(weight):
        codes, scales, zeros, exact = round_to_int4(weight, group_size)
        qzeros = words_of(zeros.T) - (0x11111111 if version == 1 else 0)
        g_idx = torch.arange(weight.shape[1], dtype=torch.int32) // in_groups(weight, group_size).shape[2]
        return {"qweight": words_of(codes).T, "qzeros": qzeros, "scales": scales.T, "g_idx": g_idx}, exact

    return pack


def round_to_fp4(groups, scales):
    """The bytes of codes, and the weights that they stand for."""
    sizes = ((groups / scales).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, (E2M1[sizes] * groups.sign() * scales).flatten(1)


def modelopt_nvfp4(weight):
    groups = in_groups(weight, 16)
    whole = weight.abs().max() / (448 * 6) * slack(())
    scales = (groups.abs().amax(-1, keepdim=True) / 6 / whole).clamp(min=2**-9).to(FP8)
    codes, exact = round_to_fp4(groups, scales.float() * whole)
    tensors = {"weight": codes, "weight_scale": scales[..., 0], "weight_scale_2": whole}
    return tensors | {"input_scale": torch.tensor(0.1)}, exact


def modelopt_fp8(weight):
    scale = weight.abs().max() / 448 * slack(())
    codes = (weight / scale).to(FP8)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * scale


def mxfp4(weight):
    groups = in_groups(weight, 32)
    exponents = (
        (groups.abs().amax(-1, keepdim=True) / 6 * slack(groups[..., :1].shape)).log2().ceil().clamp(min=-127)
    )
    codes, exact = round_to_fp4(groups, 2**exponents)
    return {
        "blocks": codes.unflatten(1, (-1, 16)),
        "scales": (exponents[..., 0] + 127).to(torch.uint8),
    }, exact


def stack_experts(tensors):
    """As gpt-oss has them: the rows of gate and up alternate."""
    for last in [name for name in tensors if ".experts.0.down_proj." in name]:
        prefix, part = last.split("0.down_proj.")
        count = sum(name.startswith(prefix) and name.endswith(f"down_proj.{part}") for name in tensors)
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}{expert}.{module}_proj.{part}") for expert in range(count)])
            for module in ("gate", "up", "down")
        )
        tensors[f"{prefix}gate_up_proj_{part}"] = torch.stack([gate, up], 2).flatten(1, 2)
        tensors[f"{prefix}down_proj_{part}"] = down


@dataclass
class Method:
    settings: dict
    pack: Callable  # from a module's name to its packer, which gives tensors and weights; or to None
    file: str = "config.json"


def projections(pack, head):
    return lambda module: (
        pack if module.endswith("_proj") or "_proj_" in module or (head and module == "lm_head") else None
    )


def compressed(preset, form, head, **changes):
    """The format's own library writes the settings, packs the tensors and unpacks them."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    compressor = BaseCompressor.get_value_from_registry(form)

    def pack(weight):
        groups = in_groups(weight, scheme.weights.group_size or -1)
        state = {"weight": weight}
        if "nvfp4" in form:
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max()) / slack(())
        wider = slack(groups.shape[:2])
        low, high = groups.amin(-1) * wider, groups.amax(-1) * wider
        scales, zeros = calculate_qparams(low, high, scheme.weights, state.get("weight_global_scale"))
        state |= {"weight_scale": scales.bfloat16(), "weight_zero_point": zeros}
        tensors = compressor.compress(state, scheme)
        wide = {"weight_scale": scales.bfloat16().float()} if form == "pack-quantized" else {}
        return tensors, compressor.decompress(tensors | wide, scheme)["weight"].float()

    ignore = [ROUTERS] + ["lm_head"] * (not head)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=form, ignore=ignore)
    return Method(config.model_dump(mode="json"), projections(pack, head))


def modelopt_settings(algorithm, head, **more):
    excluded = ["*mlp.gate"] + ["lm_head"] * (not head)
    return {"quantization": {"quant_algo": algorithm, "exclude_modules": excluded} | more}


def modelopt_mixed(head):
    """Attention is in FP8, and the rest in NVFP4."""
    layers = {"lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16}} if head else {}
    for layer in range(2):
        layers[f"model.layers.{layer}.self_attn"] = {"quant_algo": "FP8"}
        layers[f"model.layers.{layer}.mlp"] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    rest = projections(modelopt_nvfp4, head)
    return Method(
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers},
        lambda module: modelopt_fp8 if "self_attn" in module else rest(module),
    )


def gptq_settings(group_size, head, **more):
    return {"bits": 4, "group_size": group_size, "desc_act": False, "sym": False, "lm_head": head} | more


# Each takes whether the head is quantised too.
METHODS = {
    "ct-int4": lambda head: compressed("W4A16", "pack-quantized", head, group_size=32),
    "ct-int4-asymmetric": lambda head: compressed("W4A16_ASYM", "pack-quantized", head, group_size=64),
    "ct-int4-channel": lambda head: compressed(
        "W4A16_ASYM", "pack-quantized", head, strategy="channel", group_size=None
    ),
    "ct-nvfp4": lambda head: compressed("NVFP4", "nvfp4-pack-quantized", head),
    "ct-mxfp4": lambda head: compressed("MXFP4A16", "mxfp4-pack-quantized", head),
    "modelopt-nvfp4": lambda head: Method(
        modelopt_settings("NVFP4", head, group_size=16),
        projections(modelopt_nvfp4, head),
        "hf_quant_config.json",
    ),
    "modelopt-fp8": lambda head: Method(
        modelopt_settings("FP8", head), projections(modelopt_fp8, head), "hf_quant_config.json"
    ),
    "modelopt-mixed": modelopt_mixed,
    "awq": lambda head: Method(
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True},
        projections(awq(64), False),
    ),
    "awq-old": lambda head: Method(
        {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, projections(awq(32), False), "quant_config.json"
    ),
    "gptq": lambda head: Method(
        gptq_settings(128, head), projections(gptq(128, 1), head), "quantize_config.json"
    ),
    "gptq-v2": lambda head: Method(
        gptq_settings(-1, head, quant_method="gptq", checkpoint_format="gptq_v2", desc_act=True),
        projections(gptq(-1, 2), head),
    ),
    "mxfp4-stacked": lambda head: Method(
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
        lambda module: mxfp4 if ".experts." in module else None,
    ),
}


def change_config(folder, **changes):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | changes)


def write_settings(folder, settings, file="config.json"):
    if file == "config.json":
        change_config(folder, quantization_config=settings)
    else:
        write_json(folder / file, settings)


def make_pair(folder, method, model):
    """A checkpoint that is quantised by that method, and its twin."""
    return quantize_folder(make_checkpoint(folder / "twin", **model), folder / "narrow", method)


def quantize_folder(twin, narrow, method):
    """Makes `narrow` from `twin`, whose weights it replaces with the dequantised ones."""
    shutil.copytree(twin, narrow)
    stored = load_file(twin / "model.safetensors")
    exact = {name: tensor.float() for name, tensor in stored.items()}
    torch.manual_seed(0)
    for name, weight in exact.items():
        module = name.removesuffix(".weight")
        if weight.dim() == 2 and (pack := method.pack(module)):
            tensors, exact[name] = pack(weight)
            del stored[name]
            stored |= {f"{module}.{part}": tensor for part, tensor in tensors.items()}
    if method.settings.get("quant_method") == "mxfp4":
        stack_experts(stored)
    for tensors, where in (stored, narrow), (exact, twin):
        dense = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(dense, where / "model.safetensors", {"format": "pt"})
    write_settings(narrow, method.settings, method.file)
    return narrow, twin
