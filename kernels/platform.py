"""What the engine has to know of a kind of device. Importing a platform does not import torch."""

from dataclasses import dataclass
from typing import NamedTuple

from kvferry.kernels.host import usable_memory
from kvferry.kernels.registry import Gpu


class DeviceMissing(RuntimeError):
    """The settings ask for hardware that isn't here."""


class StepLimits(NamedTuple):
    max_num_batched_tokens: int
    max_num_seqs: int


class Wants(NamedTuple):
    """What a model and its settings ask of a device."""

    model: str
    ranks: int
    block_size: int
    dtype: str
    kv_cache_dtype: str
    quantization: str | None
    enforce_eager: bool
    dummy_weights: bool
    is_export: bool  # a graph that optimum-intel has made
    soft_cap: bool
    overflows_float16: bool
    features: tuple[str, ...] = ()  # of the registry's `FEATURES`
    attention_backend: str = "auto"


@dataclass(frozen=True)
class Platform:
    """The defaults are those of a device that works in the host's memory."""

    name: str
    ray_resource: str | None = None  # each rank takes one, and has its memory
    is_gpu: bool = False
    default_kv_bytes: int = 4 << 30  # in the host's memory
    block_size: int = 16
    host_threads: bool = False  # its kernels run on our own threads, so ranks share out the cores
    tests_every_mask: bool = False  # one kernel serves every kind of layer, so models of one shape share a self-test
    even_shards: bool = False  # all ranks run one graph
    holds_scores: bool = False  # attention has a layer's float32 scores and weights in memory whole
    compiled_only: bool = False
    traces_model: bool = False  # it runs the model as one graph, which is traced once and kept on disk
    quantizes: bool = False
    fp8_kv: bool = False
    group_scales: bool = True  # quantized weights have a scale for each group of inputs, not one for each output

    @property
    def in_host_memory(self) -> bool:
        return self.ray_resource is None

    def is_usable(self) -> bool:
        """Whether `device: auto` may take it on this host."""
        return True

    def warns(self) -> bool:
        """For `device: auto`: log it if this host has such hardware that can't be used, and say whether it has."""
        return False

    def absence(self) -> str | None:
        """Why its back ends can't be tried here, if that can be told without torch."""
        return None

    def require(self, count: int, ranks: int) -> None:
        """Raise `DeviceMissing` unless this host has `count` devices, for a replica of this many ranks."""

    def gpu(self, index: int) -> Gpu | None:
        return None

    def memory(self, index: int, local_ranks: int) -> int:
        """The bytes that one rank may count on."""
        return usable_memory() // local_ranks

    def step_limits(self, memory: int) -> StepLimits | None:
        """What suits a device with this much memory, where the settings' own defaults don't."""
        return None

    def kv_cache_dtype(self, wants: Wants) -> str:
        """The type that `kv_cache_dtype: auto` stands for."""
        return "auto"

    def refusal(self, wants: Wants) -> str | None:
        """Why it can't serve this model with these settings, with the remedy."""
        if wants.enforce_eager and self.compiled_only:
            return f"device '{self.name}' runs only compiled graphs. Leave enforce_eager off."
        if wants.is_export and not self.traces_model:
            return (
                f"'{wants.model}' is an OpenVINO export, which device '{self.name}' can't run. "
                "Set device to openvino, or use the original checkpoint."
            )
        # The CPU's reference has an FP8 cache, but is too slow to be taken unasked.
        if wants.kv_cache_dtype == "fp8" and not self.fp8_kv and wants.attention_backend in ("auto", self.name):
            other = "Set it to u8" if self.quantizes else "Remove it"
            return f"kv_cache_dtype 'fp8' doesn't run on device '{self.name}'. {other}, or set device to cuda."
        key, value = ("quantization", wants.quantization) if wants.quantization else ("kv_cache_dtype", "u8")
        if not self.quantizes and (wants.quantization or wants.kv_cache_dtype == "u8"):
            return f"{key} '{value}' doesn't run on device '{self.name}'. Remove it, or set device to cpu."
        return None
