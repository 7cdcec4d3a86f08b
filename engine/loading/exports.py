"""Checks a folder that optimum-intel has exported, without loading OpenVINO."""

from pathlib import Path
from xml.etree import ElementTree

from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.source import ModelSource

COMMAND = "optimum-cli export openvino --model MODEL --task text-generation-with-past --weight-format fp16 FOLDER"


def export_files(source: ModelSource) -> list[Path]:
    """The graph and its weights."""
    assert source.export
    if not (weights := source.export.with_suffix(".bin")).is_file():
        raise bad_export(source, f"it lacks {weights.name}")
    return [source.export, weights]


def check_export(source: ModelSource) -> None:
    graph, weights = export_files(source)
    try:
        root = ElementTree.parse(graph).getroot()
        end = max((int(data.get("offset", 0)) + int(data.get("size", 0)) for data in root.iter("data")), default=0)
    except (ElementTree.ParseError, OSError, ValueError) as error:
        raise bad_export(source, f"{graph.name} is unreadable ({error})") from None
    if (size := weights.stat().st_size) < end:
        raise bad_export(source, f"{weights.name} has {size:,} of its {end:,} bytes")
    layers = list(root.iter("layer"))
    if not any(layer.get("type") == "ReadValue" for layer in layers):
        if any(layer.get("name", "").startswith("past_key_values") for layer in layers):
            raise bad_export(source, "it was made with --disable-stateful, so its attention can't be paged")
        raise bad_export(source, "it has no KV inputs, as happens with --task text-generation")


def bad_export(source: ModelSource, reason: str) -> ConfigError:
    return ConfigError(f"The OpenVINO export '{source.model}' can't be served: {reason}. Export it again: {COMMAND}")
