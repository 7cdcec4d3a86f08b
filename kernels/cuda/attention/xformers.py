"""xformers' CUTLASS kernel, which runs on cards as old as a V100. It has no paging, so the pages are gathered."""

import logging
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.cuda.backend import PagedAttention
from kvferry.kernels.cuda.staging import Staged, Stager
from kvferry.kernels.cuda.store import Pages
from kvferry.kernels.operands import AttentionLayer

TOKENS_AT_ONCE = 8192  # gathered for one call, unless one sequence has more


class Call(NamedTuple):
    """Some neighbouring sequences."""

    rows: slice
    places: Tensor  # [page|offset, token], of the tokens that they see
    mask: Any
    folded: bool  # one row each, so the heads that share a KV head can pose as its rows


class XformersAttention(PagedAttention):
    def __init__(self, stager: Stager) -> None:
        super().__init__(stager)
        self._fmha = load_fmha()
        self._step: Staged | None = None
        self._calls: dict[tuple[int, int | None, int, int], list[Call]] = {}  # of that step

    def attend(self, queries: Tensor, cache: Pages, layer: AttentionLayer, step: Staged) -> Tensor:
        if layer.soft_cap:
            raise ValueError("xformers has no soft cap. Leave attention_backend at auto.")
        _, page_size, kv_heads, dim = cache.keys.shape
        share = layer.heads // kv_heads
        if step is not self._step:
            self._step, self._calls = step, {}
        if (kind := (layer.group, layer.window, page_size, share)) not in self._calls:
            self._calls[kind] = list(self._plan(step, *kind))

        result = torch.empty_like(queries)
        for rows, places, mask, folded in self._calls[kind]:
            seen = list(cache.read(places[0], places[1], queries.dtype))
            given, wanted = queries[rows], result[rows]
            if folded:
                given, wanted = (each.unflatten(1, (kv_heads, share)).transpose(1, 2) for each in (given, wanted))
                given = given.reshape(-1, kv_heads, dim)
            elif share > 1:
                seen = [each.repeat_interleave(share, dim=1) for each in seen]
            inputs = self._fmha.Inputs(given[None], seen[0][None], seen[1][None], attn_bias=mask, scale=layer.scale)
            # Not through `memory_efficient_attention`. That refuses to run unless xformers' extension matches
            # torch's CUDA version, though this kernel ships with torch; and it picks other kernels for some batches.
            attended, _ = self._fmha.cutlass.FwOp.apply(inputs, needs_gradient=False)
            wanted.copy_(attended.reshape(wanted.shape))
        return result

    def _plan(self, step: Staged, group: int, window: int | None, page_size: int, share: int) -> Iterator[Call]:
        batch, ends = step.batch, step.host_lengths
        counts = np.diff(batch.starts)
        firsts = (ends - counts - window + 1).clip(min=0) if window else np.zeros_like(ends)
        for run in _runs((ends - firsts).tolist(), (counts == 1).tolist()):
            tokens = [np.arange(firsts[sequence], ends[sequence]) for sequence in run]
            slots = [
                (batch.tables[group, sequence, own // page_size].astype(np.int64) + 1) * page_size + own % page_size
                for sequence, own in zip(run, tokens, strict=True)
            ]
            folded = bool(counts[run.start] == 1)
            rows = [share] * len(run) if folded else counts[run.start : run.stop].tolist()
            mask = self._fmha.BlockDiagonalMask.from_seqlens(rows, list(map(len, tokens)), device=self.streams.device)
            if window and not folded:  # a lone row sees all that was gathered for it
                mask = mask.make_local_attention_from_bottomright(window)
            elif not folded:
                mask = mask.make_causal_from_bottomright()
            span = slice(int(batch.starts[run.start]), int(batch.starts[run.stop]))
            places = np.stack(np.divmod(np.concatenate(slots), page_size))
            yield Call(span, self.streams.upload(torch.from_numpy(places)), mask, folded)


def load_fmha() -> Any:
    """With flash-attn hidden: xformers can't be imported beside flash-attn 4, or beside a broken flash-attn 2."""
    logging.getLogger("xformers").setLevel(logging.ERROR)  # it warns of an extension that we don't use
    modules: dict[str, Any] = sys.modules
    hidden, modules["flash_attn"] = modules.get("flash_attn"), None
    try:
        from xformers.ops import fmha
    finally:
        modules["flash_attn"] = hidden
        if hidden is None:
            del modules["flash_attn"]
    return fmha


def _runs(tokens: list[int], decodes: list[bool]) -> Iterator[range]:
    """Neighbours that all decode or all prefill, and whose tokens are few enough."""
    first = total = 0
    for sequence, count in enumerate(tokens):
        if sequence > first and (total + count > TOKENS_AT_ONCE or decodes[sequence] != decodes[first]):
            yield range(first, sequence)
            first, total = sequence, 0
        total += count
    yield range(first, len(tokens))
