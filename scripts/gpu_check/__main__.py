"""Check every installed CUDA kernel, then measure Gemma-2-27B's shape beside transformers."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from kvferry.kernels import registry
from kvferry.kernels.cuda.gpus import describe_gpu, gpu_problem
from kvferry.kernels.host import usable_cores
from kvferry.kernels.platform import DeviceMissing
from kvferry.kernels.selftest.process import ending

# The checks have until here, and the benchmark has what is left.
CHECK_SECONDS, ALL_SECONDS = 360, 570
JOB_MEMORY = 5 << 30  # of the GPU, for a job and its self-test


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--backend", action="append", metavar="NAME", help="only this one; it is also the one measured")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at a tiny size, to test this script")
    args, start = parser.parse_args(), time.monotonic()
    device = "cpu" if args.rehearse else "cuda"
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
    # Side by side, since most of their time goes to compilers.
    workers = max(1, min(usable_cores(), gpu.memory // JOB_MEMORY if gpu else 2))
    with ThreadPoolExecutor(workers) as pool:
        passed = list(pool.map(lambda name: _job(start + CHECK_SECONDS, "checks", device, name), names))
    measured = args.backend[0] if args.backend else "auto"
    passed += [_job(start + ALL_SECONDS, "speed", device, engine) for engine in (measured, "transformers")]
    good = all(passed) and bool(names)
    print(f"{'All passed' if good else 'FAILED'} in {time.monotonic() - start:.0f} s")
    return int(not good)


def _job(deadline: float, module: str, device: str, name: str) -> bool:
    """In a process of its own, which frees the GPU and may abort."""
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        command = [sys.executable, "-P", "-u", "-m", f"gpu_check.{module}", device, name]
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
    print(f"FAILED   {name}: {module} {problem}", flush=True)
    return False


if __name__ == "__main__":
    sys.exit(main())
