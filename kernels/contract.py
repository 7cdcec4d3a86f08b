"""What every device provides. No cache operation is optional.

Only some models use the operations that `FEATURES` in the registry names. A back end's `Candidate` lists those it has.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.adapters import AdapterShape, MatrixAdapters
from kvferry.kernels.collective import ALONE, Rendezvous
from kvferry.kernels.host import usable_cores
from kvferry.kernels.operands import (
    Activation,
    AttentionLayer,
    Batch,
    Bounds,
    DeltaLayer,
    Draw,
    KVShape,
    Norm,
    Routing,
    StateShape,
)
from kvferry.kernels.packed import PackedRows
from kvferry.kernels.packing import Packing, Use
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


class StateStore:
    """Numbered slots of recurrent state, in the portable layout on any torch device.

    A slot takes megabytes, so each is moved by a copy of its own, with no temporary.
    """

    def __init__(self, shape: StateShape, num_slots: int, device: torch.device) -> None:
        self.shape, self.num_slots = shape, num_slots
        size, dtype, on_host = (max(1, num_slots), *shape.portable), torch.float32, device.type == "cpu"
        self.data = zeroed(size, dtype, huge_pages=True) if on_host else torch.zeros(size, dtype=dtype, device=device)
        conv, delta = self.data.tensor_split([math.prod(shape.conv_shape)], dim=-1)
        self.conv = conv.unflatten(-1, shape.conv_shape)  # [slot, layer, key_head, token, q|k|v]
        self.delta = delta.unflatten(-1, shape.delta_shape)  # [slot, layer, key_head, value head, key_dim, value_dim]

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy whole slots. No slot is both a source and a target."""
        _copy_slots(self.data, sources, self.data, targets)

    def export_slots(self, slots: Sequence[int]) -> Tensor:
        """A host copy, float32 [slot, layer, key_head, conv|delta]."""
        data = torch.empty(len(slots), *self.shape.portable)
        _copy_slots(self.data, slots, data, range(len(slots)))
        return data

    def import_slots(self, slots: Sequence[int], data: Tensor) -> None:
        """The inverse of `export_slots`."""
        _copy_slots(data, range(len(slots)), self.data, slots)

    def new_swap(self, places: int) -> SwapSpace:
        return StateSwap(self, places)


class StateSwap(SwapSpace):
    """Host memory for slots, which its methods take in place of blocks."""

    def __init__(self, store: StateStore, places: int) -> None:
        self._store, self._data = store, zeroed((max(1, places), *store.shape.portable), torch.float32)

    def swap_out(self, blocks: Sequence[int], places: Sequence[int]) -> None:
        _copy_slots(self._store.data, blocks, self._data, places)

    def swap_in(self, places: Sequence[int], blocks: Sequence[int]) -> None:
        _copy_slots(self._data, places, self._store.data, blocks)


def _copy_slots(source: Tensor, sources: Sequence[int], target: Tensor, targets: Sequence[int]) -> None:
    for old, new in zip(sources, targets, strict=True):
        if source.is_cpu and target.is_cpu:  # numpy: torch's threads would spin on our cores afterwards
            target.numpy()[new] = source.numpy()[old]
        else:
            target[new].copy_(source[old])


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

    adapters: MatrixAdapters | None = None

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool) -> None:
        self.outputs = outputs
        self.inputs = inputs
        self.dtype = dtype
        self.gated = gated

    def fill(self, first: int, rows: Tensor, part: int = 0) -> None:
        """Set the outputs from `first` on."""
        raise NotImplementedError(f"A {type(self).__name__} takes no floats.")

    def fill_packed(self, first: int, rows: PackedRows, part: int = 0) -> None:
        """As `fill`, for a packed matrix. It may lay the codes and scales out anew, but must keep their values."""
        raise NotImplementedError(f"A {type(self).__name__} is not packed.")

    def fill_order(self, order: Tensor) -> None:
        """For an `ordered` packing, before any rows: the input that each column multiplies, int32 [columns].

        Both parts of a gated matrix have the one order. A column of padding names any input, and its weights are 0.
        """
        raise NotImplementedError(f"A {type(self).__name__} has no order.")

    @abstractmethod
    def fill_bias(self, first: int, values: Tensor, part: int = 0) -> None:
        """Set the bias of the outputs from `first` on. It starts as zero."""


class PackedShape(NamedTuple):
    outputs: int
    inputs: int
    dtype: torch.dtype  # the model's
    gated: bool
    packing: Packing
    columns: int  # `inputs`, unless it is ordered: then a multiple of 16 and of the group


class SplitMatrix(Matrix):
    """A fused matrix whose pieces a checkpoint stores in different ways. Only `Backend.project` takes one.

    Its parts lie one below the other, or else are the gate and what it multiplies. None of them is gated.
    """

    def __init__(self, parts: Sequence[Matrix], pieces: tuple[int, ...], gated: bool) -> None:
        super().__init__(sum(part.outputs for part in parts) // (1 + gated), parts[0].inputs, parts[0].dtype, gated)
        self.parts = parts
        self.pieces = pieces  # how many of the fused matrix's pieces each part holds

    def fill_bias(self, first: int, values: Tensor, part: int = 0) -> None:
        raise NotImplementedError("Each part has its own bias.")


class MatrixStack:
    """Matrices of one shape, one for each expert. A back end's subclass may keep them in one piece of memory."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        self.matrices = matrices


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

    def new_matrix_stack(
        self, count: int, outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False, bits: int | None = None
    ) -> MatrixStack:
        """Only a `QuantizingBackend` is given `bits`."""
        if bits is None:
            return MatrixStack([self.new_matrix(outputs, inputs, dtype, gated) for _ in range(count)])
        assert isinstance(self, QuantizingBackend)
        return MatrixStack([self.new_quantized_matrix(outputs, inputs, dtype, gated, bits) for _ in range(count)])

    def keeps_packed(self, packing: Packing, dtype: torch.dtype, use: Use) -> bool:
        """Whether that operation takes such matrices. If not, their weights are widened as they load.

        In a float32 model, a product with one rounds nothing. In a 16-bit model it may round its inputs to 8-bit
        integers, or to e4m3 if the packing has `fp8_inputs`. A table for `embed` is never ordered.
        """
        return False

    def new_packed_matrix(self, shape: PackedShape) -> Matrix:
        raise NotImplementedError(f"The back end '{self.name}' has no packed weights.")

    def new_packed_stack(self, count: int, shape: PackedShape) -> MatrixStack:
        """Each expert has an order of its own. A layer's two stacks may differ in packing, and one may have none."""
        return MatrixStack([self.new_packed_matrix(shape) for _ in range(count)])

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        """Activations side by side. A back end that keeps weights packed needs it, and `multiply` too."""
        raise NotImplementedError(f"The back end '{self.name}' can't concatenate activations.")

    def new_state_store(self, shape: StateShape, num_slots: int) -> StateStore:
        return StateStore(shape, num_slots, self.device)

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        up: MatrixStack,
        down: MatrixStack,
        routing: Routing,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """The weighted sum of the gated MLPs that each row's [rows, experts] router scores choose.

        A weight multiplies `down`'s bias too. The order of a row's sum must depend on that row alone.
        """
        raise NotImplementedError(f"The back end '{self.name}' has no routed experts.")

    def delta_net(self, projected: Tensor, states: StateStore, layer: DeltaLayer, batch: Batch) -> Tensor:
        """A gated delta net, from [rows, q|k|v|z|b|a] to [rows, value_heads * value_dim].

        q, k and v go through the causal convolution and SiLU. q and k are then scaled to length 1, and q by
        1 / sqrt(key_dim) too. Row by row, each value head's [key_dim, value_dim] state S gives:

            S *= exp(-decay_rate * softplus(a + decay_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            result = norm(q @ S) * silu(z)

        It reads the batch's `state_sources`, and writes its `state_targets` and no other slot.
        """
        raise NotImplementedError(f"The back end '{self.name}' has no gated delta net.")

    def multiply(self, x: Tensor, by: Tensor | float, *, sigmoid: bool = False, add_to: Tensor | None = None) -> Tensor:
        """`x` times a number, or times activations of its own width or of width 1, or times their sigmoid."""
        raise NotImplementedError(f"The back end '{self.name}' has no elementwise product.")

    def new_adapters(self, matrix: Matrix, shape: AdapterShape) -> MatrixAdapters:
        """Empty slots, for `matrix.adapters`. They may be filled between any two steps."""
        return MatrixAdapters(shape, matrix.dtype, self.device)

    def adapted_linear(
        self,
        x: Tensor,
        matrix: Matrix,
        batch: Batch,
        *,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """`linear`, with the update of each row's adapter added before the activation.

        A row with no adapter gets what `linear` gives it.
        """
        raise NotImplementedError(f"The back end '{self.name}' has no LoRA.")

    def project(
        self,
        x: Tensor,
        matrix: Matrix,
        batch: Batch,
        *,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """A layer's product with one of its matrices, whether that has adapters or not."""
        if isinstance(matrix, SplitMatrix):
            assert add_to is None, "a matrix that writes the hidden state has one piece"
            if not matrix.gated:
                return self.concatenate([self.project(x, part, batch, activation=activation) for part in matrix.parts])
            gate, other = matrix.parts
            return self.multiply(self.project(x, gate, batch, activation=activation), self.project(x, other, batch))
        if matrix.adapters is None:
            return self.linear(x, matrix, activation=activation, add_to=add_to)
        return self.adapted_linear(x, matrix, batch, activation=activation, add_to=add_to)

    def norm_add_norm(self, x: Tensor, norm: Norm, add_to: Tensor, next_norm: Norm) -> Tensor:
        """Two norms that a back end may fuse. The sum is left in `add_to`."""
        return self.norm(self.norm(x, norm, add_to), next_norm)

    def all_reduce_norm(self, x: Tensor, add_to: Tensor, next_norm: Norm) -> Tensor:
        """A sum and a norm that a back end may fuse. The sum is left in `add_to`."""
        return self.norm(self.all_reduce(x, add_to), next_norm)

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
