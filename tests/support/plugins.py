"""Back ends that tests register as any other package would: through an entry point."""

import os
import sys
import time
from dataclasses import replace

from kvferry.kernels.registry import ENTRY_POINTS, FUSED, GRAPHS, Candidate


def register(folder, *candidates):
    """Makes `folder` a place on `sys.path` with these of this module's candidates installed, in this order."""
    info = folder / "kvferry_test_backends-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: kvferry-test-backends\nVersion: 1.0\n")
    lines = [f"{name.lower()} = {__name__}:{name}" for name in candidates]
    (info / "entry_points.txt").write_text("\n".join([f"[{ENTRY_POINTS}]", *lines]))
    return str(folder)


def _with_bad_prefix_prefill(placement, fault):
    """The reference, until a batch goes on from a cached prefix: the first prefix-cache hit."""
    from kvferry.kernels.reference.backend import open_backend

    backend = open_backend(placement)
    sound = backend.attention

    def attention(queries, store, layer, batch):
        result, firsts = sound(queries, store, layer, batch), batch.starts[:-1]
        return fault(result) if ((batch.positions[firsts] > 0) & (batch.starts[1:] - firsts > 1)).any() else result

    backend.attention = attention
    return backend


def open_aborting(placement):
    def abort(_):
        print("LLVM ERROR: Failed to compute parent layout", file=sys.stderr, flush=True)
        os.abort()

    return _with_bad_prefix_prefill(placement, abort)


def open_hanging(placement):
    return _with_bad_prefix_prefill(placement, lambda _: time.sleep(3600))


def open_wrong(placement):
    return _with_bad_prefix_prefill(placement, lambda result: result * 1.2)


def _with_store_method(placement, name, method):
    from kvferry.kernels.reference.backend import open_backend
    from kvferry.kernels.reference.store import ReferenceStore

    backend = open_backend(placement)
    store = type("Store", (ReferenceStore,), {name: method})
    backend.new_store = lambda shape, blocks: store(shape, blocks, backend.device)
    return backend


def open_without_op(placement):
    import torch

    return _with_store_method(placement, "write", lambda *given: torch.ops.cache_ops.reshape_and_cache(*given[1:]))


def open_unimplemented(placement):
    def copy(*_):
        raise NotImplementedError("Cache operations are not supported")

    return _with_store_method(placement, "copy", copy)


def open_with_wrong_graphs(placement):
    """Its graphs replay the batch that they were captured with."""
    from kvferry.kernels.cuda.staging import Staged
    from support.gpu import open_simulated

    if GRAPHS.name in placement.options:
        Staged.refill = lambda *_: None
    return open_simulated(placement)


ABORTS = Candidate("aborts", "cpu", f"{__name__}:open_aborting")
HANGS = Candidate("hangs", "cpu", f"{__name__}:open_hanging", patience=3)
WRONG = Candidate("wrong", "cpu", f"{__name__}:open_wrong")
LACKS_OP = Candidate("lacks-op", "cpu", f"{__name__}:open_without_op")
UNIMPLEMENTED = Candidate("unimplemented", "cpu", f"{__name__}:open_unimplemented")
UNLOADABLE = Candidate("unloadable", "cpu", "kvferry_compiled_ops:open_backend")
ABSENT = replace(UNLOADABLE, name="absent", packages=("kvferry-compiled-ops",), install="pip install ./ops")
# What the log must say of each.
COMPLAINTS = {
    "ABORTS": r"'aborts' failed its self-test: prefix_prefill killed the process \(Abort.*LLVM ERROR",
    "HANGS": r"'hangs' failed its self-test: prefix_prefill hung for 3 s",
    "WRONG": r"'wrong' failed its self-test: prefix_prefill gave wrong numbers",
    "LACKS_OP": r"'lacks-op' failed its self-test: write raised AttributeError.*reshape_and_cache",
    "UNIMPLEMENTED": r"'unimplemented' failed its self-test: copy raised NotImplementedError: Cache operations",
}

SIMULATED = Candidate("simulated", "cpu", "support.gpu:open_simulated", options=(GRAPHS,))
SIMULATED_CARD = replace(SIMULATED, name="simulated-card", device="cuda", opener="support.gpu:open_counted", options=())
WRONG_GRAPHS = replace(SIMULATED, name="wrong-graphs", opener=f"{__name__}:open_with_wrong_graphs")
INTERPRETED = Candidate("interpreted", "cpu", "support.gpu:open_interpreted", options=(FUSED, GRAPHS))
NOT_A_CANDIDATE = "a string"
