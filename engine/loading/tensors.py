"""Matches the tensors that a checkpoint stores with those that its config calls for."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.spec import ModelSpec
from kvferry.engine.models.weights import WeightMap

# Older checkpoints store these constants, which are computed here.
CONSTANTS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias|position_ids)$")
# What a checkpoint may hold beside its text model: towers for images and sound, and multi-token prediction.
OTHER_PARTS = re.compile(
    r"(model\.)?(visual|vision_tower|audio_tower|embed_vision|embed_audio|multi_modal_projector|mtp)\."
)
TEXT_MODEL = "language_model."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredTensors:
    shapes: Mapping[str, tuple[int, ...]]
    prefix: str  # of the model without its head

    def spelling(self, name: str) -> str | None:
        """As in transformers, a stored name may lack the prefix, have it once too often, or be that in a wrapper."""
        bare = name.removeprefix(self.prefix)
        wrapped = (TEXT_MODEL + name, TEXT_MODEL + bare, self.prefix + TEXT_MODEL + bare)
        found = [each for each in {name, bare, self.prefix + name, *wrapped} if each in self.shapes]
        if len(found) > 1:
            raise ConfigError(f"The checkpoint has both {' and '.join(sorted(found))}. Remove the one that is stale.")
        return found[0] if found else None

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.shapes.get(self.spelling(name) or "")

    def fit(self, spec: ModelSpec, model: str) -> ModelSpec:
        """The spec by which to load these tensors, or a `ConfigError`. A head that is stored is not tied in it."""
        names = spec.names
        if spec.tied_head and names.head and self.shape(f"{names.head}.weight"):
            both = self.shape(f"{names.embedding}.weight")
            spec = replace(spec, tied_head=False) if both else replace(spec, names=replace(names, embedding=names.head))
        for name, shape in WeightMap(spec, Shard(), self.shape).expected_tensors():
            if (found := self.shape(name)) is None:
                raise self._missing(name, model)
            if found != shape:
                raise _mismatch(name, model, f"has the shape {list(found)}, not {list(shape)}")
        return spec

    def warn_of_unused(self, spec: ModelSpec, model: str) -> None:
        weights = WeightMap(spec, Shard(), self.shape)
        unread = (f"{module}.{kind}" for module in weights.unread for kind in ("weight", "bias"))
        known = {
            self.spelling(name) for name in (*dict(weights.expected_tensors()), *unread, f"{spec.names.head}.weight")
        }
        others = self.shapes.keys() - known
        if unused := sorted(name for name in others if not (CONSTANTS.search(name) or OTHER_PARTS.match(name))):
            logger.warning(
                "'%s' has %d tensor(s) that its config.json has no use for, such as %s.", model, len(unused), unused[0]
            )

    def _missing(self, name: str, model: str) -> ConfigError:
        if wrapped := next((each for each in self.shapes if each.endswith(f".{name}")), None):
            return ConfigError(
                f"The tensors of '{model}' start with '{wrapped.removesuffix(name)}', as those of a wrapped or "
                "compiled model do. Unwrap it, and save it again."
            )
        return _mismatch(name, model, "is missing")


def _mismatch(name: str, model: str, problem: str) -> ConfigError:
    return ConfigError(
        f"The tensor {name} of '{model}' {problem}. The weights don't match config.json: "
        "download or save the model again."
    )
