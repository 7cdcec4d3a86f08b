from kvferry.cluster.messages import Moved, Phase
from kvferry.cluster.replica.coalescing import MOST_SEPARATE, coalesced, gather_seconds
from kvferry.engine.request import TokenEvent, TokenLogprobs


def events(steps):
    return [
        TokenEvent(request, choice, step, [step], [TokenLogprobs(step, -1.0, 1, [])] * choice)
        for step in range(steps)
        for request, choice in (("a", 0), ("a", 1), ("b", 0))
    ]


def test_a_light_load_keeps_an_event_for_each_token():
    assert coalesced(events(MOST_SEPARATE // 3)) == events(MOST_SEPARATE // 3)


def test_a_heavy_load_gives_each_choice_one_event_and_keeps_what_ends_it():
    given = events(100)
    given[-3].finish_reason, given[-3].stop_reason = "stop", 99
    given[-1].finish_reason, given[-1].error = "error", "stuck"
    moved = Moved("a", Phase.MIGRATING, {})
    stopped, scored, failing, error, last = coalesced([*given, moved])
    assert (stopped.index, stopped.token_ids) == (0, list(range(100)))
    assert (stopped.finish_reason, stopped.stop_reason, scored.finish_reason) == ("stop", 99, None)
    assert [each.token for each in scored.logprobs] == scored.token_ids == list(range(100))
    assert (failing.token_ids, error.index, error.error, last) == (list(range(99)), 99, "stuck", moved)


def test_only_streams_that_crowd_the_models_cores_are_gathered_for_longer():
    assert [gather_seconds(streams, 2) for streams in (0, 1, 6, 12, 18, 256)] == [0.05, 0.05, 0.05, 0.1, 0.15, 0.15]
    assert gather_seconds(96, 32) == gather_seconds(256, None) == 0.05
