"""A release's pods as Ray nodes on this machine, started as KubeRay starts them. Only ports and folders are moved."""

import contextlib
import secrets
import shlex
import sys
import tempfile
from pathlib import Path

import httpx
from huggingface_hub import constants

from kvferry.deployments import local_ray
from kvferry.engine.ports import free_port
from support.servers import Process

HOST = "127.0.0.1"
RAY = shlex.join([sys.executable, "-P", str(Path(__file__).with_name("ray_start.py"))])


def environment(container, secret_values):
    """`secret_values` are by a Secret's name."""
    return {
        each["name"]: each["value"] if "value" in each else secret_values[each["valueFrom"]["secretKeyRef"]["name"]]
        for each in container.get("env", ())
    }


class Pod(Process):
    def __init__(self, cluster, group, home):
        self._container = cluster.release.container(group)
        self.ports = {number: cluster.new_port() for number in (8000, 9000, 52365)}
        params = cluster.release.groups[group]["rayStartParams"] | {
            "dashboard-agent-listen-port": self.ports[52365],
            "min-worker-port": 0,
            "max-worker-port": 0,
        }
        if group == "head":
            params |= {"port": cluster.gcs_port, "dashboard-port": cluster.dashboard_port}
            params |= {"ray-client-server-port": cluster.new_port()}
        else:
            params |= {"address": f"{HOST}:{cluster.gcs_port}"}
        env = environment(self._container, cluster.secret_values) | cluster.env | local_ray.isolation(home)
        env |= {
            "RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(self.ports[8000]),
            "RAY_SERVE_WORKER_PROXY_GRPC_PORT": str(self.ports[9000]),
        }
        # Through a shell and unquoted, as KubeRay passes them.
        flags = " ".join(f"--{name}={value}" for name, value in params.items())
        command = f"exec {RAY} start --block {'--head' * (group == 'head')} {flags}"
        super().__init__(["bash", "-c", command], env, cwd=home)

    def port(self, name_or_number):
        named = {each["name"]: each["containerPort"] for each in self._container.get("ports", ())}
        return self.ports[named.get(name_or_number, name_or_number)]

    def passes(self, probe):
        request = self._container[probe]["httpGet"]
        try:
            return httpx.get(f"http://{HOST}:{self.port(request['port'])}{request['path']}", trust_env=False).is_success
        except httpx.HTTPError:
            return False

    def runs(self, pid):
        return pid in {process.pid for process in self.family()}


class LocalCluster(contextlib.ExitStack):
    def __init__(self, release, secret_values):
        super().__init__()
        self.release, self.secret_values, self._ports = release, secret_values, set()
        self.pods = []
        self.gcs_port, self.dashboard_port, token = self.new_port(), self.new_port(), secrets.token_hex()
        self.env = {
            "RAY_TMPDIR": str(self._new_folder()),
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,
            "RAY_AUTH_MODE": release.cluster["authOptions"]["mode"],
            "RAY_AUTH_TOKEN": token,
            "RAY_CLUSTER_NAME": "llm",
            "KUBERNETES_SERVICE_HOST": HOST,
        }
        self.dashboard = httpx.Client(
            base_url=f"http://{HOST}:{self.dashboard_port}",
            headers={"X-Ray-Authorization": f"Bearer {token}"},
            timeout=120,
            trust_env=False,
        )

    def new_port(self):
        while (port := free_port()) in self._ports:
            pass
        self._ports.add(port)
        return port

    def start(self, group):
        pod = self.enter_context(Pod(self, group, self._new_folder()))
        pod.wait_for(lambda: "Ray runtime started" in pod.log(), f"the {group} pod to start")
        self.pods.append(pod)
        return pod

    def deploy(self, head):
        config = self.release.serve_config
        config = config | {
            "http_options": config["http_options"] | {"host": HOST, "port": head.port("serve")},
            "grpc_options": config["grpc_options"] | {"port": head.port("serve-grpc")},
        }
        response = self.dashboard.put("/api/serve/applications/", json=config)
        assert response.is_success, response.text

    def application(self):
        application = self.dashboard.get("/api/serve/applications/").raise_for_status().json()["applications"]["llm"]
        assert application["status"] != "DEPLOY_FAILED", application
        return application

    def replicas(self, deployment, state="RUNNING"):
        replicas = self.application()["deployments"].get(deployment, {}).get("replicas", ())
        return [replica for replica in replicas if replica["state"] == state]

    def _new_folder(self):
        """Its path is short, since it holds sockets."""
        folder = tempfile.TemporaryDirectory(prefix="kvferry-", dir="/tmp", ignore_cleanup_errors=True)
        return Path(self.enter_context(folder))
