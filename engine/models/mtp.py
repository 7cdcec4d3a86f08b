"""Qwen3.5's multi-token-prediction layer: from a token's last hidden state and the next token, the one after that."""

from dataclasses import dataclass, fields, replace

from kvferry.engine.models.sources import MatrixSource, NormSource, Piece, Source
from kvferry.engine.models.spec import LayerSpec, ModelSpec, Names

MTP = "mtp."  # how its tensors' names start


@dataclass(frozen=True)
class MtpNames(Names):
    @property
    def prefix(self) -> str:
        """Not its own, or its layer would be taken for the first of a model that was saved without a prefix."""
        return Names().prefix


@dataclass(frozen=True)
class MtpSpec(ModelSpec):
    """A model of one attention layer. It borrows the embedding and the head."""

    @classmethod
    def of(cls, model: ModelSpec) -> "MtpSpec":
        same = cls(**{field.name: getattr(model, field.name) for field in fields(model)})
        names = MtpNames(final_norm=f"{MTP}norm", head=None, layer=f"{MTP}layers.{{}}.")
        layer = LayerSpec(model.attention[-1], model.layers[-1].feed_forward)
        return replace(same, layers=(layer,), names=names, tied_head=False)

    def outside_layers(self) -> dict[str, Source]:
        """Every rank holds them whole."""
        hidden = self.hidden_size
        join = Piece(f"{MTP}fc.weight", (hidden, 2 * hidden), range(hidden), range(2 * hidden))
        return {
            "join": MatrixSource((join,), least_bits=8),
            "embedding_norm": NormSource(f"{MTP}pre_fc_norm_embedding", hidden, False),
            "hidden_norm": NormSource(f"{MTP}pre_fc_norm_hidden", hidden, False),
            "final_norm": NormSource(f"{MTP}norm", hidden, False),
        }
