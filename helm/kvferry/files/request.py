"""What `helm test` runs: a completion over HTTP, and one over gRPC. It takes the two addresses."""

import json
import os
import sys
import urllib.error
import urllib.request
from typing import Any

import grpc

from kvferry.deployments.client import Client

PROMPT = "The capital of France is"
SECONDS = 240  # under helm test's own timeout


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
    body = {"model": model, "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
    reply = ask(f"{api}/completions", body)
    if not reply["usage"]["completion_tokens"]:
        sys.exit(f"{model} generated nothing: {reply}")
    print(f"HTTP: {model} says {reply['choices'][0]['text']!r}")

    with Client(grpc_address, timeout=SECONDS) as client:
        try:
            (choice,) = client.generate(PROMPT, max_tokens=8, temperature=0).choices
        except grpc.RpcError as error:
            sys.exit(f"gRPC at {grpc_address} answered {error.code()}: {error.details()}")
    print(f"gRPC: {model} says {choice.text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
