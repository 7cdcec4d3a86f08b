"""Speculation on real text: replies that copy from their prompt, and ordinary chat."""

import time
import uuid
from statistics import median

from kvferry.deployments.bench.command import DEFAULT_MODEL
from kvferry.deployments.bench.workloads import BenchError
from peers.models import LARGER

DRAFTS, ROUNDS, REPLY_TOKENS = 8, 3, 128
LARGE_REPLY_TOKENS, LARGE_SECONDS = 64, 60  # no prompt is begun after that long
PASSAGES = [
    "The ferry leaves the north pier at twenty past six, and calls at both islands before noon. Cars must be in the "
    "queue half an hour earlier, while those on foot may board until the ramp is lifted. In winter the second "
    "crossing is dropped whenever the wind is above force seven, and tickets then stay valid for a week. Dogs travel "
    "free on the open deck, but are not let into the lounge.",
    "Knead the dough for ten minutes, until it springs back from a finger. Leave it under a damp cloth in a warm "
    "corner, and let it rise to twice its size. Fold it twice, shape it into a round loaf, and cut a shallow cross "
    "in the top. Bake it on a hot stone for thirty-five minutes, with a tray of water on the shelf below, and let it "
    "cool before you slice it.",
]
CODE = '''def median(values):
    """The middle value, or the mean of the two middle ones."""
    ordered = sorted(values)
    if not ordered:
        raise ValueError("there are no values")
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2
'''
PROMPTS = {
    "copying": [
        *(f"Correct any spelling mistakes in this text, and give the whole text:\n\n{each}" for each in PASSAGES),
        f"Add type hints to this function, and give the whole function:\n\n```python\n{CODE}```",
    ],
    "chat": [
        "Why is the sky blue?",
        "Give me some advice for my first week in a new job.",
        "Write a short story about a lighthouse keeper.",
        "What should I see in two days in Lisbon?",
        "How does a vaccine work?",
        "What is the difference between weather and climate?",
    ],
}


def compare() -> None:
    """One request at a time, in turns, prefill included. Chat is sampled: greedy, a small model repeats itself."""
    from kvferry.engine import LLM, SamplingParams

    with LLM(DEFAULT_MODEL) as plain, LLM(DEFAULT_MODEL, speculative_tokens=DRAFTS) as drafting:
        assert plain.tokenizer
        for kind, questions in PROMPTS.items():
            params = SamplingParams(temperature=0.8 if kind == "chat" else 0, seed=0, max_tokens=REPLY_TOKENS)
            texts = [plain.tokenizer.render([{"role": "user", "content": each}]) for each in questions]
            before, rounds = drafting.counters, []
            for _ in range(ROUNDS):
                seconds, tokens = [0.0, 0.0], 0
                for text in texts:
                    prompt, replies = {"prompt": text, "cache_salt": uuid.uuid4().hex}, []
                    for number, llm in enumerate((plain, drafting)):
                        start = time.perf_counter()
                        replies.append(llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids)
                        seconds[number] += time.perf_counter() - start
                    if replies[0] != replies[1]:
                        raise BenchError(f"Speculation changed the reply to {text!r}.")
                    tokens += len(replies[0])
                rounds.append([tokens / each for each in seconds])
            without, having = map(median, zip(*rounds, strict=True))
            after = drafting.counters
            drafted = (after.accepted_tokens - before.accepted_tokens) / (ROUNDS * tokens)
            print(
                f"Speculation, {kind}: {without:.1f} tokens/s without, {having:.1f} with ({having / without:.2f}x). "
                f"{drafted:.0%} of the {tokens} tokens were drafted."
            )


def with_a_draft_model() -> None:
    """Greedy chat, one request at a time, in turns, prefill included. One engine serves both, which saves a load."""
    from kvferry.engine import LLM, SamplingParams

    params = SamplingParams(temperature=0, max_tokens=LARGE_REPLY_TOKENS)
    config = {"model": DEFAULT_MODEL, "num_speculative_tokens": DRAFTS}
    with LLM(LARGER, speculative_config=config, kv_cache_size="1GiB", max_model_len=2048) as llm:
        assert llm.tokenizer
        llm.generate("Hello", SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)
        before, seconds, tokens = llm.counters, {0: 0.0, DRAFTS: 0.0}, 0
        for question in PROMPTS["chat"]:
            text, replies = llm.tokenizer.render([{"role": "user", "content": question}]), []
            for drafts in seconds:
                llm.engine.scheduler.speculative_tokens = drafts
                prompt, start = {"prompt": text, "cache_salt": uuid.uuid4().hex}, time.perf_counter()
                replies.append(llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids)
                seconds[drafts] += time.perf_counter() - start
            if replies[0] != replies[1]:
                raise BenchError(f"The draft model changed the reply to {question!r}.")
            tokens += len(replies[0])
            if sum(seconds.values()) > LARGE_SECONDS:
                break
        accepted = llm.counters.accepted_tokens - before.accepted_tokens
        guessed = llm.counters.guessed_tokens - before.guessed_tokens
    without, having = (tokens / each for each in seconds.values())
    print(
        f"Draft model, chat: {without:.2f} tokens/s without, {having:.2f} with ({having / without:.2f}x). "
        f"{accepted} of {guessed} drafts were right, in {tokens} tokens."
    )
