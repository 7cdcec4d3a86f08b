"""What a mixer or a feed-forward part has to say of itself. The decoder puts the norms and the residual around it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from kvferry.engine.cache.spec import CacheSpec
from kvferry.engine.models.rotary import Rotary
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import LayerSources, MatrixSource, NormSource
from kvferry.kernels.contract import Backend, KVStore, Matrix
from kvferry.kernels.operands import Batch, Norm

# It takes [rows, hidden] and the batch, and gives this rank's share of the result, added to the third if there is one.
Part = Callable[[Tensor, Batch, Tensor | None], Tensor]


@dataclass(frozen=True)
class PartContext:
    """All that one rank builds a part from."""

    backend: Backend
    shard: Shard
    matrices: Mapping[str, Matrix]  # both by the names that the part gave them
    norms: Mapping[str, Norm]
    store: KVStore
    cache_place: tuple[int, int]  # the layer's group, and its index there
    rotary_table: Callable[[Rotary, int], Tensor]  # for a head size. Layers share their tables


@dataclass(frozen=True, kw_only=True)
class PartSpec(ABC):
    """Its names are those of the checkpoint's modules within a layer."""

    norm: str
    post_norm: str | None = None  # of the result, before the residual sum

    @abstractmethod
    def weights(self, layer: LayerSources) -> dict[str, MatrixSource | NormSource]:
        """This rank's share of its weights."""

    @abstractmethod
    def build(self, context: PartContext) -> Part: ...

    @abstractmethod
    def activation_width(self, shard: Shard) -> int:
        """How many numbers it holds for each row of a step, besides its input and its result."""


@dataclass(frozen=True, kw_only=True)
class MixerSpec(PartSpec):
    """The part of a layer that reads other tokens."""

    @property
    @abstractmethod
    def cache(self) -> CacheSpec: ...
