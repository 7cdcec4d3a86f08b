"""What a mixer or a feed-forward part has to say of itself. The decoder puts the norms and the residual around it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from torch import Tensor

from kvferry.engine.cache.spec import LayerCache
from kvferry.engine.models.rotary import Rotary
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import LayerSources, Source
from kvferry.kernels.contract import Backend, KVStore, Matrix, MatrixStack, StateStore
from kvferry.kernels.operands import Batch, Norm

T = TypeVar("T")
# It takes [rows, hidden] and the batch, and gives this rank's share of the result, added to the third if there is one.
Part = Callable[[Tensor, Batch, Tensor | None], Tensor]


class Weights(NamedTuple):
    """The loaded weights, by the keys of their sources."""

    matrices: dict[str, Matrix]
    stacks: dict[str, MatrixStack]
    norms: dict[str, Norm]
    vectors: dict[str, Tensor]  # on the host

    def under(self, prefix: str) -> "Weights":
        def some(named: Mapping[str, T]) -> dict[str, T]:
            return {key.removeprefix(prefix): each for key, each in named.items() if key.startswith(prefix)}

        return Weights(some(self.matrices), some(self.stacks), some(self.norms), some(self.vectors))


@dataclass(frozen=True)
class PartContext:
    """All that one rank builds a part from."""

    backend: Backend
    shard: Shard
    weights: Weights  # by the names that the part gave them
    norm_eps: float
    store: KVStore | StateStore | None  # that holds the layer's cache
    cache_place: tuple[int, int]  # the layer's group, and its index there
    rotary_table: Callable[[Rotary, int], Tensor]  # for a head size. Layers share their tables
    embeddings: Callable[[], Tensor]  # the first layer's input in this pass, for a part that `reads_embeddings`

    def under(self, prefix: str) -> "PartContext":
        return replace(self, weights=self.weights.under(prefix))

    def vector(self, name: str) -> Tensor | None:
        """On the device."""
        return self.weights.vectors[name].to(self.backend.device) if name in self.weights.vectors else None

    def norm(self, weight: Tensor) -> Norm:
        return Norm(weight.to(self.backend.device), self.norm_eps)


@dataclass(frozen=True, kw_only=True)
class PartSpec(ABC):
    """Its names are those of the checkpoint's modules within a layer."""

    # A part without one takes the residual stream itself and returns the next, summed over the ranks.
    norm: str | None
    post_norm: str | None = None  # of the result, before the residual sum

    @abstractmethod
    def weights(self, layer: LayerSources) -> dict[str, Source]:
        """This rank's share of its weights."""

    @abstractmethod
    def build(self, context: PartContext) -> Part: ...

    @abstractmethod
    def activation_width(self, shard: Shard) -> int:
        """How many numbers it holds for each row of a step, besides its input and its result."""

    @property
    def features(self) -> set[str]:
        """Those of the registry's `FEATURES` that it needs of a back end."""
        return set()

    @property
    def unread_modules(self) -> tuple[str, ...]:
        """Those that a checkpoint may store for it, though it has no use for them."""
        return ()

    @property
    def reads_embeddings(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class MixerSpec(PartSpec):
    """The part of a layer that reads other tokens."""

    @property
    @abstractmethod
    def cache(self) -> LayerCache: ...
