"""Tiny quantized checkpoints, each beside a float32 copy with the weights that its format's library reads back."""

import functools
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.models import random_model
from trials.compress import compressed, config_of, scheme_of, write_copy

# With two or three ranks, a share begins at a group of 128, inside one, or where no group of 16 can.
SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 8, "num_key_value_heads": 4}
SIZES |= {"head_dim": 16}
CHANGES = {
    "phi3": {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
    "qwen3-moe": {"moe_intermediate_size": 128, "num_experts": 3},
    "gpt-oss": {"intermediate_size": 96, "num_local_experts": 3},
    "qwen3.5": {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 64},
}
PROJECTIONS = r"(_proj|_proj_qkv|_proj_z|\.w\d)\.weight$"

_folder = tempfile.TemporaryDirectory(prefix="kvferry-quantized-")


@functools.cache
def original(family, stacked=False):
    folder = Path(_folder.name, f"{family}-{stacked}")
    model = random_model(family, **SIZES | CHANGES.get(family, {}))
    model.bfloat16().save_pretrained(folder, save_original_format=not stacked)
    return folder


def write(source, config, packers):
    """The two folders. `packers` maps patterns of names to functions that give a weight's tensors and its values."""
    folder, values = Path(tempfile.mkdtemp(dir=_folder.name)), {}

    def convert(name, weight):
        pack = next((pack for pattern, pack in packers.items() if re.search(pattern, name)), None)
        tensors, values[name] = pack(name, weight) if pack else ({name: weight}, weight)
        return tensors

    packed = write_copy(str(source), folder / "packed", convert, config)
    return packed, write_copy(str(source), folder / "floats", lambda name, _: {name: values[name].float()}, None)


def by_compressed_tensors(scheme, shuffled=False):
    """The library no longer writes an activation order, so `shuffled` moves its columns as its older releases did."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
    from compressed_tensors.quantization import dequantize

    def pack(name, weight):
        state, args = compressed(weight, scheme), scheme.weights
        scale = state["weight_scale"]
        scale = (decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale).float()
        if (args.type, args.num_bits) == ("float", 4):  # its decompressor would round to bfloat16
            codes = unpack_fp4_from_uint8(state["weight_packed"], *weight.shape, dtype=torch.float32)
            values = dequantize(codes, scale, args=args, global_scale=state.get("weight_global_scale"))
        else:
            compressor = BaseCompressor.get_value_from_registry(scheme.format)
            values = compressor.decompress(state | {"weight_scale": scale}, scheme)["weight"]
        if shuffled:
            seed = sum(name.encode()) if shuffled == "each" else sum(name.rsplit(".", 2)[0].encode())
            order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
            codes = unpack_from_int32(state["weight_packed"], args.num_bits, weight.shape)
            state["weight_packed"], values = pack_to_int32(codes[:, order], args.num_bits), values[:, order]
            state["weight_g_idx"] = (order // args.group_size).int()
        if scheme.input_activations and not scheme.input_activations.dynamic:
            state["input_scale"] = torch.ones(1)
        return {name.removesuffix("weight") + kind: each for kind, each in state.items()}, values

    return pack


def by_transformers_fp8(block, scale_fmt="float", scale_name="_scale_inv", transposed=False):
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt))

    def pack(name, weight):
        codes, scales = Fp8Quantize(quantizer)._quantize_one(name, weight).values()
        values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        codes, scales = (codes.mT, scales.mT) if transposed else (codes, scales)
        return {name: codes, name + scale_name: scales if block else scales.squeeze()}, values

    return pack


def by_mxfp4(name, weight):
    experts, inputs, outputs = weight.shape
    generator, size = torch.Generator().manual_seed(sum(name.encode())), (experts, outputs, inputs // 32)
    blocks = torch.randint(256, (*size, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(121, 124, size, generator=generator, dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def preset(name, family="qwen3-moe", shuffled=False, **weights):
    scheme = scheme_of(name, **weights)
    config = config_of(scheme, ignore=["lm_head", "re:.*mlp.gate$"])
    if shuffled:
        config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    return write(original(family), config, {PROJECTIONS: by_compressed_tensors(scheme, shuffled)})


def mixed():
    """A quantized embedding and head, and fused matrices whose pieces differ or are skipped."""
    targets = {
        "embed_tokens": (scheme_of("W8A16", group_size=32), "Embedding"),
        "lm_head": (scheme_of("W4A16_ASYM", group_size=64), "lm_head"),
        "q_proj.weight": (scheme_of("NVFP4A16"), "re:.*q_proj$"),
        "(v|up|down|o)_proj.weight": (scheme_of("FP8_DYNAMIC"), "Linear"),
    }
    for scheme, target in targets.values():
        scheme.targets = [target]
    config = config_of(*(scheme for scheme, _ in targets.values()), ignore=["re:.*k_proj$", "re:.*gate_proj$"])
    return write(original("llama"), config, {name: by_compressed_tensors(each) for name, (each, _) in targets.items()})


def fp8(family, block, pattern=PROJECTIONS, stacked=False, skipped=(), **how):
    config = {"quant_method": "fp8", "weight_block_size": block, "modules_to_not_convert": list(skipped)}
    return write(original(family, stacked), config, {pattern: by_transformers_fp8(block, **how)})


def mxfp4():
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    return write(original("gpt-oss"), config, {r"experts\.\w+_proj$": by_mxfp4})


STACKED = r"_proj(\.weight)?$"
WRITERS = {
    "fp8-tensor": lambda: fp8("llama-biased", None, scale_name="_scale"),
    "fp8-blocks": lambda: fp8("qwen3-moe", [64, 128]),
    "fp8-blocks-stacked": lambda: fp8("qwen3-moe", [32, 64], STACKED, stacked=True, scale_fmt="ue8m0"),
    "fp8-hybrid": lambda: fp8("qwen3.5", [64, 128], skipped=["linear_attn.in_proj_a", "linear_attn.in_proj_b"]),
    "ct-fp8-tensor": lambda: preset("FP8"),
    "ct-fp8-channel": lambda: preset("FP8_DYNAMIC", "phi3"),
    "ct-fp8-blocks": lambda: preset("FP8_BLOCK"),
    "ct-int8-channel": lambda: preset("W8A8"),
    "ct-int8-zeros": lambda: preset("W8A8", "llama", symmetric=False),
    "ct-int8-groups": lambda: preset("W8A16", "mixtral"),
    "ct-int4": lambda: preset("W4A16"),
    "ct-int4-zeros": lambda: preset("W4A16_ASYM", group_size=32),
    "ct-int4-bytes": lambda: preset("W4A8", "llama"),
    "ct-int4-ordered": lambda: preset("W4A16_ASYM", shuffled=True),
    "ct-int4-own-orders": lambda: preset("W4A16", "llama", shuffled="each"),
    "ct-mxfp4": lambda: preset("MXFP4A16"),
    "ct-nvfp4": lambda: preset("NVFP4A16"),
    "ct-mixed": mixed,
    "mxfp4": mxfp4,
}


@functools.cache
def written(name):
    return WRITERS[name]()
