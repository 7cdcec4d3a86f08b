"""Routes calls to the tokenizers and the detokenizers, around those that the ingress has lost."""

import random

from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica

# The module and not its names: Serve copies this file's globals into each process that routes.
from kvferry.cluster import frontends


class FrontendRouter(FIFOMixin, RequestRouter):
    """The less busy of two, as Serve's own. That one would go on using a silent replica until Ray has ended it."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request:
            pending_request.routing_context.should_backoff = True  # or else Serve spins while none is left
        usable = [each for each in candidate_replicas if each.replica_id.to_full_id_str() not in frontends.lost_actors]
        return [random.sample(usable, min(2, len(usable)))]
