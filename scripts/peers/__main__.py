"""Measure kvferry beside OpenVINO GenAI and llama.cpp on the reference workloads. Keep the machine otherwise idle."""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from kvferry.deployments.bench.command import add_workload_arguments
from kvferry.deployments.bench.report import LATENCIES, Figures, Latency, format_latency, markdown_table
from kvferry.deployments.bench.workloads import ALL_WORKLOADS, BenchError, Workload, select_workloads
from peers import llama_cpp, openvino_genai, ours
from peers.builds import CACHE
from peers.chart import draw_chart
from peers.contender import Contender
from peers.hardware import describe_hardware
from peers.models import MODELS, SMOLLM2, SMOLLM2_LARGER, Model

ENGINES: dict[str, Callable[[Model], Contender]] = {
    "kvferry": ours.set_up_in_process,
    "kvferry-served": ours.set_up_served,
    "kvferry-openvino": ours.set_up_openvino,
    "openvino": openvino_genai.set_up,
    "llama.cpp": partial(llama_cpp.set_up, "f16"),
    "llama.cpp-bf16": partial(llama_cpp.set_up, "BF16"),
    "kvferry-int8": partial(ours.set_up_quantized, "int8"),
    "llama.cpp-q8_0": partial(llama_cpp.set_up, "Q8_0"),
    "kvferry-int4": partial(ours.set_up_quantized, "int4"),
    "llama.cpp-q4_0": partial(llama_cpp.set_up, "Q4_0"),
}
# Each of ours is held against the faster of these, which have weights of its precision.
PEERS = {
    "kvferry": ("openvino", "llama.cpp", "llama.cpp-bf16"),
    "kvferry-served": ("openvino", "llama.cpp", "llama.cpp-bf16"),
    "kvferry-openvino": ("openvino",),
    "kvferry-int8": ("llama.cpp-q8_0",),
    "kvferry-int4": ("llama.cpp-q4_0",),
}

Table = dict[str, dict[str, float]]  # by engine, then by workload
Rounds = dict[str, list[dict[str, Figures]]]  # by engine, round and workload


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench-peers", description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=SMOLLM2.name, help="default: %(default)s")
    parser.add_argument(
        "--engines",
        nargs="+",
        metavar="NAME",
        help=f"any of {', '.join(ENGINES)} (default: all, but OpenVINO only for dense models)",
    )
    add_workload_arguments(parser)
    parser.add_argument("--setup-only", action="store_true", help=f"build the peers in {CACHE}, and measure nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures, with every round, here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the 16-bit engines here, as SVG")
    args = parser.parse_args()
    args.model = MODELS[args.model]
    is_dense = args.model in (SMOLLM2, SMOLLM2_LARGER)
    entries = args.engines or [name for name in ENGINES if is_dense or "openvino" not in name]
    args.engines = list(dict.fromkeys(name for entry in entries for name in entry.split(",")))
    if unknown := [name for name in args.engines if name not in ENGINES]:
        parser.error(f"There is no engine named {unknown[0]!r}. Choose from {', '.join(ENGINES)}.")
    for flag, path in (("--json", args.json), ("--chart", args.chart)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"Can't write {path}. Give {flag} a file in a folder that exists.")
    return args


def check_conversion(contender: Contender) -> None:
    """Random prompts would hide a badly converted model, so ask it something."""
    if contender.complete is None:
        return
    prompt = "The capital of Italy is Rome. The capital of France is"  # in 4 bits it needs the example
    text = contender.complete(prompt)
    print(f"{contender.label}: {prompt + text!r}", file=sys.stderr)
    if "Paris" not in text:
        raise BenchError(f"{contender.label} gives wrong text. Delete its model under {CACHE} and run again.")


def take_turns(contenders: dict[str, Contender], workloads: list[Workload], rounds: int) -> Rounds:
    """Each engine runs one round, alone, before any runs its next: a machine's speed drifts over minutes."""
    results: Rounds = {name: [] for name in contenders}
    for number in range(1, rounds + 1):
        for name, contender in contenders.items():
            results[name].append(figures := contender.run_round(workloads))
            latest = ", ".join(f"{workload} {each['tokens_per_second']:.1f}" for workload, each in figures.items())
            print(f"Round {number} of {rounds}, {name}: {latest}", file=sys.stderr)
    return results


def medians(rounds: Rounds, figure: Callable[[Figures], float]) -> Table:
    return {
        name: {
            workload: median(figure(each[workload]) for each in own)
            for workload in own[0]
            if not ALL_WORKLOADS[workload].rate  # its rate of tokens only follows from that of requests
        }
        for name, own in rounds.items()
    }


def latency_table(rounds: Rounds) -> str:
    """Each figure is the median of the rounds'."""

    def middle(latencies: list[Latency | None]) -> Latency | None:
        known = [(each["median"], each["p99"], each["max"]) for each in latencies if each]
        usual, p99, most = map(median, zip(*known, strict=True)) if known else (0, 0, 0)
        return Latency(median=usual, p99=p99, max=most) if known else None

    rows = [
        [f"{workload}: {name}", *(format_latency(middle([each[workload][key] for each in own])) for key in LATENCIES)]
        for workload in ALL_WORKLOADS
        for name, own in rounds.items()
        if workload in own[0]
    ]
    return markdown_table(["Workload", *LATENCIES.values()], rows)


def ratios_to_faster_peer(speeds: Table) -> Table:
    """Ours over the faster peer's figure, workload by workload. None for one whose peers were all left out."""
    return {
        name: {workload: speed / max(peer[workload] for peer in peers) for workload, speed in speeds[name].items()}
        for name in speeds
        if (peers := [speeds[peer] for peer in PEERS.get(name, ()) if peer in speeds])
    }


def report(contenders: dict[str, Contender], rounds: Rounds, args: argparse.Namespace) -> None:
    speeds = medians(rounds, lambda figures: figures["tokens_per_second"])
    first_tokens = medians(rounds, lambda figures: figures["first_token_ms"]["median"])
    ratios, hardware, workloads = ratios_to_faster_peer(speeds), describe_hardware(), list(next(iter(speeds.values())))
    rows = [[contenders[name].label, *(f"{speed:.1f}" for speed in speeds[name].values())] for name in speeds]
    rows += [[f"{name} / faster peer", *(f"{ratio:.2f}x" for ratio in ratios[name].values())] for name in ratios]
    print(f"{args.model.label}: output tokens per second, median of {args.rounds}, on {hardware}.\n")
    print(markdown_table(["Engine", *workloads], rows))
    print(f"\n{latency_table(rounds)}")
    if args.chart:
        args.chart.write_text(draw_chart(speeds))
    if args.json:
        engines = {
            name: {
                "label": contenders[name].label,
                "tokens_per_second": speeds[name],
                "first_token_ms": first_tokens[name],
                "figures": rounds[name],
                "rounds": {each: [one[each]["tokens_per_second"] for one in rounds[name]] for each in workloads},
            }
            for name in speeds
        }
        record = {"model": args.model.label, "hardware": hardware, "engines": engines, "ratio_to_faster_peer": ratios}
        args.json.write_text(json.dumps(record, indent=2) + "\n")


def main() -> int:
    args = parse_arguments()
    try:
        workloads = select_workloads(args.workloads, args.request_rate)
        contenders = {name: ENGINES[name](args.model) for name in args.engines}
        if args.model.trained:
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
