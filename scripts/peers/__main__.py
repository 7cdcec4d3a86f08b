"""Measure kvferry beside OpenVINO GenAI and llama.cpp on the reference workloads. Keep the machine otherwise idle."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

from kvferry.deployments.bench.command import DEFAULT_MODEL, add_workload_arguments
from kvferry.deployments.bench.report import markdown_table
from kvferry.deployments.bench.workloads import BenchError, Workload, select_workloads
from peers import llama_cpp, openvino_genai, ours
from peers.builds import CACHE
from peers.contender import Contender
from peers.hardware import describe_hardware

OURS = {
    "kvferry": ours.set_up_in_process,
    "kvferry-served": ours.set_up_served,
    "kvferry-openvino": ours.set_up_openvino,
}
PEERS = {"openvino": openvino_genai.set_up, "llama.cpp": llama_cpp.set_up}
ENGINES: dict[str, Callable[[], Contender]] = OURS | PEERS

# Tokens per second, by engine and then by workload.
Speeds = dict[str, dict[str, float]]
RoundSpeeds = dict[str, dict[str, list[float]]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench-peers", description=__doc__)
    parser.add_argument(
        "--engines",
        nargs="+",
        default=list(ENGINES),
        metavar="NAME",
        help=f"any of {', '.join(ENGINES)} (default: all)",
    )
    add_workload_arguments(parser)
    parser.add_argument("--setup-only", action="store_true", help=f"build the peers in {CACHE}, and measure nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures, with every round, here")
    args = parser.parse_args()
    args.engines = list(dict.fromkeys(name for entry in args.engines for name in entry.split(",")))
    if unknown := [name for name in args.engines if name not in ENGINES]:
        parser.error(f"There is no engine named {unknown[0]!r}. Choose from {', '.join(ENGINES)}.")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"Can't write {args.json}. Give --json a file in a folder that exists.")
    return args


def check_conversion(contender: Contender) -> None:
    """Random prompts would hide a badly converted model, so ask it something."""
    if contender.complete is None:
        return
    prompt = "The capital of France is"
    text = contender.complete(prompt)
    print(f"{contender.label}: {prompt + text!r}", file=sys.stderr)
    if "Paris" not in text:
        raise BenchError(f"{contender.label} gives wrong text. Delete its model under {CACHE} and run again.")


def take_turns(contenders: dict[str, Contender], workloads: list[Workload], rounds: int) -> RoundSpeeds:
    """Each engine runs one round, alone, before any runs its next: a machine's speed drifts over minutes."""
    speeds: RoundSpeeds = {name: {workload.name: [] for workload in workloads} for name in contenders}
    for number in range(1, rounds + 1):
        for name, contender in contenders.items():
            for workload, figures in contender.run_round(workloads).items():
                speeds[name][workload].append(figures["tokens_per_second"])
            latest = ", ".join(f"{workload} {values[-1]:.1f}" for workload, values in speeds[name].items())
            print(f"Round {number} of {rounds}, {name}: {latest}", file=sys.stderr)
    return speeds


def ratios_to_faster_peer(speeds: Speeds) -> Speeds:
    """Ours over the faster peer's figure, workload by workload. Empty if either side was left out."""
    peers = [speeds[name] for name in speeds if name in PEERS]
    return {
        name: {workload: speed / max(peer[workload] for peer in peers) for workload, speed in speeds[name].items()}
        for name in speeds
        if name in OURS and peers
    }


def report(contenders: dict[str, Contender], rounds: RoundSpeeds, args: argparse.Namespace) -> None:
    speeds = {name: {workload: median(values) for workload, values in rounds[name].items()} for name in rounds}
    ratios = ratios_to_faster_peer(speeds)
    hardware = describe_hardware()
    rows = [[contenders[name].label, *(f"{speed:.1f}" for speed in speeds[name].values())] for name in speeds]
    rows += [[f"{name} / faster peer", *(f"{ratio:.2f}x" for ratio in ratios[name].values())] for name in ratios]
    print(f"{DEFAULT_MODEL}: output tokens per second, median of {args.rounds}, on {hardware}.\n")
    print(markdown_table(["Engine", *next(iter(speeds.values()))], rows))
    if args.json:
        engines = {
            name: {"label": contenders[name].label, "tokens_per_second": speeds[name], "rounds": rounds[name]}
            for name in speeds
        }
        record = {"model": DEFAULT_MODEL, "hardware": hardware, "engines": engines, "ratio_to_faster_peer": ratios}
        args.json.write_text(json.dumps(record, indent=2) + "\n")


def main() -> int:
    args = parse_arguments()
    try:
        workloads = select_workloads(args.workloads)
        contenders = {name: ENGINES[name]() for name in args.engines}
        for contender in contenders.values():
            check_conversion(contender)
        if not args.setup_only:
            report(contenders, take_turns(contenders, workloads, args.rounds), args)
    except BenchError as error:
        print(f"bench-peers: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
