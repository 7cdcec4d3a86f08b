"""The models that the engines are compared on: two dense ones, one with routed experts, and a hybrid."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kvferry.deployments.bench.command import DEFAULT_MODEL
from kvferry.deployments.bench.workloads import BenchError
from peers.builds import CACHE

LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QWEN3_5_SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}


@dataclass(frozen=True)
class Model:
    name: str  # also names its converted copies
    label: str
    checkpoint: Callable[[], Path]  # fetches or makes its folder, the first time
    trained: bool = True
    gguf_flags: tuple[str, ...] = ()  # for llama.cpp's converter


def _downloaded(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*"))
    except OSError as error:
        raise BenchError(f"Can't fetch {repository}: {error}") from error


def _random_hybrid() -> Path:
    """It borrows a tokenizer, as llama.cpp's converter wants one."""
    folder = CACHE / "qwen3.5-checkpoint"
    if not folder.exists():
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig

        torch.manual_seed(0)
        unfinished, config = folder.with_suffix(".unfinished"), Qwen3_5TextConfig.from_dict(QWEN3_5_SHAPE)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(unfinished)
        AutoTokenizer.from_pretrained(SMOLLM2.checkpoint()).save_pretrained(unfinished)
        unfinished.rename(folder)
    return folder


SMOLLM2 = Model("smollm2", DEFAULT_MODEL, partial(_downloaded, DEFAULT_MODEL))
SMOLLM2_LARGER = Model("smollm2-1.7b", LARGER, partial(_downloaded, LARGER))
EXPERTS = Model("granite", GRANITE, partial(_downloaded, GRANITE))
HYBRID = Model(
    "qwen3.5", "Qwen3.5-0.8B's shape, with random weights", _random_hybrid, trained=False, gguf_flags=("--no-mtp",)
)
MODELS = {model.name: model for model in (SMOLLM2, SMOLLM2_LARGER, EXPERTS, HYBRID)}
