"""OpenVINO GenAI in its own environment, on an fp16 export by optimum-intel."""

import json
import os
import tempfile
from pathlib import Path

from kvferry.deployments import bench
from kvferry.deployments.bench.report import Figures
from kvferry.deployments.bench.workloads import Workload
from peers.builds import CACHE, Command, build_once, checkpoint, environment, export_environment
from peers.contender import Contender
from peers.processes import output_of

_VERSION = "2026.4.1"
_PINS = (f"openvino-genai=={_VERSION}.0", f"openvino-tokenizers=={_VERSION}.0", f"openvino=={_VERSION}")
_MODEL = CACHE / "openvino-model"


def set_up() -> Contender:
    _python()
    export: Command = [export_environment() / "optimum-cli", "export", "openvino", "--model", checkpoint()]
    build_once(_MODEL, [*export, "--task", "text-generation-with-past", "--weight-format", "fp16", _MODEL])
    return Contender(f"OpenVINO GenAI {_VERSION}, fp16, in process", _run_round, _complete)


def _python() -> Path:
    return environment("openvino-env", _PINS) / "python"


def _run_round(workloads: list[Workload]) -> dict[str, Figures]:
    figures: dict[str, Figures] = json.loads(_drive("--workloads", *(workload.name for workload in workloads)))
    return figures


def _complete(prompt: str) -> str:
    return _drive("--prompt", prompt)


def _drive(*arguments: str) -> str:
    # The driver borrows our measuring loop, and nothing else of ours, through a link.
    with tempfile.TemporaryDirectory() as links:
        link = Path(links, "kvferry", "deployments", "bench")
        link.parent.mkdir(parents=True)
        link.symlink_to(Path(bench.__file__).parent)
        env = {**os.environ, "PYTHONPATH": os.pathsep.join([links, str(Path(__file__).parents[1])])}
        return output_of([_python(), "-m", "peers.openvino_driver", _MODEL, *arguments], env)
