"""`kvferry doctor`: versions, hardware, and the self-test of every back end.

Only child processes import torch or a device library, so that it still reports when one of them is broken.
"""

import json
import platform
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.settings import EngineSettings
from kvferry.engine.sizes import format_size
from kvferry.kernels import driver, nvml, registry
from kvferry.kernels.host import processor, usable_cores, usable_memory
from kvferry.kernels.platforms import CPU, choose_platform
from kvferry.kernels.registry import OPERATIONS, Candidate, Gpu, Needs
from kvferry.kernels.selection import CORE_CHECKS, option_failures
from kvferry.kernels.selftest import verdicts
from kvferry.kernels.selftest.process import START_SECONDS, SelfTest, ending, first_failure

PACKAGES = ("kvferry", "torch", "transformers", "ray", "numpy", "nvidia-ml-py")
VECTOR_FEATURES = ("avx", "amx", "fma", "f16c", "asimd", "sve", "bf16")
# Without a model, a common shape that every back end has a kernel for.
SAMPLE = Needs(heads=8, kv_heads=2, head_dim=128, dtype="float16", kv_dtype="float16")


@dataclass
class Finding:
    name: str
    device: str
    status: str  # passed, failed or unavailable
    reason: str | None = None
    operations: dict[str, bool] = field(default_factory=lambda: dict.fromkeys(OPERATIONS, False))
    options: dict[str, bool] = field(default_factory=dict)
    features: dict[str, bool] = field(default_factory=dict)  # the checks of what only some models use


def run_doctor(model: str | None, settings: EngineSettings, as_json: bool) -> int:
    """Returns 1 if no back end works."""
    gpu, no_gpu, cuda = _first_gpu()
    needs = _ask_child("needs", model, settings.model_dump_json(exclude_unset=True), json.dumps(gpu)) if model else {}
    if "refused" in needs:
        raise ConfigError(needs["refused"])
    report = _surroundings() | {"model": model, "model_problem": needs.get("problem"), "cuda_problem": no_gpu}
    report |= {"cuda_version": cuda, "driver_needed": driver.oldest_driver(cuda)}
    if not as_json:
        print("\n".join(_header(report)), flush=True)

    verdicts.forget_all()  # whoever runs this doubts them
    findings = []
    for candidate in registry.candidates():
        if settings.device in ("auto", candidate.device) and settings.attention_backend in ("auto", candidate.name):
            device = choose_platform(candidate.device, candidate.name)
            shape = _shape_for(candidate, needs)
            no_device = no_gpu if device.is_gpu else device.absence()
            findings.append(_examine(candidate, shape, gpu if device.is_gpu else None, no_device))
            if not as_json:
                print(_row(findings[-1]), flush=True)  # one by one: a library may compile for minutes
    if as_json:
        print(json.dumps(report | {"backends": list(map(asdict, findings))}, indent=2))
    return int(all(finding.status != "passed" for finding in findings))


def _examine(candidate: Candidate, needs: Needs, gpu: Gpu | None, no_device: str | None) -> Finding:
    finding = Finding(candidate.name, candidate.device, "unavailable")
    if reasons := [each for each in (no_device, candidate.misfit(needs, gpu), candidate.absence()) if each]:
        return replace(finding, reason="; ".join(reasons))
    test, failures = SelfTest(candidate, needs, (*CORE_CHECKS, *needs.feature_checks), gpu), []
    finding.features = dict.fromkeys(needs.feature_checks, False)
    while test.checks:  # a child ends at its first failure, so another takes the checks after it
        failure = first_failure(test)
        failures += [failure] if failure else []
        if failure and failure.stage not in test.checks:
            break
        passed = test.checks.index(failure.stage) if failure else len(test.checks)
        finding.operations |= {check: True for check in test.checks[:passed] if check in OPERATIONS}
        finding.features |= {check: True for check in test.checks[:passed] if check in finding.features}
        test = test._replace(checks=test.checks[passed + 1 :])
    finding.status, reasons = "failed" if failures else "passed", list(map(str, failures))
    options = {} if failures else option_failures(test, first_failure)
    finding.options = {name: not why for name, why in options.items()}
    reasons += [f"the speed-up '{name}' {why}" for name, why in options.items() if why]
    return replace(finding, reason="; ".join(reasons) or None)


def _shape_for(candidate: Candidate, needs: dict[str, Any]) -> Needs:
    """The model's on this device, or else a sample. Without a model, all that the back end claims is tested."""
    if candidate.device in needs:
        return Needs(**{key: _tuples(value) for key, value in needs[candidate.device].items()})
    features = tuple(needs[CPU.name]["features"]) if CPU.name in needs else candidate.features
    masks = tuple((windowed, capped) for windowed, capped in SAMPLE.masks if candidate.soft_cap or not capped)
    return replace(SAMPLE, block_size=candidate.block_multiple, masks=masks, features=features)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _first_gpu() -> tuple[Gpu | None, str | None, str | None]:
    """The one that torch would use or else why there is none, and the CUDA version that torch is built for."""
    answer = _ask_child("gpu")
    found, problem, cuda = answer.get("gpu") or (None, answer.get("problem"), None)
    return found and Gpu(found[0], tuple(found[1]), *found[2:]), problem, cuda


def _ask_child(*question: str) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "kvferry.deployments.commands.doctor_child", *question]
    try:
        child = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=START_SECONDS)
    except subprocess.TimeoutExpired:
        return {"problem": f"asking torch took more than {START_SECONDS} s"}
    if child.returncode:
        return {"problem": f"asking torch {ending(child.returncode, child.stderr)}"}
    return dict(json.loads(child.stdout.splitlines()[-1]))


def _surroundings() -> dict[str, Any]:
    packages = [*PACKAGES, *(package for candidate in registry.candidates() for package in candidate.packages)]
    name, features = processor()
    try:
        gpus, no_driver = [gpu._asdict() for gpu in nvml.list_gpus()], None
    except nvml.NoDriver as error:
        gpus, no_driver = [], str(error)
    return {
        "system": platform.platform(),
        "versions": {"python": platform.python_version()} | {each: registry.installed(each) for each in packages},
        "cpu": {
            "name": name,
            "features": [feature for feature in features if feature.startswith(VECTOR_FEATURES)],
            "cores": usable_cores(),
            "memory": usable_memory(),
        },
        "gpus": gpus,
        "driver_problem": no_driver,
    }


def _header(report: dict[str, Any]) -> Iterator[str]:
    cpu = report["cpu"]
    yield f"System    {report['system']}"
    yield f"Versions  {', '.join(f'{name} {version}' for name, version in report['versions'].items() if version)}"
    yield f"CPU       {cpu['name']}, {cpu['cores']} usable core(s), {format_size(cpu['memory'])}"
    yield f"          {' '.join(cpu['features']) or 'no vector features are listed'}"
    for index, gpu in enumerate(Gpu(**each) for each in report["gpus"]):
        capability = f"compute capability {registry.dotted(gpu.capability)}"
        yield f"GPU {index:<6}{gpu.name}, {capability}, {format_size(gpu.memory)}, driver {gpu.driver}"
    if not report["gpus"]:
        yield f"GPU       none: {report['driver_problem'] or 'the driver lists none'}"
    if cuda := report["cuda_version"]:
        needed = f", which needs NVIDIA driver {report['driver_needed']} or newer" if report["driver_needed"] else ""
        yield f"CUDA      torch is built for CUDA {cuda}{needed}"
    if problem := report["model_problem"]:
        yield f"Model     {report['model']} can't be read, so a sample shape is tested: {problem}"
    elif report["model"]:
        yield f"Model     {report['model']}"
    yield ""
    yield _columns("Back end", "Device", "Status", list(OPERATIONS))


def _row(finding: Finding) -> str:
    untried = finding.status == "unavailable"
    cells = ["-" if untried else "ok" if passed else "FAILED" for passed in finding.operations.values()]
    working = [name for name, passed in finding.options.items() if passed]
    features = [name for name, passed in finding.features.items() if passed]
    notes = [f"with {', '.join(working)}" if working else None, finding.reason]
    notes += [f"also passed: {', '.join(features)}"] if features else []
    return "\n    ".join([_columns(finding.name, finding.device, finding.status, cells), *filter(None, notes)])


def _columns(name: str, device: str, status: str, cells: list[str]) -> str:
    padded = (cell.ljust(max(len(operation), len("FAILED"))) for cell, operation in zip(cells, OPERATIONS, strict=True))
    return f"{name:<14} {device:<8} {status:<12} {'  '.join(padded)}".rstrip()
