"""The HTTP routes for operators."""

import base64
import hashlib
import re
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST

from kvferry.deployments.gateway import Gateway
from kvferry.deployments.monitoring.metrics import exposition
from kvferry.deployments.protocols.http import json_response
from kvferry.engine.errors import InvalidRequest

UPDATE_SECONDS = 0.025  # most answers come within it, and for the others those of the last second stand


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    page = files("kvferry.deployments.monitoring").joinpath("status.html").read_text(encoding="utf-8")
    (script,) = re.findall(r"<script>(.*)</script>", page, re.S)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; script-src 'sha256-{digest}'; "
    policy += "style-src 'unsafe-inline'; connect-src 'self'; img-src data:"

    @app.get("/health")
    async def health() -> Response:
        """200 when a request can be served, or queued for a pool that is scaled to zero. Otherwise 503."""
        if problems := gateway.monitor.problems():
            return json_response({"status": "unavailable", "problems": problems}, 503)
        return json_response({"status": "ok"})

    @app.get("/v1/cluster")
    async def cluster(fresh: bool = False) -> dict[str, Any]:
        """The replicas, their queues and blocks, and running totals. `fresh` waits up to 3 s for every process."""
        await (gateway.monitor.update() if fresh else gateway.monitor.update_counts(UPDATE_SECONDS))
        return gateway.monitor.cluster()

    @app.post("/v1/cluster/replicas/{replica}/drain")
    async def drain(replica: str) -> dict[str, str]:
        """Move the replica's streams away, and retire it."""
        if not await gateway.drain(replica):
            message = f"There is no replica '{replica}'. GET /v1/cluster lists them."
            raise InvalidRequest(message, "id", "replica_not_found")
        return {"id": replica, "state": "draining"}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """For Prometheus, summed over the replicas."""
        await gateway.monitor.update_counts(UPDATE_SECONDS)
        totals = {**gateway.directory.timings(), **gateway.recorder.totals.combined()}
        return Response(exposition(gateway.monitor.cluster(), totals), media_type=CONTENT_TYPE_LATEST)

    @app.get("/status", response_class=HTMLResponse)
    async def status() -> Response:
        """A page that shows the cluster. It holds no data, so it needs no key."""
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})
