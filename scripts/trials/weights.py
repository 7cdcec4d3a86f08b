"""How the weights' format and LoRA adapters change the CPU fast path's speed. The things compared take turns."""

import json
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from kvferry.deployments.bench.command import DEFAULT_MODEL
from kvferry.deployments.bench.workloads import WORKLOADS, Completion, Generate, Workload, measure
from peers.models import LARGER

ROUNDS = 3
SETTINGS = {"load_format": "dummy", "skip_tokenizer_init": True, "kv_cache_size": "512MiB", "max_model_len": 512}
PREFILL = Workload("prefill", requests=1, prompt_tokens=256, output_tokens=1)
ADAPTERS, RANK = 8, 16
# As llm-compressor's FP8_DYNAMIC, W8A16 and W4A16 write them, with the head left in 16 bits.
FORMATS = {
    "FP8": ("float-quantized", {"type": "float", "num_bits": 8, "strategy": "channel"}),
    "8-bit integers": ("pack-quantized", {"type": "int", "num_bits": 8, "strategy": "channel"}),
    "4-bit integers": ("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}),
}


def formats() -> None:
    """The four models need 9 GB. Their weights are dummies, since no product's time depends on the values."""
    from kvferry.deployments.bench.in_process import InProcessTarget

    def load(form: str, weights: dict[str, Any]) -> Generate:
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        config = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups, "ignore": ["lm_head"]}
        return InProcessTarget(LARGER, SETTINGS | {"hf_overrides": {"quantization_config": config}}).generate

    sixteen = InProcessTarget(LARGER, SETTINGS).generate
    packed = {name: load(*each) for name, each in FORMATS.items()}
    _report(LARGER, {"bfloat16": sixteen} | packed, [WORKLOADS["single"], PREFILL])


def lora() -> None:
    for model in (DEFAULT_MODEL, LARGER):
        _compare_adapters(model)


def _compare_adapters(model: str) -> None:
    """Each request has an adapter of its own, on every matrix of every layer."""
    from kvferry.deployments.bench.in_process import InProcessTarget
    from kvferry.engine import LoRARequest
    from kvferry.engine.lora.targets import base_modules

    base = InProcessTarget(model, SETTINGS)
    adapted = InProcessTarget(model, SETTINGS | {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": RANK})
    resolved = adapted.llm.resolved
    with tempfile.TemporaryDirectory() as folder:
        requests = [LoRARequest(f"adapter{number}", number + 1, f"{folder}/{number}") for number in range(ADAPTERS)]
        for request in requests:
            _write_adapter(Path(request.lora_path), base_modules(model, resolved.spec, resolved.settings).shapes)

        def with_adapters(prompts: list[list[int]], output_tokens: int) -> list[Completion]:
            return adapted.generate(prompts, output_tokens, requests[: len(prompts)])

        engines: dict[str, Generate] = {
            "no LoRA": base.generate,
            "no adapter chosen": adapted.generate,
            f"{ADAPTERS} adapters": with_adapters,
        }
        _report(model, engines, [WORKLOADS["batch8"]])


def _write_adapter(folder: Path, shapes: Mapping[str, tuple[int, int]]) -> None:
    import torch
    from safetensors.torch import save_file

    random = partial(torch.normal, 0, 0.02)
    tensors = {}
    for module, (outputs, inputs) in shapes.items():
        tensors[f"base_model.model.model.{module}.lora_A.weight"] = random((RANK, inputs))
        tensors[f"base_model.model.model.{module}.lora_B.weight"] = random((outputs, RANK))
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))


def _report(model: str, engines: Mapping[str, Generate], workloads: list[Workload]) -> None:
    """A ratio is the median of the rounds' own, over the first engine."""
    turns = list(zip(*(measure(generate, workloads, ROUNDS) for generate in engines.values()), strict=True))
    for workload in workloads:
        own = [turn for turn in turns if turn[0].workload == workload]
        tokens = workload.prompt_tokens if workload == PREFILL else workload.requests * workload.output_tokens
        for number, name in enumerate(engines):
            rate = median(tokens / turn[number].wall_s for turn in own)
            ratio = median(turn[0].wall_s / turn[number].wall_s for turn in own)
            print(f"{model}, {workload.name}, {name}: {rate:.1f} tokens/s ({ratio:.2f}x).")
