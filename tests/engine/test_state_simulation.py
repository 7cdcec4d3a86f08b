"""Recurrent state in the seeded simulation, whose toy model checks the state that each chunk starts from."""

from collections import Counter
from dataclasses import replace

import pytest

from kvferry.engine.params import SamplingParams
from kvferry.engine.request import Request
from kvferry.engine.sampling.ngram import NgramProposer
from kvferry.engine.slot_lease import SlotLease
from support.simulation import World, calm, expected_reply, stormy

ROOMY = {"block_size": 16, "chunk": 32, "num_blocks": 300, "num_slots": 40}


def roomy(replicas=1, sizes=None, seed=0, **kind):
    world = World(seed, replicas=0, hybrid=True, **kind)
    for _ in range(replicas):
        world.engines[world.add_replica(**ROOMY | (sizes or {}))].scheduler.max_num_seqs = 16
    return world


def text(world, length):
    return [world.random.randrange(50) for _ in range(length)]


def run(world, prompts, max_tokens=1, n=1, replica=None):
    """Returns the replies, and how many prompt tokens were computed."""
    before = world.totals()["prefill_tokens"]
    requests = [world.submit(max_tokens=max_tokens, n=n, prompt=each, replica=replica) for each in prompts]
    world.finish()
    return [world.replies[each][0] for each in requests], world.totals()["prefill_tokens"] - before


def test_one_replica_under_delays_aborts_and_few_slots():
    totals = sum((calm(seed, hybrid=True, overlaps=seed % 3 == 0) for seed in range(16)), Counter())
    kinds = ["aborts", "cached_tokens", "copied_states", "swapped_states", "recomputed_tokens"]
    assert [kind for kind in kinds if totals[kind] < 5] == []


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 16), marks=pytest.mark.slow)], ids=str)
def test_several_replicas_under_crashes_drains_and_lost_messages(seeds):
    totals = sum((stormy(seed, hybrid=True, overlaps=seed % 3 == 0) for seed in seeds), Counter())
    kinds = ["manager restarts", "resumes", "handoffs", "tier hits", "fetches of state alone", "failed fetches"]
    kinds += ["rollbacks", "transferred_states", "spilled_states"]
    assert [kind for kind in kinds if totals[kind] < len(seeds)] == []


@pytest.mark.slow
def test_drafts_right_and_wrong_leave_the_right_state(monkeypatch):
    totals = sum((stormy(seed, monkeypatch, hybrid=True) for seed in range(8)), Counter())
    assert totals["guessed_tokens"] > 2 * totals["accepted_tokens"] > 2000


@pytest.mark.parametrize("kind", [{}, {"overlaps": True}, {"speculative_tokens": 5}], ids=str)
@pytest.mark.parametrize("rewritten", [0, 16])
def test_each_turn_computes_its_new_tokens_and_at_most_32_more_on_any_replica(monkeypatch, kind, rewritten):
    """A template may keep the last turn as it was, or write it and the end of its prompt anew."""
    world = roomy(replicas=2, **kind)
    monkeypatch.setattr(NgramProposer, "propose", world.propose)
    history = []
    for replica in list(world.engines) * 5:
        prompt = history + text(world, world.random.randrange(17, 50))
        (reply,), computed = run(world, [prompt], max_tokens=world.random.randrange(1, 50), replica=replica)
        assert computed <= len(prompt) - len(history) + 32 - rewritten
        history = prompt[:-rewritten] if rewritten else prompt + reply
    assert world.totals()["transferred_states"] >= 4


@pytest.mark.parametrize("length", [63, 64, 65, 66])
def test_a_stop_token_with_the_next_step_in_flight_leaves_a_snapshot_of_the_reply(length):
    world = roomy(overlaps=True)
    (engine,) = world.engines.values()
    while True:
        request = Request("r", text(world, 40), SamplingParams(max_tokens=100), frozenset(), {0: []})
        reply = expected_reply(request, 0, world.windows)[: length - 40]
        if reply[-1] not in reply[:-1]:
            break
    world._record = lambda event: None
    engine.scheduler.add(replace(request, stop_ids=frozenset(reply[-1:])))
    while not engine.scheduler.is_idle:
        world.tick()
    del world._record
    assert run(world, [request.prompt + reply + text(world, 20)])[1] == length + 20 - (length - 1) // 16 * 16


def test_prompts_that_arrive_together_compute_their_common_beginning_once():
    world = roomy()
    stem = text(world, 128)
    assert run(world, [stem + text(world, 50) for _ in range(6)])[1] == 128 + 6 * 50


def test_the_second_prompt_to_share_a_beginning_takes_the_snapshot_that_the_third_starts_from():
    world = roomy()
    stem = text(world, 128)
    assert [run(world, [stem + text(world, 50)])[1] for _ in range(3)] == [178, 178, 50]


@pytest.mark.parametrize("replica", [0, 1])
def test_an_evicted_snapshot_comes_back_from_the_tier_to_blocks_on_any_replica(replica):
    world = roomy(replicas=2, sizes={"num_slots": 4}, tier=True)
    names, prompt = list(world.engines), text(world, 120)
    for each in [prompt, *(text(world, 40) for _ in range(5))]:
        run(world, [each], replica=names[0])
    assert run(world, [prompt], replica=names[replica])[1] == 120 - 96
    totals = world.totals()
    assert (totals["transferred_states"], totals["transferred_blocks"] > 0) == (1, replica == 1)


def test_a_new_replica_is_warmed_with_the_blocks_and_snapshot_of_a_hot_prefix():
    world = roomy()
    prompt = text(world, 120)
    for _ in range(2):
        run(world, [prompt])
    name = world.add_replica(**ROOMY)
    (keys,) = world.manager.hot.hottest(1000)
    world.engines[name].scheduler.prefetch(keys)
    world.finish()
    world.manager.transfers = "never"
    assert run(world, [prompt], replica=name)[1] == 120 - 96


def test_blocks_computed_again_behind_a_snapshot_are_as_new_as_their_neighbours():
    world = World(0, replicas=0, hybrid=True)
    world.windows = (None,)
    world.add_replica(**ROOMY | {"num_blocks": 20})
    first = text(world, 70)
    second = first + text(world, 60)  # it starts at 48, and computes the fourth block again
    for prompt in (first, text(world, 170), second, text(world, 100)):
        run(world, [prompt])
    assert run(world, [second])[1] == 130 - 112


@pytest.mark.parametrize("slots", [1, 2, 3])
def test_more_choices_than_slots_all_finish(slots):
    world = roomy(sizes={"num_slots": slots})
    run(world, [text(world, 70)] * 2, max_tokens=20, n=7)


def test_choices_that_have_slots_compute_their_prompt_once():
    world = roomy()
    assert run(world, [text(world, 70)], max_tokens=20, n=7)[1] == 70


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_handoff_carries_the_live_state_at_any_length(overlaps):
    world = roomy(replicas=3, overlaps=overlaps)
    world.submit(45, 150, n=1)
    (reply,) = next(iter(world.replies.values()))
    for moves in range(1, 9):
        enough = len(reply) + 5
        while len(reply) < enough:
            world.tick()
        ((request_id, home),) = world.homes.items()
        attempt, engine = world._attempts[request_id], world.engines[home]
        for event in engine.catch_up(attempt):
            world._record(event)
        world._place(request_id, engine.hand_off(attempt))
        assert world.totals()["transferred_states"] == moves - 1
    world.finish()
    assert world.totals()["prefill_tokens"] == 45


def test_a_handoff_to_other_weights_fetches_nothing():
    world = roomy(replicas=2)
    (source, first), (target, second) = world.engines.items()
    second.scheduler.lease.home = second.scheduler.lease.home._replace(identity=b"other weights")
    world.manager.transfers = "never"
    request = world.submit(45, 30, n=1, replica=source)
    while not world.replies[request][0]:
        world.tick()
    attempt = world._attempts[request]
    world._place(request, first.hand_off(attempt), replica=target)
    world._later(first.scheduler.abort, attempt, ticks=80)
    world.finish()
    assert world.happened["handoffs"] == 0 and second.scheduler.counters.prefill_tokens >= 45


def test_the_simulation_notices_a_snapshot_of_the_wrong_position(monkeypatch):
    publish = SlotLease._publish
    monkeypatch.setattr(SlotLease, "_publish", lambda self, each, slot, at: publish(self, each, slot, max(16, at - 16)))
    world = roomy()
    with pytest.raises(AssertionError, match="wrong state"):
        for prompt in [text(world, 70)] * 2:
            run(world, [prompt])
