"""Check every installed CUDA kernel, and measure kvferry beside the card's own rates, transformers and vLLM."""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_check.families import FAMILIES
from gpu_check.formats import FORMATS
from gpu_check.shapes import SHAPES
from gpu_check.variants import VARIANTS
from kvferry.kernels import registry
from kvferry.kernels.cuda.gpus import describe_gpu, gpu_problem
from kvferry.kernels.host import usable_cores
from kvferry.kernels.platform import DeviceMissing
from kvferry.kernels.selftest.process import ending

# When other parts follow them, the checks have until here.
CHECK_SECONDS, ALL_SECONDS = 360, 570
JOB_MEMORY = 5 << 30  # of the GPU, for a job and its self-test
PARTS = ("correctness", "rates", "cpu", "formats", "variants", "workloads", "profiles")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("--part", action="append", choices=PARTS, help="run this part; by default the first three run")
    add("--backend", action="append", metavar="NAME", help="only this one; it is also the one measured")
    add("--family", action="append", choices=FAMILIES, help="check only this tiny model")
    add("--format", action="append", choices=FORMATS, help="check only this format")
    add("--shape", action="append", choices=SHAPES, help="run the workloads, variants and profiles only on this")
    add("--batch-invariant", action="store_true", help="also run the workloads with batch_invariant")
    add("--tune", nargs="*", metavar="MODEL", help="fill this card's table of attention tiles, for these models' heads")
    add("--rehearse", action="store_true", help="run on the CPU at a tiny size, to test this script")
    return parser


def main() -> int:
    parser = _parser()
    args, start = parser.parse_args(), time.monotonic()
    if args.rehearse and args.tune is not None:
        parser.error("--tune times a GPU, so it can't be rehearsed.")
    device, host_size = ("cpu", "tiny") if args.rehearse else ("cuda", "smollm2")
    if args.part == ["cpu"]:  # which needs no GPU
        return int(not _job(start + ALL_SECONDS, "host", "cpu", host_size))
    try:
        gpu = None if args.rehearse else describe_gpu(0)
    except DeviceMissing:
        why = gpu_problem() or "`kvferry doctor` says why"
        parser.exit(1, f"torch sees no GPU that it can use: {why}. --rehearse runs without one.\n")
    known = [each for each in registry.candidates() if each.device == device]
    if unknown := set(args.backend or ()) - {each.name for each in known}:
        parser.error(f"there is no back end '{min(unknown)}'. Choose from: {', '.join(each.name for each in known)}.")
    print(f"{gpu.name}, compute capability {registry.dotted(gpu.capability)}" if gpu else "A rehearsal on the CPU")

    names = []
    for candidate in known:
        if reason := candidate.absence():
            print(f"skipped  {candidate.name}: {reason}")
        elif candidate.name in (args.backend or [candidate.name]):
            names.append(candidate.name)
    parts = set(args.part or (PARTS[:3] if args.tune is None else ()))
    shapes, measured, end = args.shape or list(SHAPES), args.backend[0] if args.backend else "auto", start + ALL_SECONDS
    passed = [_job(end, "tune", device, model) for model in ([] if args.tune is None else args.tune or shapes)]
    jobs = []
    if "correctness" in parts:
        jobs += [("checks", device, name, family) for name in names for family in args.family or FAMILIES]
    if "formats" in parts:  # their kernels are the same under every attention library
        chosen = names if args.backend else [name for name in names if name == ("triton" if gpu else "reference")]
        jobs += [("formats", device, name, kind) for name in chosen for kind in args.format or FORMATS]
    deadline = start + CHECK_SECONDS if parts - {"correctness", "formats"} else end
    # Side by side, since most of their time goes to compilers.
    with ThreadPoolExecutor(max(1, min(usable_cores(), gpu.memory // JOB_MEMORY if gpu else 2))) as pool:
        passed += pool.map(lambda job: _job(deadline, *job), jobs)
    if "rates" in parts:
        passed += [_job(end, "speed", device, engine) for engine in (measured, "transformers")]
    if "cpu" in parts:
        passed += [_job(end, "host", "cpu", host_size)]
    if "variants" in parts:
        passed += [_time_variants(end, device, shape) for shape in args.shape or shapes[:1]]
    if "workloads" in parts:
        engines = [measured, *(["batch_invariant"] if args.batch_invariant else [])]
        if gpu and registry.installed("vllm"):
            engines.append("vllm")
        else:
            print(f"skipped  vllm: {'it is not installed' if gpu else 'it needs a GPU'}")
        passed += [_race(end, device, engines, shape) for shape in shapes]
    if "profiles" in parts:
        passed += [_job(end, "race", device, measured, shape) for shape in shapes]
    good = all(passed) and bool(names)
    print(f"{'All passed' if good else 'FAILED'} in {time.monotonic() - start:.0f} s")
    return int(not good)


def _rates(deadline: float, device: str, engines: list[str], shape: str) -> dict[str, dict[str, float]]:
    """Output tokens a second, by engine and workload. An engine that fails is left out."""
    rates = {}
    with tempfile.NamedTemporaryFile() as results:
        for engine in engines:
            if _job(deadline, "race", device, engine, shape, results.name):
                rates[engine] = json.loads(Path(results.name).read_text())
    return rates


def _time_variants(deadline: float, device: str, shape: str) -> bool:
    rates = _rates(deadline, device, list(VARIANTS), shape)
    for name, plain in rates.get("bfloat16", {}).items():
        beside = "".join(f", {variant} {own[name] / plain:.2f}x" for variant, own in list(rates.items())[1:])
        print(f"variant  {shape}, {name}: bfloat16 {plain:.1f} tokens/s{beside}")
    return len(rates) == len(VARIANTS)


def _race(deadline: float, device: str, engines: list[str], shape: str) -> bool:
    """Prints each engine's output tokens a second, and the first one's ratio to each of the others."""
    rates = _rates(deadline, device, engines, shape)
    if ours := rates.get(engines[0]):
        others = {engine: own for engine, own in rates.items() if own is not ours}
        for name, rate in ours.items():
            beside = "".join(
                f", {rate / own[name]:.2f} of {engine}'s {own[name]:.1f}" for engine, own in others.items()
            )
            print(f"workload {shape}, {name}: {rate:.1f} tokens/s{beside}")
        for engine, own in others.items():
            mean = statistics.geometric_mean(rate / own[name] for name, rate in ours.items())
            print(f"workload {shape}, geometric mean: {mean:.2f} of {engine}")
    return len(rates) == len(engines)


def _job(deadline: float, module: str, device: str, name: str, *more: str) -> bool:
    """In a process of its own, which frees the GPU and may abort."""
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        command = [sys.executable, "-P", "-u", "-m", f"gpu_check.{module}", device, name, *more]
        job = subprocess.Popen(command, stderr=errors, start_new_session=True)
        try:
            if not (status := job.wait(max(0, deadline - time.monotonic()))):
                return True
            errors.seek(0)
            said = errors.read()
            print(said[-4000:], end="", file=sys.stderr)
            problem = ending(status, said)
        except subprocess.TimeoutExpired:
            problem = "ran out of time. What it has compiled is kept, so run this again"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            job.wait()
    print(f"FAILED   {', '.join([name, *more[:1]])}: {module} {problem}", flush=True)
    return False


if __name__ == "__main__":
    sys.exit(main())
