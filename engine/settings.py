"""The engine's settings. One model gives `LLM`'s keywords, the command line's flags and the YAML keys."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from kvferry.engine.errors import ConfigError, explain, suggestion
from kvferry.engine.sizes import GIB, Size
from kvferry.kernels.registry import DeviceName, candidates, ranks_are_threads

Precision = Literal["auto", "bfloat16", "float16", "float32"]
DTYPE_ALIASES = {"half": "float16", "float": "float32"}


class Settings(BaseModel):
    """Settings in which a mistyped key is an error that suggests the nearest."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if given is None:  # a YAML section whose lines are all commented out
            return {}
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"There is no setting '{key}'. {suggestion(str(key), cls.model_fields)}")
        return given

    @classmethod
    def parse(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise ConfigError(explain(error.errors())) from None


class EngineSettings(Settings):
    device: DeviceName = "auto"
    """Where the model runs. `auto` takes a GPU if there is one, or else a NeuronCore, or else the CPU."""
    dtype: Precision = "auto"
    """The weights' type; `half` and `float` work too. `auto` keeps the checkpoint's, if the GPU has it."""
    max_model_len: int | None = Field(default=None, ge=2)
    """Most tokens in a prompt and its reply. Default: the model's context, or less if the KV cache is smaller."""
    max_num_seqs: int = Field(default=256, ge=1)
    """Most sequences in a step."""
    max_num_batched_tokens: int = Field(default=512, ge=1)
    """Most tokens in a step. Longer prompts are computed in chunks."""
    block_size: int = Field(default=16, ge=16, multiple_of=16)
    """Tokens in a KV block. Default on OpenVINO: 32."""
    tensor_parallel_size: int = Field(default=1, ge=1)
    """How many ranks share the model."""
    enable_prefix_caching: bool = True
    """Reuse the KV of prompts' common beginnings."""
    kv_cache_size: Size | None = None
    """KV memory of each rank. Default: 4GiB on a CPU, and what `gpu_memory_utilization` leaves on a GPU."""
    num_kv_blocks: int | None = Field(default=None, ge=1)
    """The KV cache's size in blocks, in place of `kv_cache_size`."""
    swap_space: Size = 4 * GIB
    """Host memory of each rank for preempted sequences. Those that don't fit are recomputed."""
    gpu_memory_utilization: float = Field(default=0.9, gt=0, le=1)
    """The share of each GPU's or NeuronCore's memory for weights, activations and KV."""
    kv_cache_dtype: Literal[Precision, "u8"] = "auto"
    """The type of cached keys and values. `auto` follows `dtype`. `u8` is for the CPU and OpenVINO."""
    quantization: Literal["int8", "int4"] | None = None
    """Rounds the weights as they load: `int8` on the CPU or OpenVINO, `int4` on the CPU."""
    attention_backend: str = "auto"
    """`flash-attn-4`, `flash-attn`, `flashinfer`, `triton` or `xformers` on a GPU, `cpu` (the fast path), or
    `reference` (plain PyTorch). `auto` takes the first of these that fits and passes its self-test.
    `xla-cpu` runs the Neuron back end on XLA's CPU device."""
    enforce_eager: bool = False
    """Call each operation from Python, not a recorded step, and overlap no steps. For debugging."""
    speculative_tokens: int = Field(default=0, ge=0, le=32)
    """Most draft tokens of a sequence in a step, found by looking its last ones up in its own text. Try 8."""
    threads: int | None = Field(default=None, ge=1)
    """CPU threads of each rank. Default: the usable cores, shared among the ranks."""
    load_format: Literal["auto", "dummy"] = "auto"
    """`dummy` makes random weights, and downloads none."""
    generation_config: Literal["auto", "none", "vllm"] = "auto"
    """`auto` takes sampling defaults from the model's generation_config.json. `none`, or `vllm`, ignores them."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    """Seeds dummy weights, and the requests that bring no seed."""

    @property
    def weight_bits(self) -> int | None:
        return int(self.quantization.removeprefix("int")) if self.quantization else None

    @property
    def in_one_process(self) -> bool:
        return self.tensor_parallel_size == 1 or ranks_are_threads(self.attention_backend)

    @field_validator("dtype", "kv_cache_dtype", mode="before")
    @classmethod
    def _spell_dtype(cls, dtype: object) -> str:
        name = str(dtype).removeprefix("torch.")
        return DTYPE_ALIASES.get(name, name)

    @field_validator("attention_backend")
    @classmethod
    def _know_backend(cls, given: str) -> str:
        name = given.lower().replace("_", "-").replace("triton-attn", "triton")  # as vLLM spells them
        if name not in (known := {"auto", *(candidate.name for candidate in candidates())}):
            raise ValueError(f"There is no back end '{given}'. {suggestion(name, known)}")
        return name

    @model_validator(mode="after")
    def _one_cache_size(self) -> Self:
        if self.kv_cache_size is not None and self.num_kv_blocks is not None:
            raise ValueError("kv_cache_size and num_kv_blocks both size the KV cache. Set only one")
        return self
