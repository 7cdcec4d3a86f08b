"""What `helm test` runs: one completion over HTTP, and a health check over gRPC. It takes the two addresses."""

import json
import os
import sys
import urllib.error
import urllib.request
from typing import Any

import grpc

SECONDS = 280  # under helm test's own timeout


def ask(url: str, body: dict[str, Any] | None = None) -> Any:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("KVFERRY_API_KEY", "").strip():
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
    try:
        with urllib.request.urlopen(request, timeout=SECONDS) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read().decode(errors='replace')}")
    except OSError as error:
        sys.exit(f"Can't reach {url} ({error}). Wait until the RayService is ready.")


def main(http_address: str, grpc_address: str) -> None:
    api = f"http://{http_address}/v1"
    model = ask(f"{api}/models")["data"][0]["id"]
    body = {"model": model, "prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}
    reply = ask(f"{api}/completions", body)
    if not reply["usage"]["completion_tokens"]:
        sys.exit(f"{model} generated nothing: {reply}")
    print(f"HTTP: {model} says {reply['choices'][0]['text']!r}")

    with grpc.insecure_channel(grpc_address) as channel:
        try:
            channel.unary_unary("/ray.serve.RayServeAPIService/Healthz")(b"", timeout=30)
        except grpc.RpcError as error:
            sys.exit(f"gRPC at {grpc_address} is not healthy: {error}")
    print("gRPC: healthy")


if __name__ == "__main__":
    main(*sys.argv[1:])
