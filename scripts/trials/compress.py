"""Writes a quantized copy of a checkpoint with the compressed-tensors library, rounding to the nearest code.

PYTHONPATH=scripts python -m trials.compress HuggingFaceTB/SmolLM2-1.7B-Instruct W4A16 FOLDER
"""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from kvferry.engine.loading.source import ModelSource
from kvferry.engine.loading.weight_files import weight_files


def scheme_of(preset: str, **weights: Any) -> Any:
    """One of the library's, such as FP8_DYNAMIC, FP8_BLOCK, W8A16, W4A16, MXFP4 or NVFP4, with any changes."""
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    return scheme


def compressed(weight: Tensor, scheme: Any) -> dict[str, Tensor]:
    """What the library stores for one module."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, (outputs, inputs) = scheme.weights, weight.shape
    height, width = args.block_structure or (outputs if args.strategy == "tensor" else 1, args.group_size or inputs)
    padded = functional.pad(weight, (0, -inputs % width, 0, -outputs % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    lowest, highest = blocks.amin((1, 3)), blocks.amax((1, 3))
    if args.strategy == "tensor":
        lowest, highest = lowest.squeeze(), highest.squeeze()
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(lowest.min(), highest.max())
    scale, zero_point = calculate_qparams(lowest, highest, args, state.get("weight_global_scale"))
    state |= {"weight_scale": scale, "weight_zero_point": zero_point}
    return dict(BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme))


def config_of(*schemes: Any, ignore: list[str]) -> dict[str, Any]:
    from compressed_tensors.quantization import QuantizationConfig

    groups = {f"group_{number}": scheme for number, scheme in enumerate(schemes)}
    form = schemes[0].format if len(schemes) == 1 else "mixed-precision"
    config = QuantizationConfig(config_groups=groups, format=form, quantization_status="compressed", ignore=ignore)
    return dict(config.model_dump(mode="json"))


def write_copy(
    model: str, folder: Path, convert: Callable[[str, Tensor], dict[str, Tensor]], config: dict[str, Any] | None
) -> Path:
    """`convert` gives the tensors that stand in for one of the model's."""
    source = ModelSource(model).pinned()
    others = shutil.ignore_patterns("*.safetensors*", "*.bin", "onnx", "runs")
    shutil.copytree(source.folder(), folder, ignore=others, copy_function=shutil.copyfile, dirs_exist_ok=True)
    given = source.settings("config.json") | ({"quantization_config": config} if config else {})
    (folder / "config.json").write_text(json.dumps(given))
    originals = (each for path in weight_files(source) for each in load_file(path).items())
    tensors = {name: each.contiguous() for original in originals for name, each in convert(*original).items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def compress(model: str, scheme: Any, folder: Path) -> Path:
    """Of a dense model. As is usual, its embedding and head stay as they are."""

    def convert(name: str, tensor: Tensor) -> dict[str, Tensor]:
        if not name.endswith("_proj.weight"):
            return {name: tensor}
        return {name.removesuffix("weight") + kind: each for kind, each in compressed(tensor, scheme).items()}

    return write_copy(model, folder, convert, config_of(scheme, ignore=["lm_head"]))


if __name__ == "__main__":
    compress(sys.argv[1], scheme_of(sys.argv[2]), Path(sys.argv[3]))
