"""Wrote the tiny checkpoints beside it with their formats' own libraries, which the tests don't install.

    python tests/engine/quantized/record.py

It needs the Python files of auto-gptq 0.7.1, autoawq 0.2.9 and nvidia-modelopt 0.49.0 on the path. Each folder also has
`expected.safetensors`: transformers' logprobs in float32, with the weights that the library reads back.
"""

import copy
import json
import shutil
import sys
import tempfile
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1]))

from support.models import expected_logprobs, judge, random_model, random_prompt  # noqa: E402

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "num_experts": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
TOKENS = random_prompt(16, vocabulary=64)["prompt_token_ids"]


def without_top_level(*packages):
    """Their `__init__` files import models that today's transformers no longer has."""
    for name in packages:
        sys.modules[name] = module_from_spec(find_spec(name))


def gptq(bits, group_size, desc_act, sym):
    without_top_level("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    def pack(module, linear):
        # Modules that read the same activations get the same order, as in a real run.
        generator = torch.Generator().manual_seed(sum(module.rpartition(".")[0].encode()))
        inputs = torch.randn(512, linear.in_features, generator=generator)
        solver = GPTQ(linear)
        solver.quantizer.configure(bits, perchannel=True, sym=sym)
        solver.add_batch(inputs, None)
        with mock.patch("torch.cuda.synchronize"):
            scales, zeros, g_idx = solver.fasterquant(group_size=group_size, actorder=desc_act)
        packed = QuantLinear(bits, group_size, linear.in_features, linear.out_features, False)
        packed.pack(linear.half(), scales, zeros, g_idx)
        stored = copy.deepcopy(packed.state_dict())
        return stored, packed.float()(torch.eye(linear.in_features)).T

    return pack, {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}


def awq():
    without_top_level("awq", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def pack(_, linear):
        groups = linear.weight.unflatten(1, (-1, 32))
        scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half().float()
        zeros = (-groups.amin(-1) / scales).round().clamp(0, 15)
        codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
        linear.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
        packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        return packed.state_dict(), dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T

    return pack, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}


def by_module(folder, pack, config):
    random_model("qwen3-moe", **SIZES).half().save_pretrained(folder)
    stored, weights = {}, load_file(folder / "model.safetensors")
    for name, weight in list(weights.items()):
        if not name.endswith("_proj.weight"):
            stored[name] = weight.clone()
            continue
        module, linear = name.removesuffix(".weight"), torch.nn.Linear(*weight.shape[::-1], bias=False)
        linear.weight.data = weight.float()
        tensors, weights[name] = pack(module, linear)
        stored |= {f"{module}.{kind}": each.contiguous() for kind, each in tensors.items()}
    write_expected(folder, weights)
    save_file(stored, folder / "model.safetensors")
    given = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(given | {"quantization_config": config}, indent=2))


def by_modelopt(folder, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = random_model("qwen3-moe", **SIZES).bfloat16()
    model.config.architectures = [type(model).__name__]
    mtq.quantize(model, getattr(mtq, recipe), lambda each: each(torch.tensor([TOKENS])))
    export_hf_checkpoint(model, export_dir=folder)
    stored = load_file(folder / "model.safetensors")
    weights = {name: each for name, each in stored.items() if name.endswith(".weight")}
    for name, codes in weights.items():
        if codes.dtype == torch.uint8:
            tensor = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
            scales = {"scale": stored[f"{name}_scale"], "double_scale": stored[f"{name}_scale_2"]}
            weights[name] = tensor.dequantize(block_sizes={-1: 16}, **scales)
        elif codes.dtype == torch.float8_e4m3fn:
            weights[name] = from_quantized_weight(codes, stored[f"{name}_scale"], "fp8", torch.float32)
    write_expected(folder, weights)


def write_expected(folder, weights):
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as plain:
        Path(plain, "config.json").write_text(json.dumps(config))
        save_file({name: each.float().contiguous() for name, each in weights.items()}, Path(plain, "model.safetensors"))
        logprobs = expected_logprobs(judge(plain), TOKENS)
    save_file({"tokens": torch.tensor(TOKENS), "logprobs": logprobs}, folder / "expected.safetensors")
    (folder / "generation_config.json").unlink(missing_ok=True)


WRITERS = {
    "gptq-4-ordered": lambda folder: by_module(folder, *gptq(4, 32, desc_act=True, sym=False)),
    "gptq-8": lambda folder: by_module(folder, *gptq(8, -1, desc_act=False, sym=True)),
    "awq": lambda folder: by_module(folder, *awq()),
    "modelopt-fp8": lambda folder: by_modelopt(folder, "FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": lambda folder: by_modelopt(folder, "NVFP4_DEFAULT_CFG"),
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or WRITERS:
        shutil.rmtree(HERE / name, ignore_errors=True)
        WRITERS[name](HERE / name)
