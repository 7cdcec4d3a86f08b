"""What rounding costs in perplexity, beside llama.cpp on the same tokens."""

import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from kvferry.deployments.bench.command import DEFAULT_MODEL
from peers import llama_cpp

CONTEXT, CHUNKS = 512, 40
# Python's language reference, as `help` shows it: real prose that every installation has.
TEXT = "\n\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))[: 8 * CONTEXT * CHUNKS]
OURS: dict[str, dict[str, Any]] = {
    "16-bit": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "16-bit with u8 KV": {"kv_cache_dtype": "u8"},
}


def compare() -> None:
    results = {f"kvferry, {name}": _ours(settings) for name, settings in OURS.items()}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "text")).write_text(TEXT, encoding="utf-8")
        for precision in ("f16", "Q8_0", "Q4_0"):
            results[f"llama.cpp, {precision}"] = llama_cpp.perplexity(precision, path, CONTEXT, CHUNKS)
    whole = results["kvferry, 16-bit"]
    for name, value in results.items():
        print(f"Perplexity, {name}: {value:.3f} ({value / whole - 1:+.2%}).")


def _ours(settings: dict[str, Any]) -> float:
    """As llama.cpp counts: the tokens after the middle one of each chunk."""
    from kvferry.engine import LLM, SamplingParams

    with LLM(DEFAULT_MODEL, kv_cache_size="512MiB", **settings) as llm:
        assert llm.tokenizer
        tokens = llm.tokenizer.encode(TEXT)
        prompts = [{"prompt_token_ids": tokens[n * CONTEXT : (n + 1) * CONTEXT]} for n in range(CHUNKS)]
        outputs = llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    scores = [
        entry[token].logprob
        for output in outputs
        for entry, token in list(zip(output.prompt_logprobs or (), output.prompt_token_ids, strict=True))[
            CONTEXT // 2 + 1 :
        ]
        if entry
    ]
    return math.exp(-sum(scores) / len(scores))
