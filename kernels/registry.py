"""The back ends that there are, best first, and what each can do. It imports no device library, not even torch."""

import logging
import os
import pkgutil
import platform
import sys
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING, Literal, NamedTuple

from kvferry.kernels.compile_caches import compile_cache_variables
from kvferry.kernels.host import multiplies_bfloat16, processor
from kvferry.kernels.packing import Packing, Use

if TYPE_CHECKING:
    from kvferry.kernels.contract import Backend, Placement

DeviceName = Literal["auto", "cpu", "cuda", "neuron", "openvino"]
ENTRY_POINTS = "kvferry.backends"  # each names a `Candidate`, which ranks above the built-in ones
OPERATIONS = ("write", "copy", "swap", "prefill", "prefix_prefill", "decode")
# What only some models use. Each is the name of a conformance check.
FEATURES = {
    "experts": "routed experts",
    "delta_net": "gated delta nets",
    "multiply": "elementwise gates",
    "sinks": "attention sinks",
    "partial_rotary": "partial rotary positions",
    "value_norm": "normed values",
    "shared_kv": "layers that read another's KV",
    "lora": "LoRA adapters",
}
STATE_OPERATIONS = ("state_copy", "state_swap")  # the cache operations of a model with delta nets
HALVES = ("float16", "bfloat16")
FP8_NAME = "float8_e4m3fn"
FIRST_WITH_BFLOAT16 = (8, 0)
FIRST_WITH_FP8 = (8, 9)
XLA_CPU = "xla-cpu"  # the Neuron back end on XLA's CPU device
OPENVINO_BLOCK = 32  # tokens
PIP_INSTALL = "pip install -c constraints.txt"  # without the pins, pip may take a torch and Triton that we never tested

logger = logging.getLogger(__name__)


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int
    driver: str = ""


@dataclass(frozen=True)
class Needs:
    """What one rank of a model asks of a back end."""

    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 64
    block_size: int = 16
    dtype: str = "float32"
    kv_dtype: str = "float32"
    # The kinds of layer, as (windowed, soft-capped). Libraries compile a kernel for each.
    masks: tuple[tuple[bool, bool], ...] = ((False, False), (True, False), (False, True), (True, True))
    features: tuple[str, ...] = ()  # of `FEATURES`
    state: tuple[int, int, int, int, int] = (2, 4, 32, 48, 4)  # a `StateShape` without its layers
    other_heads: tuple[tuple[int, int, int], ...] = ()  # (heads, kv_heads, head_dim) of its other KV stores
    batch_invariant: bool = False  # a row's result must be the same bits in any batch
    packings: tuple[tuple[Use, Packing], ...] = ()  # of its packed matrices, each with the operation that reads it

    @property
    def each_shape(self) -> list["Needs"]:
        """One for each KV store. The self-test runs at each."""
        shapes = ((self.heads, self.kv_heads, self.head_dim), *self.other_heads)
        return [replace(self, heads=heads, kv_heads=kv, head_dim=dim, other_heads=()) for heads, kv, dim in shapes]

    @property
    def uses(self) -> tuple[str, ...]:
        """Its features, and `packed_linear`, `packed_experts` or `packed_embed`. Each is the name of a check."""
        return (*self.features, *sorted({f"packed_{use}" for use, _ in self.packings}))

    @property
    def feature_checks(self) -> tuple[str, ...]:
        return (*self.uses, *(STATE_OPERATIONS if "delta_net" in self.features else ()))


@dataclass(frozen=True)
class Option:
    """A speed-up that has its own self-test, and is left off if that fails."""

    name: str
    checks: tuple[str, ...]
    packages: tuple[str, ...] = ()
    oldest: tuple[int, int] = (0, 0)  # compute capability
    feature: str | None = None  # it is only for the models that have this among their `uses`
    requires: tuple[str, ...] = ()  # earlier options. Those that the model has no use for don't count.
    flags: tuple[str, ...] = ()  # that Linux must list for the processor
    switch: str = ""  # the environment variable that turns it off with 0

    def is_available(self) -> bool:
        has_flags = set(self.flags) <= set(processor()[1])
        return has_flags and all(map(installed, self.packages)) and os.environ.get(self.switch) != "0"

    def serves(self, needs: Needs) -> bool:
        if self == FP8_PRODUCTS:
            return needs.dtype in HALVES and any(packing.fp8_inputs for _, packing in needs.packings)
        return needs.batch_invariant if self == INVARIANT else self.feature in (None, *needs.uses)


@dataclass(frozen=True)
class Candidate:
    name: str
    device: str
    opener: str  # "module:function". It takes a `Placement`, and returns a `Backend`.
    packages: tuple[str, ...] = ()  # distributions
    install: str = ""  # the command that brings them
    options: tuple[Option, ...] = ()
    patience: float = 120  # seconds for one check, with any compiling, before it counts as hung
    machines: tuple[str, ...] = ()  # any, if empty
    oldest: tuple[int, int] = (0, 0)  # compute capability
    newest: tuple[int, int] = (99, 9)
    dtypes: tuple[str, ...] = (*HALVES, "float32")
    converts_kv: bool = True  # it reads a cache of another type than the queries'
    widens_bfloat16: bool = True  # it reads a bfloat16 cache on a processor that has no such instructions
    head_dims: Container[int] = range(1, 1 << 16)
    block_multiple: int = 16
    soft_cap: bool = True
    on_request: bool = False  # `auto` never takes it
    features: tuple[str, ...] = ()  # of `FEATURES`
    invariant: bool = False  # it is batch-invariant always, or with the option `INVARIANT`
    fp8_kv: bool = False
    packs: bool = False  # it keeps a quantized checkpoint's weights packed, in the ways that `keeps_packed` says

    def misfit(self, needs: Needs, gpu: Gpu | None) -> str | None:
        """Why it can't serve this model on this hardware, whatever is installed."""
        if self.machines and platform.machine().lower() not in self.machines:
            return f"it has no code for {platform.machine()} processors"
        if gpu and gpu.capability < self.oldest:
            return f"it needs compute capability {dotted(self.oldest)}, and this GPU has {dotted(gpu.capability)}"
        if gpu and gpu.capability > self.newest:
            return f"it stops at compute capability {dotted(self.newest)}, and this GPU has {dotted(gpu.capability)}"
        if needs.dtype not in self.dtypes:
            return f"it needs dtype {' or '.join(self.dtypes)}, not {needs.dtype}"
        if needs.kv_dtype == FP8_NAME and not self.fp8_kv:
            return "it has no fp8 KV cache"
        if needs.kv_dtype != needs.dtype and not self.converts_kv:
            return f"it needs kv_cache_dtype to be {needs.dtype} like dtype, not {needs.kv_dtype}"
        if needs.kv_dtype == "bfloat16" and not (self.widens_bfloat16 or multiplies_bfloat16()):
            return "it has no bfloat16 KV cache on this processor; set kv_cache_dtype to float16, float32 or u8"
        if lack := self.lack(needs.features):
            return lack
        if needs.batch_invariant and not self.invariant:
            return "it isn't batch-invariant, which batch_invariant asks for"
        if sizes := [each.head_dim for each in needs.each_shape if each.head_dim not in self.head_dims]:
            return f"it has no kernel for heads of size {sizes[0]}"
        if not self.soft_cap and any(capped for _, capped in needs.masks):
            return "it has no soft cap, which this model's attention uses"
        if needs.block_size % self.block_multiple:
            return f"it needs block_size to be a multiple of {self.block_multiple}, not {needs.block_size}"
        return None

    def lack(self, features: tuple[str, ...]) -> str | None:
        missing = [FEATURES[feature] for feature in features if feature not in self.features]
        return f"it can't run this model's {' or '.join(missing)}" if missing else None

    def open(self, placement: "Placement") -> "Backend":
        if self.device == "cuda":
            os.environ.update(compile_cache_variables())  # some libraries read them as they are imported
        backend: Backend = pkgutil.resolve_name(self.opener)(placement)
        backend.name = self.name
        return backend

    def absence(self) -> str | None:
        if missing := [package for package in self.packages if not installed(package)]:
            return f"{', '.join(missing)} is not installed ({self.install})"
        return None

    def options_for(self, gpu: Gpu | None) -> list[Option]:
        fitting = (option for option in self.options if not gpu or gpu.capability >= option.oldest)
        return [option for option in fitting if option.is_available()]


_CUDA_CHECK = "kvferry.kernels.cuda.checks:check_"
_ATTENTION_CHECKS = ("prefill", "prefix_prefill", "decode", "capture")

FUSED = Option("fused", ("rotate_and_cache", "linear", "activations", "norm", "draw"), ("triton",), (8, 0))
FUSED_EXPERTS = replace(FUSED, name="fused_experts", checks=("experts", f"{_CUDA_CHECK}routes"), feature="experts")
FUSED_DELTA_NET = replace(FUSED, name="fused_delta_net", checks=("delta_net",), feature="delta_net")
FUSED_RESIDUAL = replace(FUSED, name="fused_residual", checks=(f"{_CUDA_CHECK}residual",))
FUSED_TOP_P = replace(FUSED, name="fused_top_p", checks=("draw", f"{_CUDA_CHECK}top_p"))
FUSED_LORA = replace(FUSED, name="fused_lora", checks=(f"{_CUDA_CHECK}wide_lora",), feature="lora")
FUSED_PACKED = replace(FUSED, name="fused_packed", checks=(f"{_CUDA_CHECK}packed_tiles",), feature="packed_linear")
FUSED_PACKED_EXPERTS = replace(
    FUSED,
    name="fused_packed_experts",
    checks=(f"{_CUDA_CHECK}packed_routes",),
    feature="packed_experts",
    requires=(FUSED_EXPERTS.name,),
)
FP8_PRODUCTS = Option(
    "fp8_products",
    (*FUSED_PACKED.checks, *FUSED_PACKED_EXPERTS.checks),
    ("triton",),
    FIRST_WITH_FP8,
    requires=(FUSED_PACKED.name, FUSED_PACKED_EXPERTS.name),
)
_IN_LAYERS = (FUSED, FUSED_EXPERTS, FUSED_DELTA_NET, FUSED_LORA, FUSED_PACKED, FUSED_PACKED_EXPERTS, FP8_PRODUCTS)
_FUSIONS = (*_IN_LAYERS, FUSED_RESIDUAL, FUSED_TOP_P)
WORK_LISTS = Option("work_lists", (*_ATTENTION_CHECKS, f"{_CUDA_CHECK}work_lists"))
# The plain experts, delta net and LoRA read the batch on the host, so no graph can hold them.
GRAPHS = Option("graphs", ("capture",), requires=(FUSED_EXPERTS.name, FUSED_DELTA_NET.name, FUSED_LORA.name))
HEAD_GRAPHS = Option("head_graphs", (f"{_CUDA_CHECK}head_graphs",))
MIXED_GRAPHS = Option("mixed_graphs", (f"{_CUDA_CHECK}mixed_graphs",), requires=(GRAPHS.name, WORK_LISTS.name))
INVARIANT = Option(
    "batch_invariant",
    (*_ATTENTION_CHECKS, "linear", "activations", *MIXED_GRAPHS.checks, f"{_CUDA_CHECK}invariance"),
    requires=tuple(option.name for option in _FUSIONS if option != FP8_PRODUCTS),
)
AMX = Option(
    "amx",
    ("linear", "activations", "embed", "kvferry.kernels.conformance:check_quantized"),
    flags=("amx_tile", "amx_bf16", "amx_int8", "avx512bw", "avx512_vnni"),
    switch="KVFERRY_AMX",
)

_CUDA_EXTRA = f"{PIP_INSTALL} '.[cuda]'"
_ALL = tuple(FEATURES)
_STATIC = tuple(feature for feature in FEATURES if feature not in ("delta_net", "lora"))
_PLAIN = Candidate(
    "reference",
    "cuda",
    "kvferry.kernels.cuda.backend:with_reference",
    options=_FUSIONS,
    features=_ALL,
    fp8_kv=True,
    packs=True,
)
_LIBRARY = replace(
    _PLAIN,
    # Each is tested with those before it on, so one that fails can't take an earlier one with it.
    options=(*_IN_LAYERS, GRAPHS, FUSED_RESIDUAL, FUSED_TOP_P, HEAD_GRAPHS),
    dtypes=HALVES,
    converts_kv=False,
    fp8_kv=False,
    head_dims=range(8, 257, 8),
    features=tuple(feature for feature in FEATURES if feature != "sinks"),
)

BUILT_IN = (
    replace(
        _LIBRARY,
        name="flash-attn-4",
        opener="kvferry.kernels.cuda.attention.flash4:Flash4Attention.open_backend",
        packages=("flash-attn-4",),
        install=f"{PIP_INSTALL} '.[flash-attn]'",
        patience=300,
        oldest=(9, 0),
        newest=(11, 9),
    ),
    replace(
        _LIBRARY,
        name="flash-attn",
        opener="kvferry.kernels.cuda.attention.flash2:Flash2Attention.open_backend",
        packages=("flash-attn",),
        install=f"{PIP_INSTALL} --no-build-isolation flash-attn==2.8.3.post2",
        oldest=(8, 0),
        block_multiple=256,
    ),
    replace(
        _LIBRARY,
        name="flashinfer",
        opener="kvferry.kernels.cuda.attention.flashinfer:FlashInferAttention.open_backend",
        packages=("flashinfer-python",),
        install=f"{PIP_INSTALL} '.[flashinfer]'",
        patience=900,  # it runs nvcc
        oldest=(7, 5),
        head_dims=(64, 128, 256),
    ),
    replace(
        _PLAIN,
        name="triton",
        opener="kvferry.kernels.cuda.attention.triton:TritonAttention.open_backend",
        packages=("triton",),
        install=_CUDA_EXTRA,
        options=(*_LIBRARY.options, WORK_LISTS, MIXED_GRAPHS, INVARIANT),
        oldest=(8, 0),
        head_dims=range(1, 513),
        invariant=True,
    ),
    replace(
        _LIBRARY,
        name="xformers",
        opener="kvferry.kernels.cuda.attention.xformers:XformersAttention.open_backend",
        packages=("xformers",),
        install=_CUDA_EXTRA,
        options=_PLAIN.options,
        newest=(9, 0),
        dtypes=_PLAIN.dtypes,
        converts_kv=True,
        fp8_kv=True,
        soft_cap=False,
    ),
    _PLAIN,
    Candidate(
        "neuron",
        "neuron",
        "kvferry.kernels.neuron.runtime:open_neuron",
        packages=("torch-neuronx", "torch-xla"),
        install="get the Neuron SDK from AWS, as docs/neuron.md says",
        patience=3600,
        features=_STATIC,
    ),
    Candidate(
        XLA_CPU,
        "neuron",
        "kvferry.kernels.neuron.runtime:open_xla_cpu",
        packages=("torch-xla",),
        install="scripts/setup-xla makes an environment with it",
        on_request=True,
        features=_STATIC,
    ),
    Candidate(
        "openvino",
        "openvino",
        "kvferry.kernels.openvino.backend:open_backend",
        packages=("openvino",),
        install=f"{PIP_INSTALL} '.[openvino]'",
        widens_bfloat16=False,
        block_multiple=OPENVINO_BLOCK,
        features=("experts", "multiply", "sinks", "partial_rotary"),
        soft_cap=False,
    ),
    Candidate(
        "cpu",
        "cpu",
        "kvferry.kernels.cpu.backend:open_backend",
        packages=("llvmlite",),
        install=f"{PIP_INSTALL} llvmlite",
        machines=("x86_64", "amd64", "aarch64", "arm64"),
        options=(AMX,),
        packs=True,
        invariant=True,
        features=_ALL,
    ),
    Candidate(
        "reference", "cpu", "kvferry.kernels.reference.backend:open_backend", features=_ALL, fp8_kv=True, packs=True
    ),
)


def candidates() -> list[Candidate]:
    return [*_plugins(tuple(sys.path)), *BUILT_IN]


def devices_of(name: str) -> set[str]:
    """Where a back end of this name can run."""
    return {each.device for each in candidates() if name in ("auto", each.name)}


def ranks_are_threads(name: str) -> bool:
    """XLA's CPU devices can sum only within a process."""
    return name == XLA_CPU


def installed(package: str) -> str | None:
    """Its version."""
    return _version(package, tuple(sys.path))


def dotted(capability: tuple[int, int]) -> str:
    return "{}.{}".format(*capability)


@cache
def _version(package: str, _path: tuple[str, ...]) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@cache
def _plugins(_path: tuple[str, ...]) -> list[Candidate]:
    found = []
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            if not isinstance(candidate := entry.load(), Candidate):
                raise TypeError(f"{entry.value} is not a Candidate")
            found.append(candidate)
        except Exception as error:  # someone else's package must not keep the built-in ones from serving
            logger.warning("The back end '%s' can't be registered: %r", entry.name, error)
    return found
