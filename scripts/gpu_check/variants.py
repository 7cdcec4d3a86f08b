"""The ways to run a shape that are timed beside its bfloat16 weights."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from kvferry.engine import LoRARequest

ADAPTERS, RANK = 8, 16
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
VARIANTS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "fp8": {"quantization": "fp8"},
    "int4": {"hf_overrides": {"quantization_config": GPTQ}},
    "fp8_kv": {"kv_cache_dtype": "fp8"},
    "lora": {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": RANK},
}


def save_adapters(folder: str) -> list[LoRARequest]:
    """Random ones in PEFT's layout, for every projection of the model in this folder."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    shapes = {name: module.weight.shape for name, module in model.named_modules() if name.endswith("_proj")}
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": list(shapes)}
    requests = []
    for number in range(1, ADAPTERS + 1):
        own, tensors = Path(folder, f"adapter-{number}"), {}
        for name, (outputs, inputs) in shapes.items():
            for side, size in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                tensors[f"base_model.model.{name}.lora_{side}.weight"] = (torch.randn(size) / 100).bfloat16()
        own.mkdir()
        (own / "adapter_config.json").write_text(json.dumps(config))
        save_file(tensors, own / "adapter_model.safetensors")
        requests.append(LoRARequest(own.name, number, str(own)))
    return requests
