"""The client of scripts/chaos, against real ingresses and without Ray."""

import asyncio
import random

from trials.chaos import make_call
from trials.resuming import RESPONSES, ResumedStream

from .test_streams import quick, with_cluster  # noqa: F401 - `quick` is an automatic fixture


@with_cluster()
async def test_each_kind_of_call_gives_the_same_result_after_a_dropped_connection(cluster, ingress, _):
    url = ingress.url.removesuffix("/v1")
    calls = [make_call(number, "Once", random.Random(number)) for number in range(6)]
    assert {path for path, _ in calls} == {"/v1/chat/completions", "/v1/completions", RESPONSES}
    for call in calls:
        calm = await asyncio.to_thread(ResumedStream(url, *call).run)
        dropped = await asyncio.to_thread(ResumedStream(url, *call, drop_after=3).run)
        assert (calm.error, dropped.error) == (None, None)
        assert (calm.connections, dropped.connections) == (1, 2)
        assert dropped.result() == calm.result() and calm.result()["tokens"] > 3
