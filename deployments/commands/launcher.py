"""`kvferry serve`: the graph on a private Ray cluster, which lives and dies with this process."""

import contextlib
import logging
import os
import re
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from kvferry.cluster.config import AppSettings
from kvferry.deployments import local_ray
from kvferry.deployments.serve_file import GRPC_SERVICER, ServeFile
from kvferry.engine.errors import ConfigError
from kvferry.engine.ports import free_port

if TYPE_CHECKING:  # Ray reads its environment as it is imported
    from ray.serve import Application

OBJECT_STORE_BYTES = 256 << 20  # blocks travel outside it
PARTING_SECONDS = 30


def launch(file: ServeFile, host: str, port: int, grpc_port: int) -> int:
    """Serve until interrupted. Returns the exit status."""
    from kvferry.deployments.resolve import anchored

    given = AppSettings.parse(file.args)
    # Paths are settled before the home folder changes; the API keeps the name that was given.
    settings = anchored(given).model_copy(update={"served_model_name": given.names})
    port, grpc_port = _free_port(host, port, "--port"), _free_port(host, grpc_port, "--grpc-port")
    if port == grpc_port:
        raise ConfigError(f"HTTP and gRPC can't share port {port}. Choose another --grpc-port.")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="kvferry-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.environ.update(file.env | local_ray.tuning() | os.environ)
        os.environ.update(local_ray.isolation(Path(folder)))  # after the config's variables, which it reads
        try:
            return _serve(settings, file, host, port, grpc_port)
        except KeyboardInterrupt:
            return 0
        finally:
            _end_cluster()


def _serve(settings: AppSettings, file: ServeFile, host: str, port: int, grpc_port: int) -> int:
    import ray
    from ray import serve

    ray.init(
        address="local", include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES, logging_level=logging.WARNING
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has set its own
    from kvferry.deployments.app import build_graph

    graph = build_graph(settings)
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    grpc_options = {"grpc_servicer_functions": [GRPC_SERVICER]} | file.grpc_options | {"port": grpc_port}
    serve.start(
        http_options=file.http_options | {"host": host, "port": port}, grpc_options=grpc_options, logging_config=quiet
    )
    try:
        _deploy(graph, file)
        base = f"http://{f'[{host}]' if ':' in host else host}:{port}{file.route_prefix.rstrip('/')}"
        print(
            f"kvferry is serving {settings.names[0]} at {base}/v1, and gRPC on port {grpc_port}. Ctrl-C stops it.",
            file=sys.stderr,
            flush=True,
        )
        raylets = [child for child in psutil.Process().children() if child.name() in ("raylet", "gcs_server")]
        while all(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in raylets):
            time.sleep(1)
    except KeyboardInterrupt:
        if settings.cache.disk_dir:  # engines leave their newest blocks on the disk as they stop
            serve.delete(file.name, _blocking=False)
            deadline = time.monotonic() + PARTING_SECONDS
            while file.name in serve.status().applications and time.monotonic() < deadline:
                time.sleep(0.2)
        raise
    print("kvferry: Ray has died. Its logs are in /tmp/ray/session_latest/logs.", file=sys.stderr)
    return 1


def _deploy(graph: "Application", file: ServeFile) -> None:
    from ray import serve

    try:
        serve.run(graph, name=file.name, route_prefix=file.route_prefix)
    except RuntimeError as error:
        app = serve.status().applications.get(file.name)
        reasons = "\n".join([str(error), *(each.message for each in (app.deployments.values() if app else ()))]).strip()
        causes = re.findall(r"ConfigError: (.+)", reasons)
        raise ConfigError(causes[-1] if causes else f"The server couldn't start. {reasons}") from None


def _free_port(host: str, port: int, flag: str) -> int:
    """0 asks for any. HAProxy would share a busy port with whatever has it."""
    try:
        with socket.create_server(
            (host, port or free_port()), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Can't listen on {host}:{port} ({error}). Choose another {flag} or --host.") from None


def _end_cluster() -> None:
    """Every process under this one. Ray's own shutdown waits for drains, and leaves HAProxy behind."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    processes = psutil.Process().children(recursive=True)
    if ray := sys.modules.get("ray"):
        ray.shutdown()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=2)
