"""Real models, and tiny seeded ones of every family, with transformers as the judge."""

import copy
import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

from kvferry.engine import LLM, SamplingParams
from support.tokenizers import byte_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_360 = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"

VOCABULARY = 301
# No size is a multiple of a vector, and the heads don't divide by two.
LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 1024,
}
GEMMA = LLAMA | {"num_hidden_layers": 4, "head_dim": 16, "query_pre_attn_scalar": 5, "sliding_window": 8}
GEMMA["max_position_embeddings"] = 8192
STRETCHED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
OPT = {"vocab_size": VOCABULARY, "hidden_size": 72, "ffn_dim": 100, "num_hidden_layers": 2, "num_attention_heads": 3}

TINY = {
    "llama": ("llama", LLAMA),
    "llama-biased": ("llama", LLAMA | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-linear": ("llama", LLAMA | {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}}),
    "llama-llama3": (
        "llama",
        LLAMA
        | {"rope_parameters": STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "llama-yarn": (
        "llama",
        LLAMA | {"max_position_embeddings": 128, "rope_parameters": STRETCHED | {"rope_type": "yarn"}},
    ),
    "mistral": ("mistral", LLAMA | {"sliding_window": 21, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", LLAMA | {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}),
    "qwen3": ("qwen3", LLAMA | {"head_dim": 24}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}),
    "opt": ("opt", OPT),
    "opt-350m": ("opt", OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 40}),
    "gpt2": (
        "gpt2",
        {"vocab_size": VOCABULARY, "n_embd": 72, "n_layer": 2, "n_head": 3, "bos_token_id": 1, "eos_token_id": 2},
    ),
}
EXPERTS = LLAMA | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 44}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 52}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.15,
    "logits_scaling": 1.5,
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HYBRID = LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
GEMMA4 = LLAMA | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 8,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": VOCABULARY,
}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1, 1.5, 2, 3], "long_factor": [2, 4, 6, 8]}
# The families since the first release, whose identities have another form.
LATER = {
    "phi3": (
        "phi3",
        LLAMA
        | TOKENS
        | {
            "sliding_window": 21,
            "original_max_position_embeddings": 256,
            "rope_parameters": LONG_ROPE | {"partial_rotary_factor": 0.7},
        },
    ),
    "smollm3": (
        "smollm3",
        LLAMA | TOKENS | {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 19},
    ),
    "granite": ("granite", LLAMA | GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", EXPERTS | GRANITE | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3-moe": ("qwen3_moe", LLAMA | QWEN_EXPERTS | {"head_dim": 24, "mlp_only_layers": [0]}),
    "gpt-oss": (
        "gpt_oss",
        EXPERTS
        | {
            "head_dim": 16,
            "sliding_window": 8,
            "swiglu_limit": 1.0,
            "max_position_embeddings": 128,
            "rope_parameters": STRETCHED | {"rope_type": "yarn", "truncate": False},
        },
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4 | {"hidden_size_per_layer_input": 12, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 44},
    ),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        {key: HYBRID[key] for key in HYBRID.keys() - {"intermediate_size"}} | SHARED_EXPERT,
    ),
    "qwen3-next": ("qwen3_next", HYBRID | SHARED_EXPERT | {"norm_topk_prob": False, "mlp_only_layers": [1]}),
}
HYBRIDS = ("qwen3.5", "qwen3.5-moe", "qwen3-next")
FAMILIES = TINY | LATER

_folder = tempfile.TemporaryDirectory(prefix="kvferry-models-")


@functools.cache
def downloaded(name):
    """The folder of a hub model."""
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"))


def random_model(name, seed=0, **changes):
    """Its weights are large enough that every part of the arithmetic shows in the logits."""
    model_type, settings = FAMILIES[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings | changes))
    return seeded(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval(), seed)


def seeded(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for key, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_scale = parameter.ndim == 1 and key.endswith(("weight", "scale"))
        parameter.data = parameter.data + 0.2 * noise if is_scale else 0.15 * noise
        if key.endswith(("A_log", "sinks")):  # some heads remember for long, and some sinks take much
            parameter.data = noise - 2 if key.endswith("A_log") else noise + 2
    for key, buffer in model.named_buffers():
        if key.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2, generator=generator)
    return model


@functools.cache
def tiny(name, seed=0):
    """The folder of a tiny model. It has no tokenizer."""
    folder = Path(_folder.name, f"{name}-{seed}")
    random_model(name, seed).save_pretrained(folder)
    return folder


@functools.cache
def tiny_chat_model(name):
    """The folder of a tiny model with a tokenizer of its own, which has a token for each byte."""
    folder = shutil.copytree(tiny(name), Path(_folder.name, f"{name}-chat"))
    byte_tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    """Makes the file if need be."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def quick_llm(model, **settings):
    """It starts in little time, and has no tokenizer unless asked."""
    quick = {"attention_backend": "reference", "kv_cache_size": "1MiB", "skip_tokenizer_init": True, "threads": 1}
    return LLM(model, **quick | settings)


@functools.lru_cache(maxsize=1)
def judge(folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=torch.float32, attn_implementation="eager").eval()


@torch.inference_mode()
def expected_logprobs(model, tokens):
    """[position, vocabulary]"""
    return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def random_prompt(length, seed=0, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(seed)
    return {"prompt_token_ids": torch.randint(3, vocabulary, (length,), generator=generator).tolist()}


def greedy(max_tokens, **more):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=5, **more)


def largest_error(model, output):
    """How far any logprob of the reply is from transformers', for the same tokens."""
    reply = output.outputs[0]
    expected = expected_logprobs(model, output.prompt_token_ids + reply.token_ids)[len(output.prompt_token_ids) - 1 :]
    assert len(reply.logprobs) == len(reply.token_ids) > 0
    pairs = zip(expected, reply.logprobs, strict=False)
    return max(abs(float(row[token]) - entry.logprob) for row, entries in pairs for token, entry in entries.items())
