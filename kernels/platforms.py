"""Settles `device` and `attention_backend` into a platform."""

from collections.abc import Callable

from kvferry.kernels.cuda.platform import CUDA
from kvferry.kernels.neuron.platform import NEURON, NEURON_ON_CPU
from kvferry.kernels.openvino.platform import OPENVINO
from kvferry.kernels.platform import Platform
from kvferry.kernels.registry import XLA_CPU, devices_of

CPU = Platform("cpu", host_threads=True, tests_every_mask=True, quantizes=True)
PLATFORMS = {each.name: each for each in (CPU, CUDA, NEURON, OPENVINO)}


def is_here(platform: Platform) -> bool:
    return not platform.warns() and platform.is_usable()


def choose_platform(device: str, backend: str, is_available: Callable[[Platform], bool] = is_here) -> Platform:
    """`auto` takes the back end's only device, or else the first accelerator that is available, or else the CPU."""
    possible = devices_of(backend)
    if device == "auto" and len(possible) == 1:
        device = possible.pop()
    elif device == "auto":
        device = next((each for each in (CUDA, NEURON) if each.name in possible and is_available(each)), CPU).name
    return NEURON_ON_CPU if (device, backend) == (NEURON.name, XLA_CPU) else PLATFORMS.get(device, Platform(device))
