"""Servers in processes of their own, started as users start them, on a Ray that contacts no other machine."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import yaml

from kvferry.deployments import local_ray
from kvferry.engine.ports import free_port
from trials.client import Client, wait_for
from trials.servers import replica_pids, titled

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


class Process:
    """A command with its output in a file. Leaving the context ends it and everything under it."""

    def __init__(self, command, env=None, cwd=ROOT):
        self._log = tempfile.NamedTemporaryFile("w", prefix="kvferry-", suffix=".log")  # noqa: SIM115
        env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "RAY_DEDUP_LOGS": "0"} | (env or {})
        if env.get("PYTHONPATH") and (own := os.environ.get("PYTHONPATH")):  # it may say which kvferry is under test
            env["PYTHONPATH"] += os.pathsep + own
        signal.signal(signal.SIGINT, signal.default_int_handler)  # in a background job it is ignored, in children too
        self.popen = subprocess.Popen(
            command, env=env, cwd=cwd, stdout=self._log, stderr=self._log, start_new_session=True
        )

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait_for(self, condition, what):
        def check():
            assert self.popen.poll() is None, self.log()
            return condition()

        return wait_for(check, what)

    def family(self):
        return psutil.Process(self.popen.pid).children(recursive=True) if self.popen.poll() is None else []

    def interrupt(self):
        self.popen.send_signal(signal.SIGINT)
        return self.popen.wait(90)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.family(), self.popen]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.popen.wait()
        print(self.log()[-20_000:])
        self._log.close()


class Server(Client):
    def __init__(self, process, port, grpc_port=None, api_key=None):
        super().__init__(f"http://127.0.0.1:{port}", api_key)
        self.process, self.grpc_target = process, f"127.0.0.1:{grpc_port}"
        process.wait_for(self.is_healthy, "the server to be healthy")


@contextlib.contextmanager
def launched(*arguments, command=(BIN / "kvferry", "serve"), api_key=None, **options):
    port, grpc_port = free_port(), free_port()
    flags = ["--port", str(port), "--grpc-port", str(grpc_port), *(["--api-key", api_key] if api_key else [])]
    with Process([*command, *arguments, *flags], **options) as process:
        yield Server(process, port, grpc_port, api_key)


class RayCluster:
    def __init__(self, process, env, folder):
        address = process.wait_for(lambda: re.search(r"^address (\S+)", process.log(), re.M), "Ray to start")[1]
        self.process, self.env, self._folder = process, env | {"RAY_ADDRESS": address}, folder

    def pids(self, deployment):
        return replica_pids(deployment, psutil.Process(self.process.popen.pid))

    def actor_pids(self, kind):
        return titled(f"ray::{kind}", psutil.Process(self.process.popen.pid))

    def start(self, config, port, grpc_port):
        # Two nodes on one machine can't both have the proxy's port.
        config |= {"http_options": {"host": "127.0.0.1", "port": port}, "proxy_location": "HeadOnly"}
        config["grpc_options"]["port"] = grpc_port
        path = self._folder / f"{port}.yaml"
        path.write_text(yaml.safe_dump(config))
        return Process([BIN / "serve", "run", path], self.env)

    @contextlib.contextmanager
    def serve(self, config):
        """Ray's own `serve run`."""
        port, grpc_port = free_port(), free_port()
        with self.start(config, port, grpc_port) as process:
            try:
                yield Server(process, port, grpc_port)
            finally:
                process.interrupt()


@contextlib.contextmanager
def ray_cluster():
    with tempfile.TemporaryDirectory(prefix="kvferry-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        env = local_ray.isolation(Path(folder)) | {"PYTHONPATH": str(ROOT / "tests")}
        env["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "20"  # beside other tests, a proxy is slow to start
        with Process([sys.executable, "-m", "support.ray_cluster"], env) as process:
            yield RayCluster(process, env, Path(folder))


def config_file(name):
    return yaml.safe_load((ROOT / "configs" / name).read_text())


def faulty_config(**args):
    config = config_file("smollm2.yaml")
    config["applications"][0] |= {"import_path": "support.faulty:build", "args": args}
    return config
