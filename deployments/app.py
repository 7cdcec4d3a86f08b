"""Builds the deployment graph. A Serve config names `kvferry.deployments.app:build`."""

import hashlib
from collections.abc import Callable
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from kvferry.cluster.autoscaling import scaling_options
from kvferry.cluster.config import AppSettings
from kvferry.cluster.frontend_router import FrontendRouter
from kvferry.cluster.inventory import check_resources, frontend_options, placement_options, platform_for
from kvferry.cluster.liveness.heartbeat import hang_timeout
from kvferry.cluster.manager_actor import ManagerSpec
from kvferry.cluster.pinning import PinningRouter
from kvferry.cluster.replica.replica import ReplicaSpec
from kvferry.deployments.anchoring import anchored
from kvferry.deployments.detokenizer import DetokenizerDeployment
from kvferry.deployments.engine import EngineDeployment
from kvferry.deployments.gateway import GatewaySpec
from kvferry.deployments.ingress import IngressDeployment
from kvferry.deployments.logs import log_to_stderr
from kvferry.deployments.resolve import describe_model, resolve_pools, with_ranks
from kvferry.deployments.telemetry.tracing import exporter_class
from kvferry.deployments.tokenizer import TokenizerDeployment
from kvferry.engine.environment import warn_of_mistyped_variables
from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.identity import model_identity
from kvferry.engine.text.tokenizer import Tokenizer

# Above any prompt that the ingress lets in. Serve's own limit is 4 MiB.
MESSAGE_ENV = {"RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(512 << 20)}
SAVE_SECONDS = 20  # after its requests' grace, for a replica to save its blocks


def build(args: dict[str, Any]) -> serve.Application:
    return build_graph(AppSettings.parse(args))


def build_graph(
    settings: AppSettings,
    engine_class: type = EngineDeployment,
    *,
    on_specs: Callable[[list[ReplicaSpec]], None] | None = None,
) -> serve.Application:
    """Whatever can be checked without loading weights is checked here, so that a mistake gives one message."""
    log_to_stderr()
    warn_of_mistyped_variables()
    if settings.otlp_traces_endpoint:
        exporter_class()
    hang_timeout()
    platforms = {name: platform_for(pool) for name, pool in settings.pools.items()}
    settings = with_ranks(settings, platforms)
    check_resources({name: (pool, platforms[name]) for name, pool in settings.pools.items()})
    local = anchored(settings)
    configs = resolve_pools(local, platforms)
    for resolved in {each.settings.load_format: each for each in configs.values()}.values():
        resolved.check_checkpoint()
    identities = {name: model_identity(resolved) for name, resolved in configs.items()}
    if len(set(identities.values())) > 1 and any(pool.role != "both" for pool in settings.pools.values()):
        raise ConfigError(
            "The pools load different weights or differ in 8-bit KV, so one can't decode from another's blocks. "
            "Give them the same load_format, seed, quantization and kv_cache_dtype, or the role both."
        )

    first = next(iter(configs.values()))
    first.generation.announce()
    vocabulary = Tokenizer(first.tokenizer_source, settings.chat_template)
    model = describe_model(settings, first, vocabulary, first.settings.max_model_len or first.spec.context)
    # Its name changes with the cache's settings and the model, so an update never meets the old manager's state.
    digest = hashlib.sha256(repr((identities, settings.names, local.cache)).encode()).hexdigest()
    manager = ManagerSpec(f"cache-manager-{digest[:16]}", settings.cache.transfers)

    stopping: dict[str, Any] = {"graceful_shutdown_timeout_s": settings.shutdown_grace_s + SAVE_SECONDS}
    tier_identity = min(identities.values())
    specs = {
        name: ReplicaSpec(
            name, pool, configs[name], identities[name], manager, local.cache, tier_identity, model.limits
        )
        for name, pool in settings.pools.items()
    }
    if on_specs:
        on_specs(list(specs.values()))
    engines = {}
    for name, pool in settings.pools.items():
        engines[name] = _deployment(
            engine_class,
            f"Engine-{name}",
            request_router_config=_routed_by(PinningRouter),
            health_check_timeout_s=max(30, pool.step_timeout_s),  # a step may hold the GIL throughout
            **stopping,
            **scaling_options(pool),
            **placement_options(pool, platforms[name]),
        ).bind(specs[name])
    front: dict[str, Any] = frontend_options(settings.frontend_resources) | {"num_replicas": settings.frontend_replicas}
    front |= stopping
    text: dict[str, Any] = front | {"request_router_config": _routed_by(FrontendRouter)}
    tokenizer = _deployment(TokenizerDeployment, "Tokenizer", **text).bind(model)
    detokenizer = _deployment(DetokenizerDeployment, "Detokenizer", **text).bind(model, engines)
    gateway = GatewaySpec(model, frozenset(identities.values()), manager, tokenizer, detokenizer, engines)
    # gRPC holds a whole message before we can refuse it, by default up to 2 GiB. Replies share the limit.
    env = {"RAY_SERVE_GRPC_MAX_MESSAGE_SIZE": str(min(max(4 * settings.limits.max_body_size, 64 << 20), 2**31 - 1))}
    return _deployment(IngressDeployment, "Ingress", env, **front).bind(gateway)


def _routed_by(router: type) -> RequestRouterConfig:
    return RequestRouterConfig.model_validate({"request_router_class": f"{router.__module__}:{router.__name__}"})


def _deployment(kind: type, name: str, env: dict[str, str] | None = None, **options: Any) -> serve.Deployment:
    actor = options.pop("ray_actor_options", {"num_cpus": 0}) | {"runtime_env": {"env_vars": MESSAGE_ENV | (env or {})}}
    defaults: dict[str, Any] = {
        "max_ongoing_requests": 100_000,  # requests queue in the engine, which can see their size
        "max_constructor_retry_count": 3,
        "health_check_period_s": 1,
        "graceful_shutdown_wait_loop_s": 0.5,
        "logging_config": {"enable_access_log": False},
    }
    deployment: serve.Deployment = serve.deployment(kind, name=name, ray_actor_options=actor, **defaults | options)
    return deployment
