"""Seeded LoRA adapters for the tiny models, written by PEFT."""

import functools
import tempfile
from pathlib import Path

import torch

from kvferry.engine import LoRARequest
from support.models import random_model

_folder = tempfile.TemporaryDirectory(prefix="kvferry-adapters-")

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
KINDS = {
    "plain": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    "rslora": {"r": 16, "lora_alpha": 5, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "down_proj"]},
    "patterns": {
        "r": 4,
        "lora_alpha": 4,
        "target_modules": [*ATTENTION, "up_proj"],
        "rank_pattern": {"k_proj": 1, r"layers\.1\.mlp\.up_proj": 11},
        "alpha_pattern": {"^model.layers.0.self_attn.o_proj": 9},
    },
}


def save_adapter(folder, base, seed=0, safe_serialization=True, **config):
    """Returns the transformers model `base` with the adapter, whose updates are about a third of its weights."""
    import peft  # only now: it takes seconds

    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **config)).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder, safe_serialization=safe_serialization)
    return model


@functools.cache
def adapted(kind="plain", family="llama", seed=0):
    """A request for an adapter of a tiny model, and the judge of its results."""
    folder = Path(_folder.name, f"{family}-{kind}-{seed}")
    return LoRARequest(kind, 1, str(folder)), save_adapter(folder, random_model(family), seed, **KINDS[kind])
