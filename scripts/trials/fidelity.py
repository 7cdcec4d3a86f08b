"""How far real checkpoints' logprobs are from transformers' float32 ones. SmolLM3-3B needs 13 GB of memory.

For one model: PYTHONPATH=scripts python -m trials.fidelity MODEL [SETTINGS AS JSON ...]
"""

import gc
import json
import sys
from collections.abc import Sequence
from typing import Any

MODELS = ("ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B")
SETTINGS: tuple[dict[str, Any], ...] = ({"dtype": "float32"}, {})  # the second is the checkpoint's own type
CHAT = [{"role": "user", "content": "In two sentences, why is the sky blue?"}]
TOKENS = 24


def compare() -> None:
    for model in MODELS:
        compare_one(model, SETTINGS)


def compare_one(name: str, each_settings: Sequence[dict[str, Any]]) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    outputs = [_reply(name, settings) for settings in each_settings]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    for settings, output in zip(each_settings, outputs, strict=True):
        prompt, reply = output.prompt_token_ids, output.outputs[0]
        with torch.inference_mode():
            logits = model(torch.tensor([prompt + reply.token_ids])).logits[0, len(prompt) - 1 : -1]
        pairs = zip(logits.log_softmax(-1), reply.logprobs, strict=True)
        error = max(abs(float(row[token]) - entry.logprob) for row, top in pairs for token, entry in top.items())
        same = int((logits.argmax(-1) == torch.tensor(reply.token_ids)).sum())
        print(f"{name} with {settings}: off by at most {error:.1e}, and {same} of {TOKENS} greedy tokens agree.")
        print(f"  After {len(prompt)} tokens: {reply.text!r}")


def _reply(name: str, settings: dict[str, Any]) -> Any:
    from kvferry.engine import LLM, SamplingParams

    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, logprobs=5)
    with LLM(name, kv_cache_size="256MiB", max_model_len=512, **settings) as llm:
        (output,) = llm.chat(CHAT, params, use_tqdm=False)
    del llm
    gc.collect()  # the next model needs its memory
    return output


if __name__ == "__main__":
    compare_one(sys.argv[1], [json.loads(each) for each in sys.argv[2:]] or SETTINGS)
