"""FlashInfer, which plans each step on the host, once for each kind of layer."""

from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor

from kvferry.kernels.cuda.backend import PagedAttention
from kvferry.kernels.cuda.staging import Staged, Stager
from kvferry.kernels.cuda.store import Pages
from kvferry.kernels.operands import AttentionLayer

LEAST_WORKSPACE = 256 << 20
TILE_ROWS = 128  # of its largest tile


class Kind(NamedTuple):
    """All that a plan depends on, beside the step."""

    group: int
    heads: int
    scale: float
    window: int | None
    soft_cap: float | None
    page: torch.Size  # [token, kv_head, dim]
    dtype: torch.dtype


@dataclass
class Planner:
    wrapper: Any
    planned_for: Staged | None = None


class FlashInferAttention(PagedAttention):
    """The prefill wrapper decodes too.

    It runs the same kernel as the decode wrapper does on tensor cores, and unlike that one it may be planned again
    while the last plan is still on its way to the GPU.
    """

    def __init__(self, stager: Stager) -> None:
        super().__init__(stager)
        self._workspace = torch.empty(0)
        self._planners: dict[Kind, Planner] = {}
        self._of_graphs: WeakKeyDictionary[Staged, dict[Kind, Any]] = WeakKeyDictionary()

    def attend(self, queries: Tensor, cache: Pages, layer: AttentionLayer, step: Staged) -> Tensor:
        keys, values = cache.keys, cache.values
        kind = Kind(layer.group, layer.heads, layer.scale, layer.window, layer.soft_cap, keys.shape[1:], keys.dtype)
        wrapper = self._for_graph(kind, step) if step.fixed else self._planned(kind, step)
        result: Tensor = wrapper.run(queries, (keys, values))
        return result

    def before_replay(self, fixed: Staged, step: Staged) -> None:
        for kind, wrapper in self._of_graphs[fixed].items():
            self._plan(wrapper, kind, step)

    def _planned(self, kind: Kind, step: Staged) -> Any:
        if kind not in self._planners:
            self._planners[kind] = Planner(self._new_wrapper(kind))
        planner = self._planners[kind]
        if planner.planned_for is not step:
            self._plan(planner.wrapper, kind, step)
            planner.planned_for = step
        return planner.wrapper

    def _for_graph(self, kind: Kind, step: Staged) -> Any:
        """Its plans go to buffers of its own, whose addresses the graph keeps."""
        wrappers = self._of_graphs.setdefault(step, {})
        if kind not in wrappers:
            wrappers[kind] = self._new_wrapper(
                kind,
                use_cuda_graph=True,
                qo_indptr_buf=step.starts.new_zeros(step.sequences + 1),
                paged_kv_indptr_buf=step.starts.new_zeros(step.sequences + 1),
                paged_kv_indices_buf=step.starts.new_zeros(step.pages[0].numel()),
                paged_kv_last_page_len_buf=step.starts.new_zeros(step.sequences),
            )
            self._plan(wrappers[kind], kind, step)
        return wrappers[kind]

    def _new_wrapper(self, kind: Kind, **for_graph: object) -> Any:
        _, kv_heads, dim = kind.page
        # It splits long sequences into as many tiles as fill the GPU twice, and keeps a float32 result for each.
        tiles = 2 * self.streams.multiprocessors // kv_heads + 1
        needed = max(LEAST_WORKSPACE, kind.heads * tiles * TILE_ROWS * (dim + 1) * 4)
        if len(self._workspace) < needed:
            self._workspace = torch.zeros(needed, dtype=torch.uint8, device=self.streams.device)
        # Not "auto", which may take to another kernel for some batch, and compile it while requests wait.
        return BatchPrefillWithPagedKVCacheWrapper(self._workspace, kv_layout="NHD", backend="fa2", **for_graph)

    def _plan(self, wrapper: Any, kind: Kind, step: Staged) -> None:
        batch, (page_size, kv_heads, dim) = step.batch, kind.page
        # Its mask counts back from a sequence's end, so the pages behind the window can be left out.
        oldest = batch.positions[batch.starts[:-1]] - kind.window + 1 if kind.window else np.zeros(step.sequences, int)
        first, end = oldest.clip(min=0) // page_size, -(-step.host_lengths // page_size)
        places = np.arange(batch.tables.shape[2])
        pages = batch.tables[kind.group][(places >= first[:, None]) & (places < end[:, None])] + 1

        def on_host(numbers: Any) -> Tensor:
            return self.streams.pinned((len(numbers),), torch.int32).copy_(torch.from_numpy(numbers))

        wrapper.plan(
            qo_indptr=on_host(batch.starts),
            paged_kv_indptr=on_host(np.concatenate([[0], (end - first).cumsum()])),
            paged_kv_indices=self.streams.upload(torch.from_numpy(pages)),  # from the host, it would wait for the GPU
            paged_kv_last_page_len=on_host((step.host_lengths - 1) % page_size + 1),
            num_qo_heads=kind.heads,
            num_kv_heads=kv_heads,
            head_dim_qk=dim,
            page_size=page_size,
            causal=True,
            sm_scale=kind.scale,
            window_left=kind.window - 1 if kind.window else -1,
            logits_soft_cap=kind.soft_cap,
            q_data_type=kind.dtype,
            kv_data_type=kind.dtype,
        )
