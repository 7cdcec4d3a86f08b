"""One back end: the conformance suite, tiny models beside transformers, and a handover to the CPU and back."""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers

from gpu_check.handoff import join
from kvferry.engine import LLM, SamplingParams
from kvferry.engine.cache.layout import CacheLayout
from kvferry.engine.cache.messages import Handoff
from kvferry.engine.cache.spec import CacheSpec
from kvferry.engine.request import Request, TokenEvent
from kvferry.kernels import registry
from kvferry.kernels.conformance import CACHE_CHECKS, COMPUTE_CHECKS
from kvferry.kernels.cuda.gpus import describe_gpu
from kvferry.kernels.registry import FIRST_WITH_BFLOAT16, Candidate, Gpu, Needs
from kvferry.kernels.selftest.process import SelfTest, first_failure

HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 4, 2, 128, 512
WINDOW, CHUNK = 40, 64
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "initializer_range": 0.05,  # large enough that a wrong key shows in the logits
}
# Each with its kinds of layer.
MODELS: dict[str, tuple[dict[str, Any], tuple[tuple[bool, bool], ...]]] = {
    "llama": ({}, ((False, False),)),
    "gemma2": (
        {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 100},
        ((False, True), (True, True)),
    ),
}
# Of a logprob, from float32 transformers'.
TOLERANCE = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1.5e-1}
ON_CPU = "cpu" if registry.installed("llvmlite") else "reference"
PROMPT_TOKENS, REPLY_TOKENS, LONG_REPLY_TOKENS = 300, 24, 230
GREEDY = SamplingParams(temperature=0, max_tokens=REPLY_TOKENS, ignore_eos=True, logprobs=0, seed=0)

Result = tuple[bool, str]


def check(candidate: Candidate, gpu: Gpu | None) -> Iterator[Result]:
    for family, (changes, masks) in MODELS.items():
        old = gpu and gpu.capability < FIRST_WITH_BFLOAT16
        dtype = "bfloat16" if not old else "float32" if family == "gemma2" else "float16"
        needs = Needs(HEADS, KV_HEADS, HEAD_DIM, candidate.block_multiple, dtype, dtype, masks)
        if reason := candidate.misfit(needs, gpu):
            print(f"skipped  {candidate.name}, {family}: {reason}")
            continue
        options = candidate.options_for(gpu)
        checks = dict.fromkeys([*CACHE_CHECKS, *COMPUTE_CHECKS, *(check for each in options for check in each.checks)])
        names = tuple(option.name for option in options)
        failure = first_failure(SelfTest(candidate, needs, tuple(checks), gpu, options=names))
        yield not failure, f"{family}, {dtype}: {failure or f'{len(checks)} conformance checks'} {list(names)}"
        if failure:
            return

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SHAPE | changes)
        judge = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        with tempfile.TemporaryDirectory() as folder:
            judge.to(getattr(torch, dtype)).save_pretrained(folder)
            judge = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, attn_implementation="eager"
            )
            # Room for two prompts and not for their replies, so that one is swapped out.
            windows = tuple(WINDOW if windowed else None for windowed, _ in masks)
            layout = CacheLayout(
                needs.block_size, tuple(CacheSpec(KV_HEADS, HEAD_DIM, each) for each in windows), 0, 0, CHUNK
            )
            least_at_end = layout.blocks_for(PROMPT_TOKENS + LONG_REPLY_TOKENS) + windows.count(WINDOW)
            blocks = min(2 * layout.peak_blocks(PROMPT_TOKENS), 2 * least_at_end - 1)
            shared: dict[str, Any] = {"skip_tokenizer_init": True, "max_model_len": 540, "swap_space": "64MiB"}
            with (
                LLM(
                    folder,
                    device=candidate.device,
                    attention_backend=candidate.name,
                    block_size=needs.block_size,
                    num_kv_blocks=blocks,
                    max_num_seqs=4,
                    max_num_batched_tokens=CHUNK,
                    **shared,
                ) as ours,
                LLM(
                    folder, device="cpu", attention_backend=ON_CPU, kv_cache_size="16MiB", threads=1, **shared
                ) as on_cpu,
            ):
                for passed, what in (_generate(ours, judge, dtype), _hand_over(ours, on_cpu, judge, dtype)):
                    yield passed, f"{family}, {dtype}: {what}"


def _prompt(seed: int) -> list[int]:
    return list(torch.randint(3, VOCABULARY, (PROMPT_TOKENS,), generator=torch.Generator().manual_seed(seed)).tolist())


def _error(judge: Any, prompt: list[int], reply: list[int], logprobs: list[float]) -> float:
    with torch.inference_mode():
        expected = judge(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return float((expected[range(len(reply)), reply] - torch.tensor(logprobs)).abs().nan_to_num(torch.inf).max())


def _generate(llm: LLM, judge: Any, dtype: str) -> Result:
    """Until memory runs out, then again from the prefix cache, with forks."""
    prompts = [{"prompt_token_ids": _prompt(seed)} for seed in (0, 1)]
    long = GREEDY.model_copy(update={"max_tokens": LONG_REPLY_TOKENS})
    forked = GREEDY.model_copy(update={"n": 2, "temperature": 1.0, "top_p": 0.9})
    outputs = [*llm.generate(prompts, long, use_tqdm=False), *llm.generate(prompts[1], forked, use_tqdm=False)]
    outputs += llm.generate(prompts[1], GREEDY, use_tqdm=False)
    errors = []
    for output in outputs:
        for reply in output.outputs:
            own = [row[token].logprob for token, row in zip(reply.token_ids, reply.logprobs or [], strict=True)]
            errors.append(_error(judge, output.prompt_token_ids, reply.token_ids, own))
    counts = llm.counters
    return (
        max(errors) < TOLERANCE[dtype] and all((counts.cached_tokens, counts.copied_blocks, counts.swapped_in_blocks)),
        f"logprobs within {max(errors):.1e} of transformers, with {counts.cached_tokens} tokens cached, "
        f"{counts.copied_blocks} blocks copied and {counts.swapped_in_blocks} swapped",
    )


def _hand_over(ours: LLM, on_cpu: LLM, judge: Any, dtype: str) -> Result:
    request = Request("handover", _prompt(2), GREEDY, frozenset(), {0: []})
    events: list[TokenEvent] = []
    handoffs: dict[int, Handoff] = {}
    recomputed = 0
    join({"ours": ours.engine, "cpu": on_cpu.engine})
    for third, engine in enumerate((ours.engine, on_cpu.engine, ours.engine), start=1):
        scheduler, choices = engine.scheduler, {0: [event.token_ids[0] for event in events]}
        scheduler.add(replace(request, id=f"part-{third}", choices=choices), handoffs=handoffs, cache=False)
        before = scheduler.counters.prefill_tokens
        while len(events) < REPLY_TOKENS * third // 3:
            events += engine.step() or ()
        recomputed += scheduler.counters.prefill_tokens - before if third > 1 else 0
        handoffs = engine.hand_off(f"part-{third}")
    reply, logprobs = [event.token_ids[0] for event in events], [event.logprobs[0].logprob for event in events]
    error = _error(judge, request.prompt, reply, logprobs)
    return (
        error < TOLERANCE[dtype] and not recomputed,
        f"handed to the CPU and back with {recomputed} tokens recomputed, logprobs within {error:.1e}",
    )


def main(device: str, name: str) -> None:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # other jobs run beside this one
    candidate = next(each for each in registry.candidates() if (each.device, each.name) == (device, name))
    failures = 0
    for passed, what in check(candidate, describe_gpu(0) if device == "cuda" else None):
        print(f"{'passed' if passed else 'FAILED':<9}{name}, {what}")
        failures += not passed
    if failures:
        sys.exit(f"{failures} failed")


if __name__ == "__main__":
    main(*sys.argv[1:])
