"""Answers, as a line of JSON, the questions of `kvferry doctor` that take torch."""

import json
import sys
from dataclasses import asdict, replace
from typing import Any

import torch

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.blueprint import Blueprint
from kvferry.engine.settings import EngineSettings
from kvferry.kernels.devices import describe_gpu, gpu_problem
from kvferry.kernels.registry import Gpu


def gpu() -> dict[str, Any]:
    cuda = torch.version.cuda
    if problem := gpu_problem():
        return {"cuda": cuda, "problem": problem}
    if torch.cuda.device_count():
        return {"cuda": cuda, "gpu": describe_gpu(0)}
    return {"cuda": cuda, "problem": "torch sees no GPU" if cuda else "this build of torch has no CUDA support"}


def needs(model: str, settings: str, card: str) -> dict[str, Any]:
    """The first rank's, on each device."""
    try:
        blueprint = Blueprint.of(model, EngineSettings.parse(json.loads(settings)))
        on_gpu = replace(blueprint, device="cuda")
        if (found := json.loads(card)) and blueprint.device == "cuda":
            on_gpu = on_gpu.fitted_to(Gpu(found[0], tuple(found[1]), found[2]))
        each = (blueprint, replace(blueprint, device="cpu"), on_gpu)
        return {one.device: asdict(one.needs(one.shards[0])) for one in each}
    except ConfigError as error:
        return {"refused": str(error)}


if __name__ == "__main__":
    print(json.dumps(gpu() if sys.argv[1] == "gpu" else needs(*sys.argv[2:])))
