"""Tensor-parallel ranks as Ray actors, in their replica's placement group."""

import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Listener
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvferry.cluster.liveness.actors import start_heartbeat
from kvferry.cluster.liveness.heartbeat import Contact
from kvferry.cluster.replica.rank_sockets import RankSocket
from kvferry.engine.errors import ConfigError, EngineFailure
from kvferry.engine.execution.executor import Executor, P, RunnerMethod, T
from kvferry.engine.execution.ranks import Rank, rendezvous
from kvferry.engine.execution.runner import Runner
from kvferry.engine.execution.stores import rank_share
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.plan import Plan
from kvferry.engine.ports import free_port

EXPORTS = (Runner.export, Runner.export_state)


class RankActor(Rank):
    def __init__(self) -> None:
        self._heartbeat = start_heartbeat("a tensor-parallel rank")

    def contact(self) -> Contact:
        return self._heartbeat.contact

    def whereabouts(self) -> tuple[str, str, int, int]:
        """Its node, address, a free port and its pid."""
        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), free_port(), os.getpid()

    def gpu(self) -> int:
        """Ranks see all their node's GPUs, which NCCL needs for its direct paths. This is the one that Ray gave."""
        visible, own = os.environ.get("CUDA_VISIBLE_DEVICES"), [str(each) for each in ray.get_gpu_ids()]
        return 0 if not own else visible.split(",").index(own[0]) if visible else int(own[0])

    def listen(self, secret: bytes) -> Any:
        """The address to which the replica connects, once it has called `accept`."""
        self._listener = Listener((ray.util.get_node_ip_address(), 0), authkey=secret)
        return self._listener.address

    def accept(self) -> None:
        self._socket = RankSocket.accept(self._listener)

    def call_over_socket(self) -> None:
        method, arguments, keywords = self._socket.receive()
        self._socket.send(self.call(method, *arguments, **keywords))


class RankActors(Executor):
    def __init__(self, resolved: ResolvedConfig) -> None:
        """Bundle 0 of the current placement group is the replica's own; each other one is a rank's."""
        group = ray.util.get_current_placement_group()
        assert group is not None
        self._resolved = resolved
        own = resolved.platform.ray_resource
        self._actors: list[Any] = [
            ray.remote(RankActor)
            .options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                resources={own: bundle[own]} if own in bundle and own != "GPU" else {},
                max_concurrency=2,
                runtime_env={"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index),
            )
            .remote()
            for index, bundle in enumerate(group.bundle_specs)
            if index
        ]
        nodes, addresses, ports, pids = zip(
            *self._gather([actor.whereabouts.remote() for actor in self._actors]), strict=True
        )
        self.pids = list(pids)
        self._threads = ThreadPoolExecutor(len(self._actors))  # one for each socket
        self._sockets = self._connect()
        gpus = self._gather([actor.gpu.remote() for actor in self._actors])
        with rendezvous(nodes, gpus, addresses[0], ports[0]) as groups:
            self._gather([actor.start.remote(resolved, each) for actor, each in zip(self._actors, groups, strict=True)])

    def call(self, method: RunnerMethod[P, T], *arguments: P.args, **keywords: P.kwargs) -> list[T]:
        if method not in EXPORTS and not any(map(_has_imports, arguments)):
            return self._gather([actor.call.remote(method, *arguments, **keywords) for actor in self._actors])
        answers = []
        for rank, socket in enumerate(self._sockets):
            own = [self._share(each, rank) if _has_imports(each) else each for each in arguments]
            answers.append(self._threads.submit(socket.ask, (method, own, keywords)))
        self._gather([actor.call_over_socket.remote() for actor in self._actors])  # a failure ends the threads' waits
        return [answer.result() for answer in answers]

    def contacts(self) -> list[Contact]:
        return self._gather([actor.contact.remote() for actor in self._actors])

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _connect(self) -> list[RankSocket]:
        secret = secrets.token_bytes()
        addresses = self._gather([actor.listen.remote(secret) for actor in self._actors])
        sockets = [self._threads.submit(RankSocket.connect, address, secret) for address in addresses]
        self._gather([actor.accept.remote() for actor in self._actors])
        return [socket.result() for socket in sockets]

    def _share(self, plan: Any, rank: int) -> Plan:
        """The plan with only this rank's heads of what it imports."""
        groups, shard = self._resolved.groups, self._resolved.shards[rank]
        own: Plan = replace(plan, copies=[rank_share(copy, groups, shard) for copy in plan.copies])
        return own

    def _gather(self, pending: list[Any]) -> list[Any]:
        """`ray.get` raises as soon as any rank fails, though the others may be waiting for it."""
        try:
            return list(ray.get(pending))
        except RayError as error:
            self.close()
            if isinstance(error, RayTaskError) and isinstance(error.cause, ConfigError):
                raise error.cause from None
            raise EngineFailure(f"A tensor-parallel rank has failed: {error}") from None


def _has_imports(argument: object) -> bool:
    return isinstance(argument, Plan) and any(copy.kind == "import" for copy in argument.copies)
