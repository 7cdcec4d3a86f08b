"""The description of a model that the one decoder runs. A family turns its config into this."""

from dataclasses import dataclass
from typing import NamedTuple

from kvferry.engine.models.layers.attention import AttentionSpec
from kvferry.engine.models.layers.delta_net import DeltaNetSpec
from kvferry.engine.models.layers.part import MixerSpec, PartSpec


@dataclass(frozen=True)
class Names:
    """Where the checkpoint keeps each module outside the layers. The defaults are Llama's, and None is no module."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None
    project_in: str | None = None
    project_out: str | None = None
    final_norm: str | None = "model.norm"
    head: str | None = "lm_head"
    layer: str = "model.layers.{}."
    transposed: bool = False  # the layers' matrices are [inputs, outputs]

    @property
    def prefix(self) -> str:
        """What the names of the model without its head start with."""
        return self.layer.partition(".")[0] + "."


class LayerSpec(NamedTuple):
    mixer: MixerSpec
    feed_forward: PartSpec


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    context: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied_head: bool  # by the config. A checkpoint that stores a different head overrules it
    names: Names = Names()
    logit_cap: float | None = None
    embedding_scale: float = 1.0
    embedding_size: int | None = None  # where it differs from hidden_size
    position_offset: int = 0
    layer_norm: bool = False  # centered and biased, in place of RMS norm
    norm_offset: float = 0.0  # added to each norm's weights
    norm_first: bool = True  # or else after each residual sum
    overflows_float16: bool = False
    residual_scale: float = 1.0  # of each part's result, before the residual sum
    logit_scale: float = 1.0

    @property
    def features(self) -> set[str]:
        """Those of the registry's `FEATURES` that it needs of a back end."""
        in_parts = {feature for layer in self.layers for part in layer for feature in part.features}
        return in_parts if self.residual_scale == self.logit_scale == 1 else in_parts | {"multiply"}

    @property
    def delta_nets(self) -> list[DeltaNetSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNetSpec)]

    @property
    def attention(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def output_size(self) -> int:
        """The width of the last hidden state, and of the embedding table."""
        return self.embedding_size or self.hidden_size

    @property
    def generates(self) -> bool:
        """An embedding model may have no head."""
        return self.tied_head or self.names.head is not None
