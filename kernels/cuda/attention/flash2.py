"""flash-attn 2. Its pages are multiples of 256 tokens."""

from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from torch import Tensor

from kvferry.kernels.cuda.backend import PagedAttention
from kvferry.kernels.cuda.staging import Staged
from kvferry.kernels.cuda.store import Pages
from kvferry.kernels.operands import AttentionLayer


class Flash2Attention(PagedAttention):
    def attend(self, queries: Tensor, cache: Pages, layer: AttentionLayer, step: Staged) -> Tensor:
        keys, values = cache.keys, cache.values
        shared = {
            "block_table": step.pages[layer.group],
            "softmax_scale": layer.scale,
            "causal": True,
            "window_size": (layer.window - 1, 0) if layer.window else (-1, -1),  # it doesn't count the token itself
            "softcap": layer.soft_cap or 0.0,
        }
        result: Tensor
        if step.is_decode:  # this entry splits long sequences, and takes their lengths from the device alone
            result = flash_attn_with_kvcache(queries[:, None], keys, values, cache_seqlens=step.lengths, **shared)[:, 0]
        else:
            result = flash_attn_varlen_func(
                queries,
                keys,
                values,
                cu_seqlens_q=step.starts,
                cu_seqlens_k=step.key_starts,
                max_seqlen_q=step.most_rows,
                max_seqlen_k=int(step.host_lengths.max()),
                **shared,
            )
        return result
