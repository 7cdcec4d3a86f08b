"""What a constraint costs, and gRPC beside HTTP."""

import asyncio
import time
from statistics import median
from typing import Any

from kvferry.deployments.bench.command import DEFAULT_MODEL
from kvferry.deployments.bench.served import ServedTarget
from kvferry.deployments.bench.workloads import Completion, Generate, measure, select_workloads
from kvferry.deployments.client import AsyncClient
from kvferry.engine.ports import free_port
from peers.processes import HOST
from trials.servers import served

ROUNDS = 5
# No reply ends it early, and most of a reply is free text, whose masks cost the most.
PEOPLE = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "story": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["name", "story", "age"],
    },
}


def over_grpc(target: str, **more: Any) -> Generate:
    async def one(client: AsyncClient, prompt: list[int], tokens: int) -> Completion:
        start, times = time.perf_counter(), []
        async for response in client.stream(prompt, temperature=0, max_tokens=tokens, ignore_eos=True, **more):
            times.append(time.perf_counter() - start)
            count = response.usage.completion_tokens
        return Completion(count, times[0], times[-1])

    async def together(prompts: list[list[int]], tokens: int) -> list[Completion]:
        async with AsyncClient(target) as client:
            return await asyncio.gather(*(one(client, prompt, tokens) for prompt in prompts))

    return lambda prompts, tokens: asyncio.run(together(prompts, tokens))


def compare() -> None:
    """In turns, since a machine's speed drifts."""
    port, workloads = free_port(), select_workloads(["batch8"])
    with served(grpc_port=port, model=DEFAULT_MODEL) as server:
        target = f"{HOST}:{port}"
        ways = [ServedTarget(server.url, None, None).generate, over_grpc(target), over_grpc(target, json_schema=PEOPLE)]
        rounds = zip(*(measure(way, workloads, ROUNDS) for way in ways), strict=True)
        speeds = [[each.tokens_per_second for each in turn] for turn in rounds]
    http, grpc, constrained = map(median, zip(*speeds, strict=True))
    print(
        f"batch8, tokens/s: {http:.0f} over HTTP, {grpc:.0f} over gRPC ({grpc / http:.0%}), "
        f"{constrained:.0f} over gRPC under a JSON schema ({constrained / grpc:.0%} of that)."
    )
