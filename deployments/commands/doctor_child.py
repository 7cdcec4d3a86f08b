"""Answers, as a line of JSON, the questions of `kvferry doctor` that take torch."""

import json
import sys
from dataclasses import asdict, replace
from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.settings import EngineSettings
from kvferry.kernels.cuda.gpus import first_gpu
from kvferry.kernels.cuda.platform import CUDA
from kvferry.kernels.platforms import CPU
from kvferry.kernels.registry import Gpu


def gpu() -> dict[str, Any]:
    return {"gpu": first_gpu()}


def needs(model: str, settings: str, card: str) -> dict[str, Any]:
    """The first rank's, on each device."""
    try:
        resolved = ResolvedConfig.of(model, EngineSettings.parse(json.loads(settings)))
        on_gpu = replace(resolved, platform=CUDA)
        if (found := json.loads(card)) and resolved.platform.is_gpu:
            on_gpu = on_gpu.fitted_to(Gpu(found[0], tuple(found[1]), found[2]))
        each = (resolved, replace(resolved, platform=CPU), on_gpu)
        return {one.platform.name: asdict(one.needs(one.shards[0])) for one in each}
    except ConfigError as error:
        return {"refused": str(error)}


if __name__ == "__main__":
    print(json.dumps(gpu() if sys.argv[1] == "gpu" else needs(*sys.argv[2:])))
