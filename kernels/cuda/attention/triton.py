"""Our own paged attention, in Triton.

A program takes one KV head of one sequence. Its tile's rows are (token, query head) pairs, so the heads that share
a KV head share each read. Prefill cuts the rows into tiles. Decode has one tile, so it cuts the keys into parts
instead, and a second kernel merges their results.

What changes from batch to batch is never specialised on, so no request waits for the compiler.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry.kernels.cuda.backend import PagedAttention
from kvferry.kernels.cuda.fused.kernels import tanh
from kvferry.kernels.cuda.staging import Staged
from kvferry.kernels.operands import AttentionLayer

NO_WINDOW = 1 << 30
MOST_PARTS = 32
PROGRAMS_PER_MULTIPROCESSOR = 4  # enough to hide the latency of the reads
LEAST_TILE = 16  # of a tensor core


@triton.jit(do_not_specialize=["window"])
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    result: tl.tensor,  # like the queries, or in parts float32 [row, head, part, dim]
    masses: tl.tensor,  # in parts: [row, head, part], log2 of the sum of each part's weights
    starts: tl.tensor,
    lengths: tl.tensor,
    pages: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,  # of the scores, into powers of 2; or with a cap, into the tanh
    cap: tl.tensor,  # in powers of 2
    KV_HEADS: tl.constexpr,
    SHARE: tl.constexpr,  # query heads to a KV head
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    CAPPED: tl.constexpr,
    IN_PARTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    piece, kv_head, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - first_row
    length = tl.load(lengths + sequence)
    first_pair = 0 if IN_PARTS else piece * TILE_ROWS
    if first_pair < count * SHARE:
        pairs = first_pair + tl.arange(0, TILE_ROWS)
        real = pairs < count * SHARE
        positions = length - count + pairs // SHARE
        heads = (first_row + pairs // SHARE).to(tl.int64) * (KV_HEADS * SHARE) + kv_head * SHARE + pairs % SHARE
        dims = tl.arange(0, TILE_DIM)
        in_tile = real[:, None] & (dims < DIM)[None, :]
        tile = tl.load(queries + heads[:, None] * DIM + dims[None, :], mask=in_tile, other=0.0)

        # From the first key that any row sees: the blocks before it may be gone.
        begin = tl.maximum(length - count + first_pair // SHARE - window + 1, 0)
        end = tl.minimum(length - count + (first_pair + TILE_ROWS - 1) // SHARE + 1, length)
        if IN_PARTS:
            each = tl.cdiv(end - begin, tl.num_programs(0) * TILE_KEYS) * TILE_KEYS
            begin += piece * each
            end = tl.minimum(begin + each, end)

        peak = tl.full([TILE_ROWS], -1e30, tl.float32)  # finite, for a row that has seen no key yet
        mass = tl.zeros([TILE_ROWS], tl.float32)
        total = tl.zeros([TILE_ROWS, TILE_DIM], tl.float32)
        table = pages + sequence * table_width
        for start in range(begin, end, TILE_KEYS):
            seen = start + tl.arange(0, TILE_KEYS)
            page = tl.load(table + seen // PAGE, mask=seen < end, other=0)
            places = ((page.to(tl.int64) * PAGE + seen % PAGE) * KV_HEADS + kv_head)[:, None] * DIM + dims[None, :]
            present = (seen < end)[:, None] & (dims < DIM)[None, :]
            tile_keys = tl.load(keys + places, mask=present, other=0.0).to(tile.dtype)
            # "ieee" matters to float32 alone, which would be rounded to 10 bits.
            scores = tl.dot(tile, tl.trans(tile_keys), input_precision="ieee") * scale
            if CAPPED:
                scores = tanh(scores) * cap
            ages = positions[:, None] - seen[None, :]
            scores = tl.where((ages >= 0) & (ages < window), scores, -float("inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, mass = new_peak, mass * shrink + tl.sum(weights, 1)
            tile_values = tl.load(values + places, mask=present, other=0.0).to(tile.dtype)
            total = tl.dot(weights.to(tile.dtype), tile_values, total * shrink[:, None], input_precision="ieee")

        mass = tl.maximum(mass, 1e-30)  # an empty part
        if IN_PARTS:
            heads = heads * tl.num_programs(0) + piece
            tl.store(masses + heads, peak + tl.log2(mass), mask=real)
        tl.store(result + heads[:, None] * DIM + dims[None, :], total / mass[:, None], mask=in_tile)


@triton.jit(do_not_specialize=["count"])
def merge(
    parts: tl.tensor,
    masses: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    TILE_PARTS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    numbers, dims = tl.arange(0, TILE_PARTS), tl.arange(0, TILE_DIM)
    own = head * count + numbers
    logs = tl.load(masses + own, mask=numbers < count, other=-float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    present = (numbers < count)[:, None] & (dims < DIM)[None, :]
    each = tl.load(parts + own[:, None] * DIM + dims[None, :], mask=present, other=0.0)
    tl.store(result + head * DIM + dims, tl.sum(each * weights[:, None], 0) / tl.sum(weights, 0), mask=dims < DIM)


class TritonAttention(PagedAttention):
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, layer: AttentionLayer, step: Staged) -> Tensor:
        _, page_size, kv_heads, dim = keys.shape
        share, tile_dim = layer.heads // kv_heads, max(LEAST_TILE, triton.next_power_of_2(dim))
        # The tiles fit the 99 KiB of shared memory that the smallest of these cards has.
        row_bytes = tile_dim * max(queries.itemsize, keys.itemsize)
        tile_keys = max(LEAST_TILE, min(64, (16 << 10) // row_bytes))
        result = torch.empty_like(queries)
        if step.is_decode:
            tile_rows = max(LEAST_TILE, triton.next_power_of_2(share))
            programs = PROGRAMS_PER_MULTIPROCESSOR * self.streams.multiprocessors
            pieces = min(MOST_PARTS, triton.cdiv(programs, step.sequences * kv_heads))
            masses = queries.new_empty((*queries.shape[:2], pieces), dtype=torch.float32)
            written = masses.new_empty((*masses.shape, dim))
        else:
            tile_rows = 2 * tile_keys
            pieces, masses, written = triton.cdiv(step.most_rows * share, tile_rows), result, result

        table, cap = step.pages[layer.group], layer.soft_cap
        attend[pieces, kv_heads, step.sequences](
            queries,
            keys,
            values,
            written,
            masses,
            step.starts,
            step.lengths,
            table,
            table.stride(0),
            layer.window or NO_WINDOW,
            layer.scale / (cap or math.log(2)),
            (cap or 0) / math.log(2),
            KV_HEADS=kv_heads,
            SHARE=share,
            DIM=dim,
            PAGE=page_size,
            CAPPED=bool(cap),
            IN_PARTS=step.is_decode,
            TILE_ROWS=tile_rows,
            TILE_KEYS=tile_keys,
            TILE_DIM=tile_dim,
            num_warps=8 if tile_rows >= 128 else 4,
            num_stages=3,
        )
        if step.is_decode:
            merge[(len(queries) * layer.heads,)](
                written, masses, result, pieces, DIM=dim, TILE_PARTS=MOST_PARTS, TILE_DIM=tile_dim
            )
        return result
