"""Scales a pool by the depth of its queue."""

import math
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from kvferry.cluster.config import PoolSettings

# An empty queue alone is no reason to shrink: it may be empty because the pool is just large enough.
SHRINK_TO_UTILIZATION = 0.6
METRICS_SECONDS = 1.0
LOOK_BACK_SECONDS = 3.0


def desired_replicas(replicas: int, waiting: float, utilization: float, target_queue_depth: float) -> int:
    """`waiting` and `utilization` (0 to 1 for each replica) are sums over the pool."""
    if waiting >= target_queue_depth * replicas and waiting:
        return max(replicas + 1, min(math.ceil(waiting / target_queue_depth), 2 * replicas))
    if waiting >= 0.5:
        return replicas
    return min(replicas, math.ceil(utilization / SHRINK_TO_UTILIZATION))


class QueueDepthPolicy:
    """Serve applies the bounds and the delays to what this returns."""

    def __init__(self, target_queue_depth: float) -> None:
        self._target = target_queue_depth

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        if context.current_num_replicas != context.target_num_replicas:
            return context.target_num_replicas, {}  # the last decision has yet to take effect
        metrics = context.aggregated_metrics or {}
        waiting, utilization = (sum(metrics.get(name, {}).values()) for name in ("waiting", "utilization"))
        if len(metrics.get("utilization", {})) < context.current_num_replicas:
            utilization = context.current_num_replicas  # no shrinking until every replica has been heard
        waiting += context.total_queued_requests or 0
        return desired_replicas(context.current_num_replicas, waiting, utilization, self._target), {}


def scaling_options(pool: PoolSettings) -> dict[str, Any]:
    if pool.min_replicas == pool.max_replicas:
        return {"num_replicas": pool.min_replicas}
    policy = AutoscalingPolicy(
        policy_function=f"{__name__}:{QueueDepthPolicy.__name__}",
        policy_kwargs={"target_queue_depth": pool.target_queue_depth},
    )
    config = AutoscalingConfig(
        min_replicas=pool.min_replicas,
        max_replicas=pool.max_replicas,
        upscale_delay_s=pool.upscale_delay_s,
        downscale_delay_s=pool.downscale_delay_s,
        metrics_interval_s=METRICS_SECONDS,
        look_back_period_s=LOOK_BACK_SECONDS,
        policy=policy,
    )
    return {"autoscaling_config": config}
