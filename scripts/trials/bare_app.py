"""Four empty Serve deployments after a plain `ray.init`, in the environment that `kvferry serve` gives Ray."""

import argparse
import logging
import os
import signal
import sys
from functools import partial
from pathlib import Path

from kvferry.deployments import local_ray
from kvferry.deployments.commands.supervisor import supervise


def _serve(host: str, port: int, folder: Path) -> int:
    os.environ.update(local_ray.tuning() | local_ray.isolation(folder))
    import ray
    from ray import serve

    class Stage:
        def __init__(self, *others: object) -> None:
            self.others = others

        async def __call__(self, _: object) -> str:
            return "ok"

    ray.init(
        address="local",
        include_dashboard=False,
        object_store_memory=local_ray.OBJECT_STORE_BYTES,
        logging_level=logging.WARNING,
    )
    serve.start(http_options={"host": host, "port": port})
    stage = partial(serve.deployment, Stage, ray_actor_options={"num_cpus": 0})
    others = [stage(name=name).bind() for name in ("Tokenizer", "Engine", "Detokenizer")]
    serve.run(stage(name="Ingress").bind(*others))
    signal.pause()
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    sys.exit(supervise(partial(_serve, args.host, args.port)))
