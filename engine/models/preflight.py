"""Checks a checkpoint against its config before any weight is read or downloaded."""

from kvferry.engine.models.blueprint import Blueprint
from kvferry.engine.models.exports import check_export
from kvferry.engine.models.weight_files import stored_tensors


def check_checkpoint(blueprint: Blueprint) -> None:
    if blueprint.settings.load_format == "dummy":
        return
    if blueprint.source.export:
        check_export(blueprint.source)
    elif tensors := stored_tensors(blueprint.source, blueprint.spec):
        tensors.fit(blueprint.spec, blueprint.source.model)
