"""kvferry at its default settings, in process and served."""

from importlib.metadata import version

from kvferry.deployments.bench.command import DEFAULT_MODEL
from kvferry.deployments.bench.report import Figures
from kvferry.deployments.bench.workloads import Workload
from peers.contender import Contender
from peers.processes import KVFERRY, bench_round, serving


def set_up_in_process() -> Contender:
    return Contender(f"kvferry {version('kvferry')}, in process", bench_round)


def set_up_quantized(quantization: str) -> Contender:
    label = f"kvferry {version('kvferry')}, {quantization}, in process"
    return Contender(label, lambda workloads: bench_round(workloads, "--quantization", quantization))


def set_up_openvino() -> Contender:
    label = f"kvferry {version('kvferry')}, OpenVINO back end, in process"
    return Contender(label, lambda workloads: bench_round(workloads, "--device", "openvino"))


def set_up_served() -> Contender:
    return Contender(f"kvferry {version('kvferry')}, served", _served_round)


def _served_round(workloads: list[Workload]) -> dict[str, Figures]:
    with serving([KVFERRY, "serve", DEFAULT_MODEL, "--grpc-port", "0"]) as url:
        return bench_round(workloads, "--url", url)
