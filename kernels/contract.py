"""What every device provides. Nothing here is optional: no method may answer "not supported"."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.collective import ALONE, Rendezvous
from kvferry.kernels.host import usable_cores
from kvferry.kernels.operands import Activation, AttentionLayer, Batch, Bounds, Draw, KVShape, Norm
from kvferry.kernels.pages import zeroed

Forward = Callable[[Batch], Tensor]
Head = Callable[[Tensor], Tensor]  # from hidden states to logits

SWAP_BYTES_AT_ONCE = 32 << 20
BIAS_OF_BITS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)  # [byte, bit]


class KVStore(ABC):
    """Owns the memory of a paged KV cache. Its layout is its own business. Swap is export and import."""

    arithmetic: torch.dtype | None = None  # the type that attention over it computes in, if not the queries' own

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

    def new_swap(self, places: int) -> "SwapSpace":
        return ExportedSwap(self, places)


class SwapSpace(ABC):
    """Host memory for one store's blocks, at numbered places."""

    @abstractmethod
    def swap_out(self, blocks: Sequence[int], places: Sequence[int]) -> None: ...

    @abstractmethod
    def swap_in(self, places: Sequence[int], blocks: Sequence[int]) -> None: ...


class ExportedSwap(SwapSpace):
    """Swap for any store."""

    def __init__(self, store: KVStore, places: int) -> None:
        self._store, self._data = store, zeroed((max(1, places), *store.shape.portable), store.shape.dtype)
        self._most = max(1, SWAP_BYTES_AT_ONCE // store.shape.block_bytes)

    def swap_out(self, blocks: Sequence[int], places: Sequence[int]) -> None:
        for start in range(0, len(blocks), self._most):
            part = slice(start, start + self._most)
            self._data[list(places[part])] = self._store.export_blocks(blocks[part])

    def swap_in(self, places: Sequence[int], blocks: Sequence[int]) -> None:
        for start in range(0, len(blocks), self._most):
            part = slice(start, start + self._most)
            self._store.import_blocks(blocks[part], self._data[list(places[part])])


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


class MemoryUse(NamedTuple):
    peak: int  # the most that this back end has taken since it was opened
    spare: int  # what the device would have free at that peak


class Placement(NamedTuple):
    """What a back end's opener is given."""

    threads: int | None = None
    group: Rendezvous = ALONE
    options: tuple[str, ...] = ()
    strict: bool = False  # an option that fails is an error, as in its self-test, and isn't just left off

    @property
    def thread_count(self) -> int:
        return self.threads or max(1, usable_cores() // self.group.local_size)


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

    def compile_head(self, head: Head, width: int, max_rows: int) -> Head:
        """As `compile`, for a function of [rows, width] activations."""
        return head

    def capture(self, forward: Forward, bounds: Bounds) -> Forward:
        """Like `compile`, for the batches with one row to a sequence. Every rank must call it."""
        return forward

    # The engine queues each step, and then waits for it. These defaults do each thing at once, so the wait is empty.

    def upload(self, data: Tensor) -> Tensor:
        """A copy where the logits are, without waiting for it."""
        return data.to(self.device)

    def download(self, data: Tensor) -> Callable[[], Tensor]:
        """Queue a copy to the host. The function waits for it, and not for any work queued later."""
        return data.cpu

    def queue_draws(self, logits: Tensor, draws: Sequence[Draw], floors: Tensor | None = None) -> Tensor:
        """`draw`, with the tokens left where the logits are. `floors`, one for each draw, replace the draws' own."""
        if floors is not None:
            draws = [draw._replace(floor=floor) for draw, floor in zip(draws, floors.tolist(), strict=True)]
        return torch.tensor(self.draw(logits, draws), device=logits.device)

    def apply_token_masks(self, logits: Tensor, masks: Mapping[int, bytes]) -> None:
        """In these rows, set the logit of each token whose bit is clear to minus infinity."""
        bits, rows = np.frombuffer(bytearray().join(masks.values()), np.uint8).reshape(len(masks), -1), list(masks)
        if logits.is_cpu:  # numpy: torch's threads would spin on our cores afterwards
            logits.numpy()[rows] += BIAS_OF_BITS.take(bits, axis=0).reshape(len(rows), -1)[:, : logits.shape[1]]
        else:
            self._mask_on_device(logits, rows, torch.from_numpy(bits))

    def _mask_on_device(self, logits: Tensor, rows: list[int], bits: Tensor) -> None:
        bias = self.upload(torch.from_numpy(BIAS_OF_BITS))[self.upload(bits).int()]
        logits[self.upload(torch.tensor(rows))] += bias.flatten(1)[:, : logits.shape[1]]

    def memory_use(self) -> MemoryUse | None:
        """None where the device keeps no count."""
        return None

    def enter_thread(self) -> None:  # noqa: B027
        """Make this the calling thread's device."""

    def release_memory(self) -> None:  # noqa: B027
        """Give back what no tensor uses any more."""

    def close(self) -> None:  # noqa: B027
        """Stop any threads."""


class QuantizingBackend(Backend):
    @abstractmethod
    def new_quantized_matrix(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, bits: int) -> Matrix:
        """It rounds what it is filled with to 8 or 4 bits. A product with it may round its inputs to 8 bits."""


class StaticBackend(Backend):
    """It runs graphs of fixed shapes, which take long to compile."""

    @abstractmethod
    def compile_ahead(
        self, forward: Forward, head: Head, max_rows: int, head_rows: int, bounds: Bounds
    ) -> tuple[Forward, Head]:
        """Compile all that serving within these limits needs, the stores' operations too. Results are on the host."""

    def upload(self, data: Tensor) -> Tensor:
        return data


class QueuedBackend(Backend):
    """Its calls queue work on a device, in order, and return before it is done.

    The engine plans the next step meanwhile, and hands it the sampled tokens as `Batch.carried`.
    """

    @abstractmethod
    def queue_draws(self, logits: Tensor, draws: Sequence[Draw], floors: Tensor | None = None) -> Tensor: ...

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return list(self.download(self.queue_draws(logits, draws))().tolist())
