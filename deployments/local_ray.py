"""A Ray cluster of one machine that contacts no other. Set its environment before Ray is imported."""

import logging
import os
import site
import sys
from pathlib import Path
from unittest import mock

from kvferry.engine.ports import free_port
from kvferry.kernels import compile_caches

OBJECT_STORE_BYTES = 256 << 20  # blocks travel outside it
# Without these a streamed token costs several times the CPU.
FAST_SERVE = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
    # Once HAProxy 2.8 has spliced a request's body, it misses the client's hang-up and spins on a core. Serve has no
    # switch for that option, but writes this value, its default and then our line, further down the same section.
    "RAY_SERVE_HAPROXY_RETRY_ON": "conn-failure\n    no option splice-request",
    # A reload leaves open streams with the old HAProxy, which by default cuts them after 120 s.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "604800",
    "RAY_SERVE_PORT_QUARANTINE_S": "150",  # its default, which would otherwise grow with that
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "0.2",  # a proxy is replaced after three failed checks
}
# The user may write these with ~ or $HOME, which would come to mean the private home.
PATH_VARIABLES = (
    "KVFERRY_CACHE_DIR",
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_XET_CACHE",
    "HF_TOKEN_PATH",
    "TRITON_HOME",
    *compile_caches.FOLDERS,
)


def start() -> None:
    """Without the autoscaler's monitor and the dashboard's head, which take seconds to start and have no work here.

    `ray.init` has no switch for either. If a later Ray renames these methods, it only starts them again.
    """
    import ray
    from ray._private.node import Node

    with mock.patch.multiple(Node, start_monitor=mock.DEFAULT, start_api_server=mock.DEFAULT, create=True):
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            logging_level=logging.WARNING,
        )


def isolation(folder: Path) -> dict[str, str]:
    """`folder` must be private, and have a short path: it holds sockets."""
    # With this file in its home, Ray doesn't ask cloud metadata addresses where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    stats_port, metrics_port, http_port, grpc_port = (str(free_port()) for _ in range(4))
    return {
        "HOME": str(folder),
        **_outside_private_home(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or else Ray learns its address by a route to 8.8.8.8
        "RAY_USAGE_STATS_ENABLED": "0",
        # HAProxy's files and side ports are fixed by default, so two servers on a machine would collide.
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(folder / "haproxy.cfg"),
        "RAY_SERVE_HAPROXY_SOCKET_PATH": str(folder / "admin.sock"),
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(folder),
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": str(folder / "server-state"),
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": str(folder / "exporter.sock"),
        "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": str(folder / "metrics.sock"),
        "RAY_SERVE_HAPROXY_STATS_PORT": stats_port,
        "RAY_SERVE_HAPROXY_METRICS_PORT": metrics_port,
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": http_port,
        "RAY_SERVE_FALLBACK_PROXY_GRPC_PORT": grpc_port,
    }


def _outside_private_home() -> dict[str, str]:
    """The private home is deleted at exit, so all that should last or that the user already has is kept out of it."""
    given = {name: os.environ[name] for name in PATH_VARIABLES if os.environ.get(name)}
    return {
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),  # our cache folder, and Hugging Face's with the user's token
        "PYTHONUSERBASE": site.getuserbase(),
        **compile_caches.compile_cache_variables(),
        **{name: os.path.expanduser(os.path.expandvars(path)) for name, path in given.items()},
    }


def tuning() -> dict[str, str]:
    """Ray shares the cores with the kernels, so it should do as little as it can."""
    fast = FAST_SERVE | ({} if sys.platform == "linux" else {"RAY_SERVE_ENABLE_HA_PROXY": "0"})
    return fast | {
        "RAY_worker_niceness": "0",
        "RAY_DEDUP_LOGS": "0",  # or else Ray takes two ingresses' request lines for repeats, and drops some
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20",  # by default, a start fails if a proxy's takes over 15 s
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.2",
        "RAY_raylet_report_resources_period_milliseconds": "500",  # there is no other node to tell
        # With no dashboard, nobody reads Ray's own metrics and events. /metrics doesn't use them.
        "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
        "RAY_enable_metrics_collection": "0",
        "RAY_task_events_report_interval_ms": "0",
        "RAY_enable_timeline": "0",
        "RAY_event_stats": "0",
        "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
    }
