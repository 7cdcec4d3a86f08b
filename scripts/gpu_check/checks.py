"""One back end and one tiny model: conformance, logprobs beside transformers, and a handover to the CPU and back."""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers

from gpu_check.families import FAMILIES, VOCABULARY
from gpu_check.handoff import join
from kvferry.engine import LLM, SamplingParams
from kvferry.engine.cache.layout import CacheLayout
from kvferry.engine.cache.messages import Handoff
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.request import Request, TokenEvent
from kvferry.engine.settings import EngineSettings
from kvferry.kernels import registry
from kvferry.kernels.conformance import CACHE_CHECKS, COMPUTE_CHECKS
from kvferry.kernels.cuda.gpus import describe_gpu
from kvferry.kernels.registry import FIRST_WITH_BFLOAT16, INVARIANT, Candidate, Gpu
from kvferry.kernels.selection import option_failures
from kvferry.kernels.selftest.process import SelfTest, first_failure
from kvferry.kernels.selftest.verdicts import failure_of

CHUNK = 64
# Of a logprob, from float32 transformers'.
TOLERANCE = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1.5e-1}
ON_CPU = "cpu" if registry.installed("llvmlite") else "reference"
PROMPT_TOKENS, REPLY_TOKENS, LONG_REPLY_TOKENS = 300, 24, 230
GREEDY = SamplingParams(temperature=0, max_tokens=REPLY_TOKENS, ignore_eos=True, logprobs=0, seed=0)

Result = tuple[bool, str]


def check(candidate: Candidate, family: str, gpu: Gpu | None, folder: str) -> Iterator[Result]:
    old = gpu and gpu.capability < FIRST_WITH_BFLOAT16
    dtype = "bfloat16" if not old else "float32" if family == "gemma2" else "float16"
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    transformers.AutoModelForCausalLM.from_config(config).to(getattr(torch, dtype)).save_pretrained(folder)
    shared: dict[str, Any] = {"skip_tokenizer_init": True, "max_model_len": 540, "swap_space": "64MiB"}
    settings: dict[str, Any] = {"device": candidate.device, "block_size": candidate.block_multiple}
    resolved = ResolvedConfig.of(folder, EngineSettings.parse(settings))
    needs = resolved.needs(resolved.shards[0])
    if reason := candidate.misfit(needs, gpu):
        print(f"skipped  {candidate.name}, {family}: {reason}")
        return

    checks = [*CACHE_CHECKS, *COMPUTE_CHECKS, *needs.feature_checks]
    test = SelfTest(candidate, needs, tuple(checks), gpu)
    failure = first_failure(test)
    yield not failure, f"{dtype}: {failure or f'{len(checks)} conformance checks'}"
    if failure:
        return
    yield _speed_ups(test)

    judge = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    # Room for two prompts and not for their replies, so that one is swapped out.
    layout = CacheLayout(needs.block_size, resolved.groups.specs, 0, 0, CHUNK)
    windows = sum(bool(group.window) for group in layout.groups)
    least_at_end = layout.blocks_for(PROMPT_TOKENS + LONG_REPLY_TOKENS) + windows
    blocks = min(2 * layout.peak_blocks(PROMPT_TOKENS), 2 * least_at_end - 1)
    settings |= shared | {"attention_backend": candidate.name, "max_num_seqs": 4, "max_num_batched_tokens": CHUNK}
    settings |= {"num_state_slots": 24} if "delta_net" in needs.features else {}
    with (
        LLM(folder, num_kv_blocks=blocks, **settings) as ours,
        LLM(folder, device="cpu", attention_backend=ON_CPU, kv_cache_size="64MiB", threads=1, **shared) as on_cpu,
    ):
        yield _generate(ours, judge, dtype)
        yield _hand_over(ours, on_cpu, judge, dtype)
    if INVARIANT in candidate.options and not old:
        with LLM(folder, num_kv_blocks=4 * blocks, batch_invariant=True, **settings) as invariant:
            yield _same_bits(invariant)


def _speed_ups(test: SelfTest) -> Result:
    """One that is off for want of another, as on a card too old for Triton, is no failure."""
    failures = option_failures(test, failure_of)
    failed = [f"{name} {why}" for name, why in failures.items() if why and why.startswith("failed")]
    return not failed, "; ".join(failed) or f"the speed-ups {[name for name, why in failures.items() if not why]}"


def _same_bits(llm: LLM) -> Result:
    """In a batch, and then alone from the prefix cache."""
    prompts = [{"prompt_token_ids": _prompt(seed)[: 40 + 100 * seed]} for seed in range(3)]
    together = llm.generate(prompts, GREEDY, use_tqdm=False)
    alone = [output for prompt in prompts for output in llm.generate(prompt, GREEDY, use_tqdm=False)]
    same = [each.outputs[0].logprobs for each in together] == [each.outputs[0].logprobs for each in alone]
    return same, f"batch_invariant gives {'the same' if same else 'other'} logprobs alone as in a batch"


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
        events += engine.catch_up(f"part-{third}")
        handoffs = engine.hand_off(f"part-{third}")
    reply, logprobs = [event.token_ids[0] for event in events], [event.logprobs[0].logprob for event in events]
    error = _error(judge, request.prompt, reply, logprobs)
    return (
        error < TOLERANCE[dtype] and not recomputed,
        f"handed to the CPU and back with {recomputed} tokens recomputed, logprobs within {error:.1e}",
    )


def main(device: str, name: str, family: str) -> None:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # other jobs run beside this one
    candidate = next(each for each in registry.candidates() if (each.device, each.name) == (device, name))
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for passed, what in check(candidate, family, describe_gpu(0) if device == "cuda" else None, folder):
            print(f"{'passed' if passed else 'FAILED':<9}{name}, {family}, {what}")
            failures += not passed
    if failures:
        sys.exit(f"{failures} failed")


if __name__ == "__main__":
    main(*sys.argv[1:])
