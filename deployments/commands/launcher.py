"""`kvferry serve`: the graph on a private Ray cluster, which lives and dies with this process."""

import asyncio
import contextlib
import gc
import importlib
import logging
import os
import re
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from kvferry.cluster.config import AppSettings
from kvferry.deployments import local_ray
from kvferry.deployments.anchoring import anchored
from kvferry.deployments.commands.supervisor import supervise
from kvferry.deployments.serve_file import GRPC_SERVICER, ServeFile
from kvferry.engine.errors import ConfigError, InvalidRequest
from kvferry.engine.ports import free_port

if TYPE_CHECKING:  # Ray reads its environment as it is imported
    from ray.serve import Application

SWITCH_SECONDS = 0.0002  # Ray's start makes many system calls, and after each would wait for the importing thread
PARTING_SECONDS = 30
ENDING_SECONDS = 3  # for clients to read the errors that end their requests
FLUSH_SECONDS = 0.5  # for the last bytes of replies and logs
# Serve replaces these when they die, but is slow or unable to tell that they are frozen.
SERVE_PROCESSES = ("haproxy", "ray::HAProxy", "ray::ProxyActor", "ray::ServeContr")

logger = logging.getLogger(__name__)


def launch(file: ServeFile, host: str, port: int, grpc_port: int) -> int:
    """Serve until interrupted. Returns the exit status."""
    given = AppSettings.parse(file.args)
    port, grpc_port = _free_port(host, port, "--port"), _free_port(host, grpc_port, "--grpc-port")
    if port == grpc_port:
        raise ConfigError(f"HTTP and gRPC can't share port {port}. Choose another --grpc-port.")

    def serve_in(folder: Path) -> int:
        try:
            # Paths are settled before the home folder changes; the API keeps the name that was given.
            settings = anchored(given).model_copy(update={"served_model_name": given.names})
            os.environ.update(file.env | local_ray.tuning() | os.environ)
            os.environ.update(local_ray.isolation(folder))  # after the config's variables, which it reads
            return _serve(settings, file, host, port, grpc_port)
        except (ConfigError, InvalidRequest) as error:
            print(f"kvferry: {error}", file=sys.stderr)
            return 1

    return supervise(serve_in)


def _serve(settings: AppSettings, file: ServeFile, host: str, port: int, grpc_port: int) -> int:
    """Ray's start is mostly a wait for other processes, so our imports and Serve's proxies go on beside it."""
    gc.disable()  # imports make no garbage, and collecting takes a tenth of their time
    sys.setswitchinterval(SWITCH_SECONDS)
    import ray
    from ray import serve

    beside = ThreadPoolExecutor(2)
    imported = beside.submit(importlib.import_module, "kvferry.deployments.app")
    local_ray.start()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has set its own
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    http_options = file.http_options | {"host": host, "port": port}
    grpc_options = {"grpc_servicer_functions": [GRPC_SERVICER]} | file.grpc_options | {"port": grpc_port}
    proxies = beside.submit(serve.start, http_options=http_options, grpc_options=grpc_options, logging_config=quiet)
    build_graph = imported.result().build_graph
    from kvferry.deployments.commands.preload import preload

    graph = build_graph(settings, on_specs=preload)
    gc.freeze()
    gc.enable()
    # Without the controller, deploying would start a second Serve, with default options.
    while not proxies.done() and not any(each["namespace"] == "serve" for each in ray.util.list_named_actors(True)):
        time.sleep(0.05)
    if proxies.done():
        proxies.result()
    try:
        _deploy(graph, file)
        proxies.result()
        base = f"http://{f'[{host}]' if ':' in host else host}:{port}{file.route_prefix.rstrip('/')}"
        print(
            f"kvferry is serving {settings.names[0]} at {base}/v1, and gRPC on port {grpc_port}. Ctrl-C stops it.",
            file=sys.stderr,
            flush=True,
        )
        _watch_ray()
    except KeyboardInterrupt:
        _stop(settings, file.name)
        return 0
    print("kvferry: Ray has died. Its logs are in /tmp/ray/session_latest/logs.", file=sys.stderr)
    return 1


def _watch_ray() -> None:
    """Returns when Ray has died. Meanwhile it kills those of Serve's own processes that stay stopped."""
    from kvferry.cluster.liveness.heartbeat import hang_timeout

    own, stopped_since = psutil.Process(), dict[psutil.Process, float]()
    essential = [child for child in own.children() if child.name() in ("raylet", "gcs_server")]
    while all(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in essential):
        time.sleep(1)
        now, stopped = time.monotonic(), filter(_is_stopped_part_of_serve, own.children(recursive=True))
        stopped_since = {process: stopped_since.get(process, now) for process in stopped}
        for process in [each for each, since in stopped_since.items() if now - since >= hang_timeout()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                logger.error("Killing %s (pid %d): it is stopped.", process.name(), process.pid)
                process.kill()


def _is_stopped_part_of_serve(process: psutil.Process) -> bool:
    try:
        if process.status() != psutil.STATUS_STOPPED:
            return False
        is_unwatched = process.name().startswith("ray::") and not process.children()  # it has yet to start its watchdog
        return is_unwatched or process.name().startswith(SERVE_PROCESSES)
    except psutil.Error:
        return False


def _stop(settings: AppSettings, name: str) -> None:
    """Let the requests end, and then have the engines leave their hottest blocks on the disk."""
    from ray import serve

    logger.info("Stopping. Open requests have %g s to end. A second signal stops at once.", settings.shutdown_grace_s)
    app = serve.status().applications.get(name)
    if app is None or "Ingress" not in app.deployments:
        return
    asyncio.run(_wait_for_requests(name, settings.shutdown_grace_s))  # on Serve's fast path a handle needs a loop
    time.sleep(FLUSH_SECONDS)
    if settings.cache.disk_dir:
        serve.delete(name, _blocking=False)
        deadline = time.monotonic() + PARTING_SECONDS
        while name in serve.status().applications and time.monotonic() < deadline:
            time.sleep(0.2)


async def _wait_for_requests(name: str, seconds: float) -> None:
    """Each poll repeats the order, so that it also reaches an ingress that has just replaced another."""
    from ray import serve
    from ray.serve.exceptions import RayServeException

    ingress, deadline = serve.get_deployment_handle("Ingress", name), time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > -ENDING_SECONDS:
        try:
            calls = ingress.broadcast("shut_down", max(0, left))
            counts = await calls.results_async(timeout_s=ENDING_SECONDS, return_exceptions=True)
            if all(count == 0 for count in counts):
                return
        except RayServeException:  # there is no ingress
            return
        except TimeoutError:
            pass
        await asyncio.sleep(0.2)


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
