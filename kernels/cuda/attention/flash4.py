"""flash-attn 4, which compiles its kernels when they are first called."""

from flash_attn.cute import flash_attn_varlen_func
from torch import Tensor

from kvferry.kernels.cuda.backend import PagedAttention
from kvferry.kernels.cuda.staging import Staged
from kvferry.kernels.cuda.store import Pages
from kvferry.kernels.operands import AttentionLayer


class Flash4Attention(PagedAttention):
    def attend(self, queries: Tensor, cache: Pages, layer: AttentionLayer, step: Staged) -> Tensor:
        keys, values = cache.keys, cache.values
        # No max_seqlen_k: a graph would keep the one that it was recorded with. The tables' width stands in.
        result: Tensor = flash_attn_varlen_func(
            queries,
            keys,
            values,
            cu_seqlens_q=step.starts,
            max_seqlen_q=step.most_rows,
            seqused_k=step.lengths,
            page_table=step.pages[layer.group],
            softmax_scale=layer.scale,
            causal=True,
            window_size=(layer.window - 1, 0) if layer.window else (None, None),  # it doesn't count the token itself
            softcap=layer.soft_cap or 0.0,
        )[0]
        return result
