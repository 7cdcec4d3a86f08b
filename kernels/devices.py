"""Opens the back end that is chosen for a device."""

from kvferry.kernels.collective import ALONE, Rendezvous
from kvferry.kernels.contract import Backend, Placement
from kvferry.kernels.platforms import choose_platform
from kvferry.kernels.registry import Needs
from kvferry.kernels.selection import choose

__all__ = ["Placement", "open_backend"]

ANY_MODEL = Needs()


def open_backend(
    device: str, name: str = "auto", threads: int | None = None, group: Rendezvous = ALONE, needs: Needs = ANY_MODEL
) -> Backend:
    """The best back end that passes its self-test at this shape. Raises `NoBackend` or `DeviceMissing`."""
    platform = choose_platform(device, name)
    platform.require(group.gpu + 1, group.size)
    candidate, options = choose(device, name, needs, platform.gpu(group.gpu), group.gpu)
    return candidate.open(Placement(threads, group, options))
