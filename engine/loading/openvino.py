"""A model's graph for OpenVINO: an export's own, or the decoder's, traced once and then kept on disk."""

import contextlib
import hashlib
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvferry.engine import models
from kvferry.engine.loading.exports import bad_export
from kvferry.engine.loading.identity import model_identity
from kvferry.engine.loading.loader import load_weights
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.models.decoder import Decoder
from kvferry.engine.models.layers.part import Weights
from kvferry.kernels import openvino
from kvferry.kernels.contract import Backend, Forward, Head, KVStore
from kvferry.kernels.host import cache_folder
from kvferry.kernels.openvino.backend import OpenVinoBackend
from kvferry.kernels.openvino.compiled import core
from kvferry.kernels.openvino.exported import UnfitExport, read_export
from kvferry.kernels.openvino.library import Model, ov
from kvferry.kernels.openvino.tracer import Tracer
from kvferry.kernels.operands import AttentionLayer, Batch

GRAPH = "model.xml"

logger = logging.getLogger(__name__)


class Graph(NamedTuple):
    model: Model
    weights: Weights | None = None  # a traced model borrows their memory


def load_graph(resolved: ResolvedConfig, backend: Backend) -> Callable[[KVStore, int], tuple[Forward, Head]]:
    assert isinstance(backend, OpenVinoBackend)
    if export := resolved.source.export:
        graph = Graph(_exported(resolved, export))
    else:
        graph = _trace(resolved) if resolved.settings.load_format == "dummy" else _converted(resolved)
    return lambda store, _: backend.bind(graph.model, store)


def _exported(resolved: ResolvedConfig, path: Path) -> Model:
    layers = [
        AttentionLayer(*place, each.heads, each.scale or each.head_dim**-0.5, each.window)
        for place, each in zip(resolved.groups.places, resolved.spec.attention, strict=True)
    ]
    try:
        return read_export(path, layers)
    except UnfitExport as error:
        raise bad_export(resolved.source, str(error)) from None


def _converted(resolved: ResolvedConfig) -> Graph:
    """Read back from the cache, where the weights are mapped and so shared by the replicas on a host."""
    folder = cache_folder() / "openvino" / _key(resolved)
    with contextlib.suppress(RuntimeError):  # absent or damaged
        return Graph(core().read_model(folder / GRAPH))
    logger.info("Converting '%s' for OpenVINO, into %s.", resolved.source.model, folder)
    graph = _trace(resolved)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as draft:  # another replica may be reading or writing
            ov.save_model(graph.model, Path(draft, GRAPH), compress_to_fp16=False)
            for path in sorted(Path(draft).iterdir()):  # the weights, then the graph
                path.replace(folder / path.name)
        return Graph(core().read_model(folder / GRAPH))
    except (OSError, RuntimeError) as error:
        logger.warning("The converted model can't be kept in %s (%s). The next start converts it again.", folder, error)
        return graph


def _trace(resolved: ResolvedConfig) -> Graph:
    tracer, spec, (shard,) = Tracer(), resolved.spec, resolved.shards
    weights, store = load_weights(resolved, shard, tracer), tracer.new_store(resolved.kv_shape(shard), 1)
    decoder = Decoder(spec, shard, tracer, weights, [store], spec.context)
    nothing: Any = np.zeros(0, np.int32)
    hidden = decoder.forward(Batch(nothing, nothing, nothing, nothing))
    logits = decoder.logits(tracer.given("rows", spec.output_size))
    return Graph(tracer.finish(hidden=hidden, logits=logits), weights)


def _key(resolved: ResolvedConfig) -> str:
    """It covers the code that makes the graph, so that an upgrade never meets an old one."""
    folders = (Path(each).parent for each in (__file__, models.__file__, openvino.__file__))
    sources = sorted(path for folder in folders for path in folder.rglob("*.py"))
    parts = [model_identity(resolved), f"{resolved.dtype} {ov.__version__}".encode(), *map(Path.read_bytes, sources)]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]
