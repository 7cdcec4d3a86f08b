"""A name for a model's KV: two replicas with the same identity may use each other's blocks.

Identities name the disk tier's folders, so this encoding, version 1, never changes for a model that a release could
load. It is the SHA-256 of a text that lists the labels below in their order. The labels are part of the format, and
don't follow the code's names. A new fact that affects KV is added only for the models that have it.
"""

import contextlib
import hashlib
from pathlib import Path

from kvferry.engine.models.blueprint import Blueprint
from kvferry.engine.models.exports import export_files
from kvferry.engine.models.rotary import Rotary
from kvferry.engine.models.source import ModelSource
from kvferry.engine.models.spec import ModelSpec, Names
from kvferry.engine.models.weight_files import INDEX, PICKLED, SAFETENSORS, main_file, weight_files
from kvferry.kernels.host import cache_folder


def model_identity(blueprint: Blueprint) -> bytes:
    """Covers the weights, the config and any quantization. Not the dtype or the device: importing converts those."""
    source, settings = blueprint.source, blueprint.settings
    if settings.load_format == "dummy":
        weights = [f"dummy {settings.seed or 0}"]
    elif source.is_folder:
        weights = [_digest(path) for path in (export_files(source) if source.export else weight_files(source))]
    else:
        weights = [f"commit {source.revision}", *_choice_of_file(source)]
    if settings.quantization:  # OpenVINO has one scale for each output
        weights.append(f"weights in {settings.quantization}{'' if blueprint.device == 'openvino' else ', in groups'}")
    weights += ["KV in u8"] if settings.kv_cache_dtype == "u8" else []
    return hashlib.sha256(f"({encode_spec(blueprint.spec)}, {weights!r})".encode()).digest()


def encode_spec(spec: ModelSpec) -> str:
    return _Record(
        "ModelSpec",
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        mlp_size=spec.mlp_size,
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        context=spec.context,
        windows=spec.windows,
        rotaries=tuple(rotary and _rotary(rotary) for rotary in spec.rotaries),
        activation=spec.activation,
        norm_eps=spec.norm_eps,
        tied_head=spec.tied_head,
        names=_names(spec.names),
        attention_scale=spec.attention_scale,
        attention_cap=spec.attention_cap,
        logit_cap=spec.logit_cap,
        embedding_scale=spec.embedding_scale,
        embedding_size=spec.embedding_size,
        position_offset=spec.position_offset,
        layer_norm=spec.layer_norm,
        norm_offset=spec.norm_offset,
        norm_first=spec.norm_first,
        qkv_bias=spec.qkv_bias,
        output_bias=spec.output_bias,
        mlp_bias=spec.mlp_bias,
        overflows_float16=spec.overflows_float16,
    ).text


class _Record:
    """`Kind(label=value, ...)`, with each value as Python writes it."""

    def __init__(self, kind: str, /, **values: object) -> None:
        self.text = f"{kind}({', '.join(f'{label}={value!r}' for label, value in values.items())})"

    def __repr__(self) -> str:
        return self.text


def _rotary(rotary: Rotary) -> _Record:
    return _Record(
        "Rotary",
        theta=rotary.theta,
        kind=rotary.kind,
        factor=rotary.factor,
        original_context=rotary.original_context,
        slow_turns=rotary.slow_turns,
        fast_turns=rotary.fast_turns,
        magnitude=rotary.magnitude,
        whole_pairs=rotary.whole_pairs,
        **({"pair_factors": rotary.pair_factors} if rotary.pair_factors else {}),
    )


def _names(names: Names) -> _Record:
    return _Record(
        "Names",
        embedding=names.embedding,
        positions=names.positions,
        project_in=names.project_in,
        project_out=names.project_out,
        final_norm=names.final_norm,
        head=names.head,
        layer=names.layer,
        attention_norm=names.attention_norm,
        query=names.query,
        key=names.key,
        value=names.value,
        query_norm=names.query_norm,
        key_norm=names.key_norm,
        output=names.output,
        output_norm=names.output_norm,
        mlp_norm=names.mlp_norm,
        gate=names.gate,
        up=names.up,
        down=names.down,
        down_norm=names.down_norm,
        transposed=names.transposed,
    )


def _choice_of_file(source: ModelSource) -> list[str]:
    """A commit may hold several sets of weights. Alone, it stands for the first of them in this order."""
    names, main = source.names(), main_file(source)
    order = [name for whole in (SAFETENSORS[0], PICKLED[0]) for name in (whole + INDEX, whole) if name in names]
    return [] if order[:1] == [main] else [f"weights from {main}"]


def _digest(path: Path) -> str:
    """Of the whole file, since a fine-tune may change only a few rows. Remembered until the file changes."""
    status = path.stat()
    version = (str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = cache_folder() / "digests" / hashlib.sha256(repr(version).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        if len(known := note.read_text()) == 64:
            return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest
