"""Lets a handle call name the replica that it is for."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class PinningRouter(RequestRouter):
    """Routes by the call's `replica` keyword. If that one has left, any other gets the call and declines it."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        wanted = pending_request.kwargs.get("replica") if pending_request else None
        named = [replica for replica in candidate_replicas if replica.replica_id.unique_id == wanted]
        return [named or candidate_replicas[:1]]
