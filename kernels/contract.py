"""What every device provides. Nothing here is optional: no method may answer "not supported"."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvferry.kernels.operands import Activation, AttentionLayer, Batch, Draw, KVShape, Norm

Forward = Callable[[Batch], Tensor]


class KVStore(ABC):
    """Owns the memory of a paged KV cache. Its layout is its own business. Swap is export and import."""

    def __init__(self, shape: KVShape, num_blocks: int) -> None:
        self.shape = shape
        self.num_blocks = num_blocks

    @abstractmethod
    def write(self, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """Store [rows, kv_head, dim] keys and values at `slots` (block * block_size + offset)."""

    @abstractmethod
    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy whole blocks. No block is both a source and a target."""

    @abstractmethod
    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        """A host copy in the portable layout, [block, layer, k|v, token, kv_head, dim], in the store's dtype."""

    @abstractmethod
    def import_blocks(self, blocks: Sequence[int], data: Tensor) -> None:
        """The inverse of `export_blocks`. Data of another dtype is converted."""


class AttentionKernel(ABC):
    """Only reads a store, so that choosing a kernel can't take a cache operation away."""

    @abstractmethod
    def __call__(self, queries: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        """Causal attention for prefill, prefill over a cached prefix and decode: [rows, heads * dim] in and out.

        The batch's own keys and values are in the store already.
        """


class Matrix(ABC):
    """An [outputs, inputs] weight, filled in slices so that loading never holds two copies.

    A gated matrix has two parts of that shape: 0 is the gate and 1 is what it multiplies.
    """

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool) -> None:
        self.outputs = outputs
        self.inputs = inputs
        self.dtype = dtype
        self.gated = gated

    @abstractmethod
    def fill(self, first: int, rows: Tensor, part: int = 0) -> None:
        """Set the outputs from `first` on."""

    @abstractmethod
    def fill_bias(self, first: int, values: Tensor, part: int = 0) -> None:
        """Set the bias of the outputs from `first` on. It starts as zero."""


class Backend(ABC):
    """A device's compute operations. Activations are contiguous [rows, width] tensors.

    An operation with `add_to` adds its result to that tensor in place, and returns it.
    """

    name: str
    device: torch.device
    attention: AttentionKernel

    @abstractmethod
    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        """The type of the activations that go with weights of this type."""

    @abstractmethod
    def new_matrix(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False) -> Matrix: ...

    @abstractmethod
    def new_store(self, shape: KVShape, num_blocks: int) -> KVStore: ...

    @abstractmethod
    def embed(
        self,
        table: Matrix,
        batch: Batch,
        *,
        by_position: bool = False,
        offset: int = 0,
        scale: float = 1.0,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """Row `token id + offset` (or `position + offset`) of the table, scaled. Zeros where it has no such row."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        activation: Activation | None = None,
        soft_cap: float | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """`x @ matrix.T + bias`, then the activation (of the gate, times the other part) or the soft cap."""

    @abstractmethod
    def rotate_and_cache(self, qkv: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        """Norm and rotate the queries and keys of [rows, q|k|v], store the keys and values, return the queries."""

    @abstractmethod
    def all_reduce(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """The sum of every tensor-parallel rank's `x`, which it may overwrite."""

    @abstractmethod
    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """Sample from float32 logits by Gumbel-max, with noise that depends on the key and the token id alone."""

    def compile(self, forward: Forward, max_rows: int) -> Forward:
        """A quicker equivalent of `forward`, whose result is valid until its next call.

        `forward` must do nothing but call this back end, with the same operations whatever the batch.
        """
        return forward

    def close(self) -> None:  # noqa: B027 - most back ends hold nothing but memory
        """Stop any threads."""
