"""A real etcd and kube-apiserver on loopback. With no operator and no kubelet, no pod starts."""

import contextlib
import json
import os
import secrets
import subprocess

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kvferry.engine.ports import free_port
from support.chart import helm
from support.servers import Process


class ApiServer:
    def __init__(self, folder):
        self.env = os.environ | {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def try_kubectl(self, *arguments, given=None):
        return subprocess.run(
            ["kubectl", *arguments], input=json.dumps(given), env=self.env, capture_output=True, text=True
        )

    def kubectl(self, *arguments, given=None):
        done = self.try_kubectl(*arguments, given=given)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def helm(self, *arguments, **options):
        return helm(*arguments, env=self.env, **options)


@contextlib.contextmanager
def api_server(folder):
    ports = set()
    while len(ports) < 3:
        ports.add(free_port())
    port, *others = ports
    store, peer = (f"http://127.0.0.1:{each}" for each in others)
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "key.pem").write_bytes(
        ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )
    )
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))
    (folder / "kubeconfig").chmod(0o600)
    etcd = [
        "etcd",
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    apiserver = [
        "kube-apiserver",
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # it refuses a loopback address
        f"--secure-port={port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={folder / 'key.pem'}",
        f"--service-account-signing-key-file={folder / 'key.pem'}",
        "--disable-admission-plugins=ServiceAccount",  # no controller is there to make the accounts
    ]
    with Process(etcd), Process(apiserver) as process:
        server = ApiServer(folder)
        process.wait_for(lambda: server.try_kubectl("get", "--raw=/readyz").returncode == 0, "the API server")
        yield server
