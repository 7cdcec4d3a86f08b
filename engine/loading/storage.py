"""Matches the tensors that a checkpoint stores with those that its config calls for, and finds each weight's scheme."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace

from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.quantization import unsupported
from kvferry.engine.loading.schemes.base import Expected, Quantization, Scheme, Unsupported, module_of
from kvferry.engine.loading.schemes.rounded import FP8_ON_LOAD
from kvferry.engine.loading.tensors import FLOATS, OTHER_PARTS, StoredTensors, spellings
from kvferry.engine.models.mtp import MTP
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import NEVER_QUANTIZED, MatrixSource, Piece, Role, Shape
from kvferry.engine.models.spec import ModelSpec
from kvferry.engine.models.weights import WeightMap

# Older checkpoints store these constants, which are computed here.
CONSTANTS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias|position_ids)$")
KV_SCALES = re.compile(r"[._](k|v|kv|q|prob)_(scale|zero_point)$")
# Activations are scaled as they are computed, if at all. The others repeat what the config says.
UNNEEDED = re.compile(
    r"[._]((input|output|activation)(_global)?_(scale|zero_point)|weight_shape|weight_zero_point|g_idx)$"
)
INPUT_FACTORS = re.compile(r"\.(pre_quant_scale|act\.scales)$")  # a product's result is wrong without them
SIGNS_OF_SCALES = ("_scale", "_scale_inv")

logger = logging.getLogger(__name__)


class Storage:
    """Without the tensors, it goes by the config alone. With them, a weight is read as it is stored."""

    def __init__(
        self, model: str, prefix: str, quantization: Quantization | None, tensors: StoredTensors | None, to_fp8: bool
    ) -> None:
        self.model, self.tensors = model, tensors
        self._prefix, self._quantization, self._to_fp8 = prefix, quantization, to_fp8
        self._schemes: dict[str, Scheme | None] = {}  # by weight

    def weight_map(self, spec: ModelSpec, shard: Shard) -> WeightMap:
        return WeightMap(spec, shard, self.tensors.weight_shape) if self.tensors else WeightMap(spec, shard)

    def scheme(self, piece: Piece, matrix: MatrixSource) -> Scheme | None:
        """None for floats that stay floats."""
        if self._to_fp8:
            return FP8_ON_LOAD if matrix.role == "layer" and matrix.least_bits < NEVER_QUANTIZED else None
        if piece.tensor not in self._schemes:
            self._schemes[piece.tensor] = self._find(piece, matrix)
        return self._schemes[piece.tensor]

    def has_own_head(self, spec: ModelSpec) -> bool:
        """Whether quantization has parted a stored head from the embedding that it was tied to."""
        return any(self._has_codes(f"{module}.weight") for module in (spec.names.embedding, spec.names.head))

    def fit(self, spec: ModelSpec) -> ModelSpec:
        """The spec by which to load these tensors, or a `ConfigError`. A head that is stored is not tied in it."""
        assert self.tensors
        names = spec.names
        if spec.tied_head and names.head and self.tensors.weight_shape(f"{names.head}.weight"):
            both = self.tensors.weight_shape(f"{names.embedding}.weight")
            spec = replace(spec, tied_head=False) if both else replace(spec, names=replace(names, embedding=names.head))
        if self._quantization and (factor := next(filter(INPUT_FACTORS.search, self.tensors.shapes), None)):
            raise unsupported(self.model, Unsupported(f"factors for its activations, such as {factor}"))
        for (name, shape, dtypes), exact in self._expected(self.weight_map(spec, Shard())):
            if (found := self.tensors.shape(name)) is None:
                raise self._missing(name)
            if (dtype := self.tensors.dtype(name)) not in dtypes:
                raise self._mismatch(name, f"is stored as {dtype}, not {'as floats' if exact else ' or '.join(dtypes)}")
            if found != shape and (exact or _squeezed(found) != _squeezed(shape)):
                raise self._mismatch(name, f"has the shape {list(found)}, not {list(shape)}")
        return spec

    def warn_of_unused(self, spec: ModelSpec) -> None:
        assert self.tensors
        weights = self.weight_map(spec, Shard())
        expected = [tensor.name for tensor, _ in self._expected(weights)]
        # AutoGPTQ stores a bias of zeros for a module that has none.
        biases = [name.replace(".qweight", ".bias") for name in expected if name.endswith(".qweight")]
        known = {self.tensors.spelling(name) for name in (*expected, *biases, f"{spec.names.head}.weight")}
        unread = {spelling for module in weights.unread for spelling in spellings(module, self._prefix)}
        others = {name for name in self.tensors.shapes.keys() - known if name.rpartition(".")[0] not in unread}
        others = {name for name in others if not (CONSTANTS.search(name) or OTHER_PARTS.match(name))}
        if self._quantization:
            if any(map(KV_SCALES.search, others)):
                logger.info("The checkpoint's KV scales are not used: kv_cache_dtype fp8 scales each token by itself.")
            others = {name for name in others if not (KV_SCALES.search(name) or UNNEEDED.search(name))}
        if others:
            message = "'%s' has %d tensor(s) that its config.json has no use for, such as %s."
            logger.warning(message, self.model, len(others), min(others))

    def _find(self, piece: Piece, matrix: MatrixSource) -> Scheme | None:
        if not self._quantization:
            return None
        names = spellings(module_of(piece.tensor), self._prefix)
        if not self.tensors:
            skipped = matrix.least_bits == NEVER_QUANTIZED or self._quantization.skipped.has(names, matrix.role)
            return None if skipped else self._rule(names, matrix.role)
        try:
            if self._has_codes(piece.tensor) and (scheme := self._rule(names, matrix.role)):
                return scheme.fitted(piece, self.tensors)
            has_scales = any(self.tensors.dtype(piece.tensor + sign) for sign in SIGNS_OF_SCALES)
            if has_scales and self.tensors.dtype(piece.tensor) in FLOATS:
                raise Unsupported(f"scales for {piece.tensor}, but floats in place of its codes")
        except Unsupported as error:
            raise unsupported(self.model, error) from None
        return None

    def _has_codes(self, weight: str) -> bool:
        assert self.tensors
        rules = self._quantization.rules if self._quantization else ()
        names = {name for _, scheme in rules for name in scheme.code_names(weight)}
        return any(self.tensors.dtype(name) not in (None, *FLOATS) for name in names)

    def _rule(self, names: list[str], role: Role) -> Scheme | None:
        assert self._quantization
        return next((scheme for modules, scheme in self._quantization.rules if modules.has(names, role)), None)

    def _expected(self, weights: WeightMap) -> Iterator[tuple[Expected, bool]]:
        """Each tensor, and whether it is a plain one, whose shape must be exact."""
        packed: dict[str, list[Expected]] = {}
        for matrix in weights.every_matrix():
            for piece in matrix.pieces:
                scheme = self.scheme(piece, matrix)
                if scheme and scheme != FP8_ON_LOAD and piece.tensor not in packed:
                    packed[piece.tensor] = list(scheme.tensors(piece))
                    if scheme.packing.ordered:
                        order = str(scheme.order_name(piece.tensor))
                        packed[piece.tensor].append(Expected(order, piece.shape[1:], ["I32", "I64"]))
        for name, shape in dict(weights.expected_tensors()).items():
            if name in packed:
                yield from ((tensor, False) for tensor in packed[name])
            else:
                yield Expected(name, shape, FLOATS), True

    def _missing(self, name: str) -> ConfigError:
        assert self.tensors
        if name.startswith(MTP) and not any(MTP in each for each in self.tensors.shapes):
            return ConfigError(
                f"'{self.model}' has no multi-token-prediction layer: none of its tensors starts with '{MTP}'. "
                "Fine-tuning and quantizing often drop it. Use the original checkpoint, or the method ngram."
            )
        if wrapped := next((each for each in self.tensors.shapes if each.endswith(f".{name}")), None):
            return ConfigError(
                f"The tensors of '{self.model}' start with '{wrapped.removesuffix(name)}', as those of a wrapped or "
                "compiled model do. Unwrap it, and save it again."
            )
        if self.tensors.weight_shape(name):
            return self._mismatch(name, "is quantized, and no quantization_config says how")
        return self._mismatch(name, "is missing")

    def _mismatch(self, name: str, problem: str) -> ConfigError:
        return ConfigError(
            f"The tensor {name} of '{self.model}' {problem}. The weights don't match config.json: "
            "download or save the model again."
        )


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
