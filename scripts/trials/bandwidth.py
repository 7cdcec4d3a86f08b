"""How near one stream comes to the rate at which these cores can read memory."""

import json
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from kvferry.deployments.bench.workloads import measure, select_workloads
from peers.models import EXPERTS, HYBRID
from trials.footprint import in_fresh_process
from trials.ranks import LARGER_MODEL

if TYPE_CHECKING:
    from kvferry.kernels.cpu.target import Target

ROUNDS = 3
READ_BYTES = 1 << 30
STREAMS = (1, 4, 8, 16)  # that a thread reads side by side: processors differ in what suits them
MISTRAL_7B = {
    "model_type": "mistral",
    "dtype": "bfloat16",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "sliding_window": None,
}


def compare() -> None:
    """The 7B shape needs 17 GB of free memory."""
    _report(LARGER_MODEL, LARGER_MODEL)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MISTRAL_7B))
        _report("Mistral-7B's shape", folder, "dummy")


def compare_experts_and_hybrid() -> None:
    for model in (EXPERTS, HYBRID):
        _report(model.label, str(model.checkpoint()))


def _report(name: str, model: str, load_format: str = "auto") -> None:
    speed, step_bytes, limit = in_fresh_process(_single, model, load_format)
    print(
        f"{name}, single: {speed:.2f} tokens/s of {step_bytes / 1e6:,.0f} MB each, which is "
        f"{speed * step_bytes / limit:.0%} of the {limit / 1e9:.1f} GB/s that a plain read reaches."
    )


def _single(model: str, load_format: str) -> tuple[float, int, float]:
    """Tokens a second, the bytes of weights that a step reads, and the read rate, measured after each round."""
    from kvferry.deployments.bench.in_process import InProcessTarget
    from kvferry.engine.models.weights import WeightMap

    settings = {"load_format": load_format, "skip_tokenizer_init": True, "kv_cache_size": "128MiB"}
    target = InProcessTarget(model, settings | {"max_model_len": 256})
    single = select_workloads(["single"])
    rounds = [(each.tokens_per_second, _read_rate()) for each in measure(target.generate, single, ROUNDS)]
    speed, limit = map(median, zip(*rounds, strict=True))
    resolved = target.llm.resolved
    unread = 0 if resolved.spec.tied_head else resolved.spec.vocab_size * resolved.spec.hidden_size
    active = WeightMap(resolved.spec, resolved.shards[0]).active_parameters - unread
    return speed, active * resolved.dtype.itemsize, limit


def _read_rate() -> float:
    """The best of several ways and tries, in huge pages."""
    import torch

    from kvferry.kernels.cpu.launcher import Launcher
    from kvferry.kernels.cpu.target import host
    from kvferry.kernels.host import usable_cores
    from kvferry.kernels.pages import zeroed

    launcher, memory = Launcher(host(), threads := usable_cores()), zeroed((READ_BYTES,), torch.uint8, huge_pages=True)
    memory.numpy().fill(1)
    rates = []
    for streams in STREAMS * 4:
        length = READ_BYTES // (threads * streams) // 4096 * 4096 - 4096 // streams  # off a page, for the cache's sets
        header, start = launcher.by_rows(_read, streams, per_item=1), time.perf_counter()
        launcher.launch(header, (memory, length), threads)
        rates.append(threads * streams * length / (time.perf_counter() - start))
    return max(rates)


def _read(module: Any, target: "Target", streams: int) -> None:
    from kvferry.kernels.cpu.emit import I32, I64
    from kvferry.kernels.cpu.program import OperationCode

    code = OperationCode(module, target)
    memory, length = (code.record.as_pointer(I64)[number] for number in range(2))
    with code.loop(0, length, 4 * code.lanes) as at:
        for stream in range(streams):
            code.pin((memory + (code.item * streams + stream) * length + at).as_pointer(I32).load())
    code.finish()
