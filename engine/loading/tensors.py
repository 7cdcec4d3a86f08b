"""The names, shapes and types of the tensors that a checkpoint stores."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from kvferry.engine.errors import ConfigError

# What a checkpoint may hold beside its text model: towers for images and sound, and multi-token prediction.
OTHER_PARTS = re.compile(
    r"(model\.)?(visual|vision_tower|audio_tower|embed_vision|embed_audio|multi_modal_projector|mtp)\."
)
TEXT_MODEL = "language_model."
FLOATS = ("F64", "F32", "F16", "BF16")
CODES = (".qweight", ".weight_packed", "_blocks")  # how names end that stand in for a weight's


def spellings(name: str, prefix: str) -> list[str]:
    """As in transformers, a stored name may lack the prefix, have it once too often, or be that in a wrapper."""
    bare = name.removeprefix(prefix)
    wrapped = (TEXT_MODEL + name, TEXT_MODEL + bare, prefix + TEXT_MODEL + bare)
    return list(dict.fromkeys((name, bare, prefix + name, *wrapped)))


@dataclass(frozen=True)
class StoredTensors:
    shapes: Mapping[str, tuple[int, ...]]
    dtypes: Mapping[str, str]  # as safetensors names them
    prefix: str  # of the model without its head

    def spelling(self, name: str) -> str | None:
        found = [each for each in spellings(name, self.prefix) if each in self.shapes]
        if len(found) > 1:
            raise ConfigError(f"The checkpoint has both {' and '.join(sorted(found))}. Remove the one that is stale.")
        return found[0] if found else None

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.shapes.get(self.spelling(name) or "")

    def weight_shape(self, name: str) -> tuple[int, ...] | None:
        """Or the shape of its codes, if they have another name."""
        others = (name.removesuffix(".weight") + end for end in CODES)
        return next(filter(None, map(self.shape, (name, *others))), None)

    def dtype(self, name: str) -> str | None:
        return self.dtypes.get(self.spelling(name) or "")
