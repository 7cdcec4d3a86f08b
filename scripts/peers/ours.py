"""kvferry at its default settings, in process and served."""

from functools import partial
from importlib.metadata import version
from pathlib import Path

from kvferry.deployments.bench.report import Figures
from kvferry.deployments.bench.workloads import Workload
from peers.contender import Contender
from peers.models import Model
from peers.processes import KVFERRY, bench_round, serving


def set_up_in_process(model: Model) -> Contender:
    return _in_process("in process", model)


def set_up_quantized(quantization: str, model: Model) -> Contender:
    return _in_process(f"{quantization}, in process", model, "--quantization", quantization)


def set_up_openvino(model: Model) -> Contender:
    return _in_process("OpenVINO back end, in process", model, "--device", "openvino")


def set_up_served(model: Model) -> Contender:
    return Contender(f"kvferry {version('kvferry')}, served", partial(_served_round, model.checkpoint()))


def _in_process(label: str, model: Model, *flags: str) -> Contender:
    return Contender(f"kvferry {version('kvferry')}, {label}", partial(_own_round, [str(model.checkpoint()), *flags]))


def _own_round(arguments: list[str], workloads: list[Workload]) -> dict[str, Figures]:
    """`LLM` takes its prompts all at once, so it sits out a workload with a rate."""
    at_once = [each for each in workloads if not each.rate]
    return bench_round(at_once, *arguments) if at_once else {}


def _served_round(folder: Path, workloads: list[Workload]) -> dict[str, Figures]:
    with serving([KVFERRY, "serve", folder, "--grpc-port", "0"]) as url:
        return bench_round(workloads, "--url", url)
