"""`quant_method: compressed-tensors`, which llm-compressor writes. Each group of modules has a scheme of its own."""

import re
from typing import Any

from kvferry.engine.loading.schemes.base import Modules, Quantization, Scheme, Unsupported, group_size, listed
from kvferry.engine.loading.schemes.row_major import RowMajor
from kvferry.engine.models.sources import Role
from kvferry.kernels.packing import Element, Packing, ScaleType

FORMATS = (
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
ELEMENTS: dict[tuple[str, int], Element] = {
    ("float", 8): "e4m3",
    ("float", 4): "e2m1",
    ("int", 8): "uint8",
    ("int", 4): "uint4",
}
CLASSES: dict[str, tuple[Role, ...]] = {"Linear": ("layer", "head"), "Embedding": ("table",)}
CODES = ("{module}.weight_packed", "{weight}")


def parse(config: dict[str, Any]) -> Quantization:
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise Unsupported(f"compressed-tensors' {sparsity} format")
    for transform in ((config.get("transform_config") or {}).get("config_groups") or {}).values():
        # The others have been multiplied into the weights.
        if any(not each["location"].startswith("weight") for each in transform["apply"]):
            raise Unsupported(f"a {transform['type']} transform of its activations")
    by_name, by_pattern, by_class = [], [], []
    for group in (config.get("config_groups") or {}).values():
        if group.get("weights"):
            scheme, targets = _scheme(group, group.get("format") or config["format"]), listed(group["targets"])
            patterns = [each for each in targets if each.startswith("re:")]
            by_name.append((_modules([each for each in targets if each not in (*patterns, *CLASSES)]), scheme))
            by_pattern.append((_modules(patterns), scheme))
            by_class.append((_modules([each for each in targets if each in CLASSES]), scheme))
    return Quantization(
        "compressed-tensors", (*by_name, *by_pattern, *by_class), _modules(listed(config.get("ignore")))
    )


def _modules(targets: list[str]) -> Modules:
    patterns = (each.removeprefix("re:") if each.startswith("re:") else f"{re.escape(each)}$" for each in targets)
    return Modules.of(patterns, *(role for each in targets for role in CLASSES.get(each, ())))


def _scheme(group: dict[str, Any], form: str) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    if form not in FORMATS:
        raise Unsupported(f"compressed-tensors' {form} format")
    if not (element := ELEMENTS.get((kind, bits))):
        raise Unsupported(f"compressed-tensors' {bits}-bit {kind} weights")
    strategy, symmetric = weights.get("strategy"), weights.get("symmetric", True)
    if kind == "float" and not symmetric:
        raise Unsupported("compressed-tensors' float weights with zero points")
    height, width = 1, group_size(weights.get("group_size"))
    if strategy == "block":
        block = weights["block_structure"]
        height, width = (group_size(int(each)) for each in (block.split("x") if isinstance(block, str) else block))
    two_levels = strategy == "tensor_group"
    scale: ScaleType = "e4m3" if two_levels else "e8m0" if element == "e2m1" else "bfloat16"
    ordered = bool(width) and weights.get("actorder") in (True, "group", "dynamic")
    fp8_inputs = element == "e4m3" and inputs.get("type") == "float"
    packing = Packing(element, width, scale, not symmetric, two_levels, ordered, fp8_inputs)
    global_scale = "{module}.weight_global_scale" if two_levels else None
    return RowMajor(packing, height, CODES, global_scale=global_scale, global_divides=True)
