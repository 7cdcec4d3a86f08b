"""A client that records streams, and watches the cluster behind a server."""

import json
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

import httpx

T = TypeVar("T")
Json = dict[str, Any]


def wait_for(condition: Callable[[], T], what: str, seconds: float = 420, period: float = 0.1) -> T:
    """The condition's first true value. On a slow and busy machine, a server may take minutes to start."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s for {what}.")
        time.sleep(period)
    return value


class Stream:
    """One streamed completion, read in a thread of its own."""

    def __init__(self, http: httpx.Client, body: Json) -> None:
        self.body, self.started = body, time.monotonic()
        self.pieces: list[Json] = []
        self.times: list[float] = []
        self.usage: Json = {}
        self.error: str | None = None
        self._thread = threading.Thread(target=self._read, args=(http,), daemon=True)
        self._thread.start()

    @property
    def is_open(self) -> bool:
        return self._thread.is_alive()

    @property
    def longest_pause(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.times)), default=0.0)

    def wait(self) -> "Stream":
        self._thread.join()
        return self

    def result(self) -> dict[int, Json]:
        """For each choice, all that must not depend on where it ran."""
        if self.wait().error:
            raise RuntimeError(f"The stream failed: {self.error}")
        choices: dict[int, Json] = {}
        for piece in self.pieces:
            choice = choices.setdefault(piece["index"], {"text": "", "tokens": [], "token_logprobs": []})
            choice["text"] += piece["text"]
            for key in ("tokens", "token_logprobs") if piece["logprobs"] else ():
                choice[key] += piece["logprobs"][key]
            choice |= {"finish_reason": piece["finish_reason"], "usage": self.usage["completion_tokens"]}
        return choices

    def _read(self, http: httpx.Client) -> None:
        body = self.body | {"stream": True, "stream_options": {"include_usage": True}}
        try:
            with http.stream("POST", "/v1/completions", json=body) as response:
                if response.status_code != 200:
                    self.error = response.read().decode()
                    return
                for line in response.iter_lines():
                    if line.startswith("data: {"):
                        self._record(json.loads(line.removeprefix("data: ")))
        except httpx.HTTPError as error:
            self.error = repr(error)
        if not (self.error or self.usage):
            self.error = "It ended with no usage."

    def _record(self, chunk: Json) -> None:
        if "error" in chunk:
            self.error = chunk["error"]["message"]
        elif chunk["choices"]:
            self.times.append(time.monotonic())
            self.pieces += chunk["choices"]
        else:
            self.usage = chunk["usage"]


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.Client(base_url=url, timeout=240, limits=limits, trust_env=False)
        self.http.headers.update({"Authorization": f"Bearer {api_key}"} if api_key else {})

    def stream(self, **body: Any) -> Stream:
        return Stream(self.http, body)

    def is_healthy(self) -> bool:
        try:
            return self.http.get("/health", timeout=10).status_code == 200
        except httpx.HTTPError:
            return False

    def cluster(self) -> Json:
        return dict(self.http.get("/v1/cluster", params={"fresh": True}).raise_for_status().json())

    def counters(self) -> dict[str, int]:
        return dict(self.cluster()["counters"])

    def serving(self) -> list[Json]:
        return [replica for replica in self.cluster()["replicas"] if replica["state"] == "serving"]

    def drain(self, replica: Json) -> None:
        self.http.post(f"/v1/cluster/replicas/{replica['id']}/drain").raise_for_status()

    def held_blocks(self) -> int | None:
        """None while a replica is at work, or the cache manager has yet to hear from one."""
        replicas = self.cluster()["replicas"]
        if any(each["running"] or each["waiting"] or not each["blocks"] for each in replicas):
            return None
        return sum(each["blocks"]["held"] for each in replicas)

    def wait_until_idle(self, seconds: float = 30) -> None:
        wait_for(lambda: self.held_blocks() == 0, "every block to be released", seconds)
