"""A short run of scripts/chaos, with the faults that only a resumable stream survives."""

import pytest
import yaml

from kvferry.deployments.serve_file import IMPORT_PATH
from support.models import tiny_chat_model
from support.servers import launched
from trials.chaos import TINY_FAMILY, TINY_TEMPLATE, Chaos, server_settings
from trials.resuming import RESPONSES, ResumedStream

ROUNDS = [
    [("kill", "engine"), ("kill", "ingress"), ("kill", "proxy")],
    [("silence", "detokenizer"), ("kill", "cache manager")],
    [("freeze", "journal"), ("freeze", "response store"), ("kill", "tokenizer")],
    [("freeze", "proxy"), ("kill", "tier")],
    [("freeze", "ingress"), ("kill", "journal")],
]


@pytest.mark.slow
def test_no_stream_is_lost_or_altered_and_no_block_leaks(tmp_path):
    args = server_settings() | {"model": str(tiny_chat_model(TINY_FAMILY)), "chat_template": TINY_TEMPLATE}
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump({"applications": [{"import_path": IMPORT_PATH, "args": args}]}))
    with launched(config) as server:
        tally = Chaos(server, seed=0, at_once=12).run(10**9, iter(ROUNDS), interval=8)
    assert (tally.lost, tally.altered, tally.leaked, tally.survivors) == ({}, [], 0, 0)
    assert set(tally.struck) == {fault for faults in ROUNDS for fault in faults}
    assert tally.streams > tally.reconnected > 0


def result_of(path, events):
    stream = ResumedStream("http://127.0.0.1:0", path, {})
    stream.events = events
    return stream.result()


def test_a_result_shows_a_missing_or_repeated_event_but_not_where_text_was_cut():
    def chunk(text, *logprobs, name="one"):
        return {"id": name, "choices": [{"index": 0, "text": text, "logprobs": {"token_logprobs": list(logprobs)}}]}

    def completion(*chunks):
        return result_of("/v1/completions", [*chunks, {"id": "one", "choices": [], "usage": {"completion_tokens": 2}}])

    a, b = chunk("a", -1), chunk("b", -2)
    assert completion(a, b) == completion(chunk("ab", -1, -2))
    for changed in ([a], [a, a, b], [b, a], [a, chunk("b", -2.5)], [a, chunk("b", -2, name="another")]):
        assert completion(*changed) != completion(a, b)

    whole = {"response": {"id": "one", "status": "completed", "output": [], "usage": {"output_tokens": 1}}}
    events = [each | {"sequence_number": number} for number, each in enumerate([whole, {}, whole])]
    assert result_of(RESPONSES, events) != result_of(RESPONSES, events[::2])
