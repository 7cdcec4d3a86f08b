"""Measure what `kvferry bench` doesn't. Keep the machine otherwise idle."""

import argparse

from peers.hardware import describe_hardware
from trials import (
    agent,
    api,
    bandwidth,
    fidelity,
    host,
    journal,
    load,
    manager_load,
    overload,
    pauses,
    perplexity,
    ranks,
    replies,
    speculation,
    start,
    transfers,
    weight_memory,
    weights,
)

TRIALS = {
    "perplexity": perplexity.compare,
    "fidelity": fidelity.compare,
    "speculation": speculation.compare,
    "draft-model": speculation.with_a_draft_model,
    "bandwidth": bandwidth.compare,
    "bandwidth-experts-hybrid": bandwidth.compare_experts_and_hybrid,
    "packed": weights.formats,
    "lora": weights.lora,
    "load": load.tenfold,
    "long-prompt": load.long_prompt,
    "host": host.step_time,
    "streams": host.token_rate,
    "start": start.second_start,
    "memory": ranks.memory,
    "memory-experts-hybrid": ranks.memory_of_experts_and_hybrid,
    "memory-quantized": weight_memory.compare,
    "ranks": ranks.speed,
    "api": api.compare,
    "journal": journal.overhead,
    "agent": agent.compare,
    "thinking": replies.thinking,
    "tools": replies.tools,
    "replica": transfers.from_a_replica,
    "disk": transfers.from_the_disk,
    "drain": transfers.drain,
    "overload": overload.stress,
    "request-log": overload.log_cost,
    "faults": pauses.measure,
    "manager": manager_load.measure,  # last: it changes this process's environment
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/measure", description=__doc__)
    parser.add_argument("trials", nargs="*", metavar="NAME", help=f"any of {', '.join(TRIALS)} (default: all)")
    names = parser.parse_args().trials or list(TRIALS)
    if unknown := [name for name in names if name not in TRIALS]:
        parser.error(f"There is no trial named {unknown[0]!r}. Choose from {', '.join(TRIALS)}.")
    print(f"On {describe_hardware()}:", flush=True)
    for name, trial in TRIALS.items():
        if name in names:
            trial()
