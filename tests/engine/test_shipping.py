"""Blocks between unlike engines: either store, block sizes 16 and 32, one rank or two."""

import itertools
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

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
    return replace(REQUEST, choices={0: event.token_ids}), *engine.move_out("r")[0]


def receive(engine, request, tokens, units):
    engine.scheduler.add(request)
    (sequence,) = engine.scheduler.sequences("r")
    sequence.fetching = True
    arrived = [Unit.from_bytes(unit.to_bytes(), engine.shipping.identity) for unit in units]
    engine.scheduler.deliver(sequence.id, engine.shipping.parcel(arrived, 0, tokens))
    engine.exchange()


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.permutations(KINDS, 2)), ids=lambda kind: "-".join(map(str, kind))
)
def test_blocks_round_trip_exactly_and_decoding_goes_on_from_them(engines, source, target):
    request, tokens, sent = prefill(engines[source])
    # All six units of the full layers, and only the last window of the others.
    assert (tokens, sorted(unit.tokens for unit in sent)) == (90, [10, 10, *[16] * 5])
    receive(engines[target], request, tokens, sent)
    _, returned = engines[target].move_out("r")[0]
    assert [unit.to_bytes() for unit in returned] == [unit.to_bytes() for unit in sent]

    engine, events = engines[target], []
    before = engine.scheduler.counters.prefill_tokens
    receive(engine, request, tokens, sent)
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
    _, tokens, units = prefill(engine)
    for wrong in (units[1:], units[::-1]):
        with pytest.raises(BadUnit):
            engine.shipping.parcel(wrong, 0, tokens)
