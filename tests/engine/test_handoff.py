"""Blocks between unlike engines: either store, block sizes 16 and 32, one rank or two."""

import itertools
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from gpu_check.handoff import join
from kvferry.engine import LLM
from kvferry.engine.request import Request
from kvferry.kernels.portable import BadUnit, Unit
from support.models import expected_logprobs, greedy, judge, random_prompt, tiny

KINDS = [
    ("cpu", 16, 1),
    ("cpu", 32, 1),
    ("reference", 16, 1),
    ("reference", 32, 1),
    ("cpu", 32, 2),
    ("reference", 16, 2),
]
REQUEST = Request("r", random_prompt(90)["prompt_token_ids"], greedy(8, seed=0), frozenset(), {0: []})


@pytest.fixture(scope="module")
def engines():
    shared = {"skip_tokenizer_init": True, "kv_cache_size": "4MiB", "enable_prefix_caching": False}
    with ExitStack() as stack:
        yield {
            kind: stack.enter_context(
                LLM(
                    tiny("gemma2"),
                    attention_backend=kind[0],
                    block_size=kind[1],
                    tensor_parallel_size=kind[2],
                    **shared,
                )
            ).engine
            for kind in KINDS
        }


def prefill(engine):
    engine.scheduler.add(REQUEST)
    (event,) = engine.step()
    return replace(REQUEST, choices={0: event.token_ids}), engine.hand_off("r")


def receive(engine, request, handoffs):
    engine.scheduler.add(request, handoffs=handoffs)
    while engine.scheduler.waiting:
        engine.exchange()


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.permutations(KINDS, 2)), ids=lambda kind: "-".join(map(str, kind))
)
def test_blocks_round_trip_exactly_and_decoding_goes_on_from_them(engines, source, target):
    travelled = join({"source": engines[source], "target": engines[target]})
    request, handoffs = prefill(engines[source])
    receive(engines[target], request, handoffs)
    sent = travelled[:]
    # All six units of the full layers, and only the last window of the others.
    assert sorted(Unit.from_bytes(raw, bytes(32)).tokens for raw in sent) == [10, 10, *[16] * 5]
    receive(engines[source], replace(request, id="back"), engines[target].hand_off("r"))
    assert travelled == sent * 2

    engine, events = engines[target], []
    before = engine.scheduler.counters.prefill_tokens
    receive(engine, request, engines[source].hand_off("back"))
    while not engine.scheduler.is_idle:
        events += engine.step()
    assert engine.scheduler.counters.prefill_tokens == before
    reply = request.choices[0] + [event.token_ids[0] for event in events]
    expected = expected_logprobs(judge(tiny("gemma2")), request.prompt + reply)[90:-1].max(-1)
    assert reply[1:] == expected.indices.tolist()
    torch.testing.assert_close(
        torch.tensor([each.logprobs[0].logprob for each in events]), expected.values, atol=1e-3, rtol=0
    )


def test_units_that_do_not_fit_the_sequence_are_refused(engines):
    engine = engines[KINDS[0]]
    travelled = join({"source": engine, "target": engines[KINDS[1]]})
    receive(engines[KINDS[1]], *prefill(engine))
    engines[KINDS[1]].scheduler.abort("r")
    units = [Unit.from_bytes(raw, bytes(32)) for raw in travelled]
    for wrong in (units[1:], units[::-1]):
        with pytest.raises(BadUnit):
            engine.codec.to_blocks(wrong, 0, 90)
