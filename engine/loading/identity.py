"""A name for a model's KV: two replicas with the same identity may use each other's blocks.

Identities name the disk tier's folders, so this encoding, version 1, never changes for a model that a release could
load. It is the SHA-256 of a text that lists the labels below in their order. The labels are part of the format, and
don't follow the code's names. A new fact that affects KV is added only for the models that have it.

A model that those labels can't describe is written out by its specs' own class and field names. Those names and their
defaults are then part of the format too, and a test holds each family's text fixed.
"""

import hashlib
from dataclasses import fields, is_dataclass, replace
from typing import Any

from kvferry.engine.loading.digests import file_digest
from kvferry.engine.loading.exports import export_files
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.loading.source import ModelSource
from kvferry.engine.loading.tensors import FLOATS
from kvferry.engine.loading.weight_files import INDEX, PICKLED, SAFETENSORS, main_file, weight_files
from kvferry.engine.models.layers.attention import AttentionSpec
from kvferry.engine.models.layers.mlp import MlpSpec
from kvferry.engine.models.rotary import Rotary
from kvferry.engine.models.spec import ModelSpec, Names


def model_identity(resolved: ResolvedConfig) -> bytes:
    """Covers the weights, the config and any quantization. Not the dtype or the device: importing converts those."""
    source, settings = resolved.source, resolved.settings
    if settings.load_format == "dummy":
        weights = [f"dummy {settings.seed or 0}"]
    elif source.is_folder:
        weights = [file_digest(path) for path in (export_files(source) if source.export else weight_files(source))]
    else:
        weights = [f"commit {source.revision}", *_choice_of_file(source)]
    if resolved.quantization and _stores_codes(resolved):
        weights.append(f"stored as {resolved.quantization.text}")
    if settings.quantization == "fp8":
        weights.append("weights in fp8")
    elif settings.quantization:
        weights.append(f"weights in {settings.quantization}{', in groups' if resolved.platform.group_scales else ''}")
    weights += ["KV in u8"] if settings.kv_cache_dtype == "u8" else []
    return hashlib.sha256(f"({encode_spec(resolved.spec)}, {weights!r})".encode()).digest()


def _stores_codes(resolved: ResolvedConfig) -> bool:
    """A release could load floats that had a stray hf_quant_config.json beside them."""
    tensors = resolved.known_tensors()
    return not tensors or not set(tensors.dtypes.values()) <= set(FLOATS)


def encode_spec(spec: ModelSpec) -> str:
    attention, mlp = spec.layers[0]
    if not (isinstance(attention, AttentionSpec) and isinstance(mlp, MlpSpec) and _is_plain(spec, attention, mlp)):
        return f"Layered{_by_fields(spec)!r}"
    return _Record(
        "ModelSpec",
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        mlp_size=mlp.size,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        context=spec.context,
        windows=tuple(each.window for each in spec.attention),
        rotaries=tuple(each.rotary and _rotary(each.rotary) for each in spec.attention),
        activation=mlp.activation,
        norm_eps=spec.norm_eps,
        tied_head=spec.tied_head,
        names=_names(spec.names, attention, mlp),
        attention_scale=attention.scale,
        attention_cap=attention.soft_cap,
        logit_cap=spec.logit_cap,
        embedding_scale=spec.embedding_scale,
        embedding_size=spec.embedding_size,
        position_offset=spec.position_offset,
        layer_norm=spec.layer_norm,
        norm_offset=spec.norm_offset,
        norm_first=spec.norm_first,
        qkv_bias=attention.qkv_bias,
        output_bias=attention.output_bias,
        mlp_bias=mlp.bias,
        overflows_float16=spec.overflows_float16,
    ).text


def _is_plain(spec: ModelSpec, attention: AttentionSpec, mlp: MlpSpec) -> bool:
    """Whether the labels say all of it: attention and an MLP that are alike in every layer, and nothing more."""
    mixers = {replace(each, window=attention.window, rotary=attention.rotary) for each in spec.attention}
    alike = mixers == {attention} and {layer.feed_forward for layer in spec.layers} == {mlp}
    return alike and not spec.features


def _by_fields(value: Any) -> object:
    """Without the fields that have their defaults, so that a new field changes no identity."""
    if is_dataclass(value):
        own = ((field, getattr(value, field.name)) for field in fields(value) if field.compare)
        return _Record(
            type(value).__name__, **{field.name: _by_fields(each) for field, each in own if each != field.default}
        )
    return tuple(map(_by_fields, value)) if isinstance(value, tuple) else value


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


def _names(names: Names, attention: AttentionSpec, mlp: MlpSpec) -> _Record:
    return _Record(
        "Names",
        embedding=names.embedding,
        positions=names.positions,
        project_in=names.project_in,
        project_out=names.project_out,
        final_norm=names.final_norm,
        head=names.head,
        layer=names.layer,
        attention_norm=attention.norm,
        query=attention.q_proj,
        key=attention.k_proj,
        value=attention.v_proj,
        query_norm=attention.q_norm,
        key_norm=attention.k_norm,
        output=attention.o_proj,
        output_norm=attention.post_norm,
        mlp_norm=mlp.norm,
        gate=mlp.gate_proj,
        up=mlp.up_proj,
        down=mlp.down_proj,
        down_norm=mlp.post_norm,
        transposed=names.transposed,
    )


def _choice_of_file(source: ModelSource) -> list[str]:
    """A commit may hold several sets of weights. Alone, it stands for the first of them in this order."""
    names, main = source.names(), main_file(source)
    order = [name for whole in (SAFETENSORS[0], PICKLED[0]) for name in (whole + INDEX, whole) if name in names]
    return [] if order[:1] == [main] else [f"weights from {main}"]
