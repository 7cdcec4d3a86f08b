"""Rewires a model that optimum-intel has exported, so that it has the inputs and outputs of a traced one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvferry.kernels.openvino.compiled import core
from kvferry.kernels.openvino.library import Model, Node, integers, ops, ov, transformations
from kvferry.kernels.openvino.paging import Inputs
from kvferry.kernels.operands import AttentionLayer

OUR_NAMES = {
    "input_ids": "token_ids",
    "position_ids": "positions",
    "past_lens": "cached",
    "subsequence_begins": "starts",
    "max_context_len": "longest",
}


class UnfitExport(ValueError):
    """The graph isn't the decoder that its config describes."""


def read_export(path: Path, layers: Sequence[AttentionLayer]) -> Model:
    """An export's layers all share one block table. Here each gets its group's, so windows free their blocks."""
    try:
        model = core().read_model(path)
        transformations.paged_attention_transformation(model)
    except RuntimeError as error:
        raise UnfitExport(f"OpenVINO can't page its attention ({str(error).strip().splitlines()[-1]})") from None
    inputs = Inputs()
    attentions = [node for node in model.get_ordered_ops() if node.get_type_name() == "PagedAttentionExtension"]
    if len(attentions) != len(layers):
        raise UnfitExport(f"its graph has {len(attentions)} attention layers, and its config.json {len(layers)}")
    for node, layer in zip(attentions, layers, strict=True):
        queries, keys, values, *_ = node.input_values()
        _redirect(node.output(0), inputs.attend(queries, keys, values, layer))
    for old in model.get_parameters():
        if name := OUR_NAMES.get(old.friendly_name):
            new = inputs.get(name, shape=() if name == "longest" else (-1,))
            _redirect(old.output(0), ops.convert(new, old.get_element_type()).output(0))

    logits = model.get_results()[0].input_value(0)
    head = _last_product(logits)
    width = head.input_value(0).partial_shape[-1].get_length()
    hidden = ops.reshape(head.input_value(0), integers(-1, width), False)
    rows = ops.unsqueeze(inputs.get("rows", ov.Type.f32, (-1, width)), integers(1))
    head.input(0).replace_source_output(rows.output(0))
    try:
        return ov.Model([hidden, ops.reshape(logits, integers(0, -1), True)], list(inputs.parameters.values()))
    except RuntimeError:
        raise UnfitExport("it has inputs besides tokens, positions and KV") from None


def _redirect(old: Node, new: Node) -> None:
    for reader in old.get_target_inputs():
        reader.replace_source_output(new)


def _last_product(logits: Node) -> Any:
    """A soft cap or a bias may follow the head."""
    node = logits.get_node()
    while node.get_type_name() != "MatMul":
        varying = [each for each in node.input_values() if each.partial_shape.is_dynamic]
        if not varying:
            raise UnfitExport("its logits don't come from a matrix product")
        node = varying[0].get_node()
    return node
