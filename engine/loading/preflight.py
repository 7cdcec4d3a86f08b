"""Checks a checkpoint against its config before any weight is read or downloaded."""

from kvferry.engine.loading.exports import check_export
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.loading.weight_files import stored_tensors


def check_checkpoint(resolved: ResolvedConfig) -> None:
    if resolved.settings.load_format == "dummy":
        return
    if resolved.source.export:
        check_export(resolved.source)
    elif tensors := stored_tensors(resolved.source, resolved.spec):
        tensors.fit(resolved.spec, resolved.source.model)
