"""OpenVINO GenAI in its own environment, on an fp16 export by optimum-intel."""

import json
import os
import tempfile
from functools import partial
from pathlib import Path

from kvferry.deployments import bench
from kvferry.deployments.bench.report import Figures
from kvferry.deployments.bench.workloads import Workload
from peers.builds import CACHE, Command, build_once, environment, export_environment
from peers.contender import Contender
from peers.models import Model
from peers.processes import output_of, workload_flags

_VERSION = "2026.4.1"
_PINS = (f"openvino-genai=={_VERSION}.0", f"openvino-tokenizers=={_VERSION}.0", f"openvino=={_VERSION}")


def set_up(model: Model) -> Contender:
    _python()
    folder = CACHE / f"openvino-{model.name}"
    export: Command = [export_environment() / "optimum-cli", "export", "openvino", "--model", model.checkpoint()]
    build_once(folder, [*export, "--task", "text-generation-with-past", "--weight-format", "fp16", folder])
    label = f"OpenVINO GenAI {_VERSION}, fp16, in process"
    return Contender(label, partial(_run_round, folder), partial(_complete, folder))


def _python() -> Path:
    return environment("openvino-env", _PINS) / "python"


def _run_round(folder: Path, workloads: list[Workload]) -> dict[str, Figures]:
    figures: dict[str, Figures] = json.loads(_drive(folder, *workload_flags(workloads)))
    return figures


def _complete(folder: Path, prompt: str) -> str:
    return _drive(folder, "--prompt", prompt)


def _drive(folder: Path, *arguments: str) -> str:
    # The driver borrows our measuring loop, and nothing else of ours, through a link.
    with tempfile.TemporaryDirectory() as links:
        link = Path(links, "kvferry", "deployments", "bench")
        link.parent.mkdir(parents=True)
        link.symlink_to(Path(bench.__file__).parent)
        env = {**os.environ, "PYTHONPATH": os.pathsep.join([links, str(Path(__file__).parents[1])])}
        return output_of([_python(), "-m", "peers.openvino_driver", folder, *arguments], env)
