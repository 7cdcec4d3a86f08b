"""The records that kernels take as arguments."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

UNIT = 16  # tokens: blocks are multiples of this, and travel in pieces of this size
GROUP = 32  # neighbouring inputs whose quantized weights share a scale
L2_EPS = 1e-6  # added to the squared length of a delta net's queries and keys
U8_HEADER = 8  # bytes: in uint8, each head of each token starts with a float32 scale and zero point
FP8 = torch.float8_e4m3fn
FP8_HEADER = 4  # and in FP8, with a float32 scale


@dataclass(frozen=True)
class KVShape:
    """One block of a store. `layers` counts those of one layer group; all groups are the same size."""

    layers: int
    block_size: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def width(self) -> int:
        """Of one head of one token."""
        return self.head_dim + {torch.uint8: U8_HEADER, FP8: FP8_HEADER}.get(self.dtype, 0)

    @property
    def head_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def portable(self) -> tuple[int, int, int, int, int]:
        """[layer, k|v, token, kv_head, dim]"""
        return (self.layers, 2, self.block_size, self.kv_heads, self.width)

    @property
    def block_bytes(self) -> int:
        return self.layers * 2 * self.block_size * self.kv_heads * self.head_bytes


@dataclass(frozen=True)
class StateShape:
    """One slot of a state store: the float32 recurrent state of one sequence, in all its recurrent layers."""

    layers: int
    key_heads: int
    value_heads: int  # each key head serves the same number of neighbouring value heads
    key_dim: int
    value_dim: int
    conv_kernel: int

    @property
    def values_per_key(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def conv_shape(self) -> tuple[int, int]:
        """One key head's last inputs to the convolution, oldest first: [token, q|k|v of its value heads]."""
        return (self.conv_kernel - 1, 2 * self.key_dim + self.values_per_key * self.value_dim)

    @property
    def delta_shape(self) -> tuple[int, int, int]:
        """One key head's matrices: [value head, key_dim, value_dim]."""
        return (self.values_per_key, self.key_dim, self.value_dim)

    @property
    def portable(self) -> tuple[int, int, int]:
        """[layer, key_head, conv|delta]. Ranks split it by key head."""
        return (self.layers, self.key_heads, math.prod(self.conv_shape) + math.prod(self.delta_shape))

    @property
    def slot_bytes(self) -> int:
        return 4 * math.prod(self.portable)

    @property
    def projected_widths(self) -> tuple[int, ...]:
        """Of the parts of a delta net's input: q, k, v, the output gate z, the write strength b and the decay a."""
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        return (keys, keys, values, values, self.value_heads, self.value_heads)


@dataclass(frozen=True)
class Batch:
    """One step's tokens, a row each. A sequence's rows are adjacent and their positions consecutive."""

    token_ids: Ints  # [rows]
    positions: Ints  # [rows]
    starts: Ints  # [sequences + 1], each sequence's first row
    tables: Ints  # [layer groups, sequences, blocks], -1 where a sequence has no block
    # For a `QueuedBackend` only: tokens that are still on the device. A token id of ~n stands for the nth.
    carried: torch.Tensor | None = None
    # For models with recurrent state. A slot is a target at most once, and then the source of no other sequence.
    state_sources: Ints | None = None  # [sequences], the slot that each starts from, or -1 for zeros
    state_targets: Ints | None = None  # [2, rows], the slots that get the state after this row, or -1
    adapter_slots: Ints | None = None  # with LoRA enabled: [sequences], the slot of each one's adapter, or -1

    @property
    def rows(self) -> int:
        return len(self.token_ids)

    @cached_property
    def sequence_of_row(self) -> Ints:
        return np.repeat(np.arange(len(self.starts) - 1, dtype=np.int32), self.starts[1:] - self.starts[:-1])

    def slots(self, group: int, block_size: int) -> torch.Tensor:
        """Where each row's key and value go: block * block_size + offset."""
        blocks = self.tables[group, self.sequence_of_row, self.positions // block_size]
        return torch.from_numpy(blocks.astype(np.int64) * block_size + self.positions % block_size)


class Bounds(NamedTuple):
    """The largest that a batch's tables can be."""

    groups: int
    sequences: int
    blocks: int


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm when `centered`. Its tensors are float32."""

    weight: torch.Tensor
    eps: float
    centered: bool = False
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class AttentionLayer:
    """How one layer attends, and where its keys and values lie."""

    group: int  # which block table
    index: int  # which layer of a block
    heads: int
    scale: float
    window: int | None = None  # a token sees this many tokens, itself included
    soft_cap: float | None = None
    # float32 [position, cos|sin, pairs]. Channel n turns with channel n + pairs, and those past 2 * pairs don't turn.
    rotary: torch.Tensor | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    sinks: torch.Tensor | None = None  # float32 [heads]: one more score in each softmax, unscaled and with no value
    shared_kv: bool = False  # it reads what another layer has stored, and so projects only queries


@dataclass(frozen=True)
class DeltaLayer:
    """One gated delta net. Its tensors are float32."""

    index: int  # which layer of a slot
    conv: torch.Tensor  # [conv_kernel, q|k|v], the oldest token's weights first
    decay_rate: torch.Tensor  # [value_heads], positive
    decay_bias: torch.Tensor  # [value_heads]
    norm: Norm  # of each value head's result


class Clamp(NamedTuple):
    """gpt-oss's activation: g * sigmoid(alpha * g) * (u + 1), where g = min(gate, limit) and |u| <= limit."""

    limit: float
    alpha: float


@dataclass(frozen=True)
class Routing:
    """How a row's experts are chosen, weighted and activated."""

    top_k: int  # the highest scores win, and the lowest number among equals
    activation: Activation | Clamp
    renormalize: bool = True  # the weights are a softmax over the chosen scores, or else over all the scores
    scales: torch.Tensor | None = None  # float32 [experts], which multiply the weights


class Draw(NamedTuple):
    """How to choose one token from one row of logits."""

    row: int
    temperature: float = 0.0  # 0 takes the largest logit, and the lowest id among equals
    key: int = 0  # 64 bits that fix the noise
    floor: float = -np.inf  # lower logits are left out
    top_p: float = 1.0  # of what the floor leaves


class Draws(Sequence[Draw]):
    """Draws as one array for each field, which a device can take without a look at each."""

    def __init__(self, *columns: NDArray[Any]) -> None:
        self.columns = columns
        self.rows, self.temperatures, self.keys, self.floors, self.top_ps = columns

    @classmethod
    def of(cls, draws: Sequence[Draw]) -> "Draws":
        if isinstance(draws, Draws):
            return draws
        types = (np.int64, np.float64, np.uint64, np.float64, np.float64)
        return cls(*(np.array(column, kind) for column, kind in zip(zip(*draws, strict=True), types, strict=True)))

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Draw]:
        return map(Draw, *(column.tolist() for column in self.columns))

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return Draws(*(column[place] for column in self.columns))
        return Draw(*(column[place].item() for column in self.columns))


# A token's noise is a hash of (key, token id). Both rounds are MurmurHash3's finalizer: (shift, multiplier) steps.
NOISE_MIX = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
