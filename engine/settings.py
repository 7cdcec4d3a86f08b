"""The engine's settings. One model gives `LLM`'s keywords, the command line's flags and the YAML keys."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic.functional_serializers import PlainSerializer
from pydantic.functional_validators import AfterValidator, BeforeValidator, WrapValidator

from kvferry.engine.errors import ConfigError, explain, suggestion
from kvferry.engine.sizes import GIB, Size, Tokens
from kvferry.kernels.registry import DeviceName, candidates, ranks_are_threads

Precision = Literal["auto", "bfloat16", "float16", "float32"]
Rounding = Literal["fp8", "int8", "int4"]
StoredMethod = Literal[
    "awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq", "moe_wna16", "compressed-tensors",
    "modelopt", "modelopt_fp4", "modelopt_mixed", "mxfp4", "gpt_oss_mxfp4",
]  # fmt: skip
DTYPE_ALIASES = {"half": "float16", "float": "float32"}
DTYPE_ALIASES |= dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "fp8_per_token_head"), "fp8")
GENERATION_CONFIGS = ("auto", "none", "vllm")
MOST_DRAFTS = 32
MTP_DRAFTS = 3  # by default
METHOD_KEYS = {
    "draft_model": ("model", "revision", "quantization"),
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
}
LOOKUP = range(2, 9)  # the lengths of match that the n-gram proposer looks for
AUTO_RANKS = 0  # `tensor_parallel_size: auto`, until the devices are known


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


def read_object(given: Any) -> Any:
    """A flag gives a mapping as JSON text."""
    try:
        return json.loads(given) if isinstance(given, str) else given
    except ValueError as error:
        raise ValueError(f"It is not valid JSON ({error}). Write it like '{{\"key\": 1}}', quotes included") from None


def _settled_path(given: str) -> str:
    """A folder's absolute path: a replica has another working folder, and may have another home."""
    path = Path(given).expanduser()
    return str(path.absolute()) if given not in GENERATION_CONFIGS and path.is_dir() else given


def read_ranks(given: Any, check: Callable[[Any], int]) -> int:
    return AUTO_RANKS if given == "auto" else check(given)


def _write_ranks(ranks: int) -> int | str:
    return "auto" if ranks == AUTO_RANKS else ranks


NameOrFolder = Annotated[str, Field(min_length=1), AfterValidator(_settled_path)]


class SpeculativeConfig(Settings):
    method: Literal["ngram", "draft_model", "mtp"] = "ngram"
    """Where drafts come from. Default: `draft_model` if there is a `model`."""
    model: NameOrFolder | None = None
    """The draft model: a Hugging Face name or a folder."""
    revision: str | None = None
    """A branch, tag or commit of the draft model."""
    quantization: Literal[Rounding, StoredMethod] | None = None
    """As the engine's setting, for the draft model."""
    num_speculative_tokens: int = Field(ge=1, le=MOST_DRAFTS)
    prompt_lookup_min: int | None = Field(default=None, ge=1)
    """The fewest last tokens that must have occurred before. Default: 2."""
    prompt_lookup_max: int | None = Field(default=None, ge=1, le=64)
    """The most that are looked for. Default: 8."""

    @property
    def lookup(self) -> range:
        shortest = self.prompt_lookup_min or min(LOOKUP.start, self.prompt_lookup_max or LOOKUP.start)
        return range(shortest, (self.prompt_lookup_max or max(shortest, LOOKUP[-1])) + 1)

    @model_validator(mode="before")
    @classmethod
    def _name_method(cls, given: Any) -> Any:
        """In vLLM's older spellings, the model is `ngram`, and each family has its own name for `mtp`."""
        if not isinstance(given, dict):
            return given
        if given.get("model") in ("ngram", "[ngram]"):
            given = {"method": "ngram"} | given | {"model": None}
        method = given.get("method") or ("draft_model" if given.get("model") else "ngram")
        if method == "mtp" or str(method).endswith("_mtp"):
            return {"num_speculative_tokens": MTP_DRAFTS} | given | {"method": "mtp"}
        return given | {"method": method}

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.method == "draft_model" and not self.model:
            raise ValueError("The method draft_model needs a model. Give a Hugging Face name or a folder")
        for method, keys in METHOD_KEYS.items():
            if method != self.method and (key := next((each for each in keys if getattr(self, each)), None)):
                raise ValueError(f"{key} is for the method {method}, not {self.method}. Remove it")
        return self

    @model_validator(mode="after")
    def _check_lookup(self) -> Self:
        if not self.lookup:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max. Lower it")
        return self


class EngineSettings(Settings):
    device: DeviceName = "auto"
    """Where the model runs. `auto` takes a GPU if there is one, or else a NeuronCore, or else the CPU."""
    dtype: Precision = "auto"
    """The weights' type; `half` and `float` work too. `auto` keeps the checkpoint's, if the GPU has it."""
    max_model_len: Annotated[int, Field(ge=2), Tokens] | None = None
    """Most tokens in a prompt and its reply. Default: the model's context, or less if the KV cache is smaller."""
    max_num_seqs: int = Field(default=256, ge=1)
    """Most sequences in a step. Default on a GPU: by its memory."""
    max_num_batched_tokens: Annotated[int, Field(ge=1), Tokens] = 512
    """Most tokens in a step. Longer prompts are computed in chunks. Default on a GPU: by its memory."""
    enable_chunked_prefill: bool = True
    """Always on."""
    block_size: int = Field(default=16, ge=16, multiple_of=16)
    """Tokens in a KV block. Default on OpenVINO: 32."""
    tensor_parallel_size: Annotated[int, Field(ge=1), WrapValidator(read_ranks), PlainSerializer(_write_ranks)] = 1
    """How many ranks share the model. `auto` takes the fewest GPUs that hold the weights and a useful cache."""
    enable_prefix_caching: bool = True
    """Reuse the KV of prompts' common beginnings."""
    kv_cache_size: Size | None = None
    """KV memory of each rank. Default: 4GiB on a CPU, and what `gpu_memory_utilization` leaves on a GPU."""
    num_kv_blocks: int | None = Field(default=None, ge=1)
    """The KV cache's size in blocks, in place of `kv_cache_size`."""
    num_state_slots: int | None = Field(default=None, ge=1)
    """For a model with recurrent layers: the slots for its running sequences' state and for snapshots of prefixes.
    Default: up to half of the KV cache's memory."""
    swap_space: Size = 4 * GIB
    """Host memory of each rank for preempted sequences. Those that don't fit are recomputed."""
    gpu_memory_utilization: float = Field(default=0.9, gt=0, le=1)
    """The share of each GPU's or NeuronCore's memory for weights, activations and KV."""
    kv_cache_dtype: Literal[Precision, "fp8", "u8"] = "auto"
    """The type of cached keys and values. `auto` follows `dtype`. `fp8` is for CUDA, and `u8` for the CPU and
    OpenVINO."""
    quantization: Literal[Rounding, StoredMethod] | None = None
    """Rounds 16-bit weights as they load: `fp8` on a GPU or the CPU, `int8` on the CPU or OpenVINO, `int4` on the CPU.
    A quantized checkpoint needs no setting. vLLM's name for its method, such as `awq`, is accepted."""
    attention_backend: str = "auto"
    """`flash-attn-4`, `flash-attn`, `flashinfer`, `triton` or `xformers` on a GPU, `cpu` (the fast path), or
    `reference` (plain PyTorch). `auto` takes the first of these that fits and passes its self-test.
    `xla-cpu` runs the Neuron back end on XLA's CPU device."""
    enforce_eager: bool = False
    """Call each operation from Python, not a recorded step, and overlap no steps. For debugging."""
    batch_invariant: bool = False
    """Demand a request's logits to be the same bits in any batch. A GPU then uses kernels whose sums have a fixed
    order. The CPU fast path always does, and other back ends are refused."""
    speculative_tokens: int = Field(default=0, ge=0, le=MOST_DRAFTS)
    """Most draft tokens of a sequence in a step, found by looking its last ones up in its own text. Try 8."""
    speculative_config: Annotated[SpeculativeConfig, BeforeValidator(read_object)] | None = None
    """Speculation in vLLM's form, by the method `ngram`, `draft_model` or `mtp`. For example:
    {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "num_speculative_tokens": 6}."""
    enable_lora: bool = False
    """Let requests choose LoRA adapters. A server that has `lora_modules` turns it on."""
    max_loras: int = Field(default=8, ge=1, le=1024)
    """Most adapters in a step. Each has a slot beside the weights, and requests for others wait for one."""
    max_lora_rank: int = Field(default=16, ge=1, le=512)
    """The highest rank of an adapter, which sizes the slots."""
    max_cpu_loras: int | None = Field(default=None, ge=1)
    """How many of the most used adapters each rank keeps in host memory. Default: twice `max_loras`."""
    threads: int | None = Field(default=None, ge=1)
    """CPU threads of each rank. Default: the usable cores, shared among the ranks."""
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    """`safetensors` refuses pickled weights. `dummy` makes random weights, and downloads none."""
    generation_config: NameOrFolder = "auto"
    """`auto` takes sampling defaults from the model's generation_config.json. `none`, or `vllm`, ignores them.
    A folder has the file to use instead."""
    hf_overrides: Annotated[dict[str, Any], BeforeValidator(read_object)] = Field(default_factory=dict)
    """Keys that replace those of the model's config.json."""
    tokenizer: NameOrFolder | None = None
    """A Hugging Face name or a folder, in place of the model's own tokenizer."""
    trust_remote_code: bool = False
    """Accepted, and without effect: no code of a checkpoint is ever run."""
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    """Seeds dummy weights, and the requests that bring no seed."""

    @property
    def weight_bits(self) -> int | None:
        return {"int8": 8, "int4": 4}.get(self.quantization or "")

    @property
    def in_one_process(self) -> bool:
        return self.tensor_parallel_size == 1 or ranks_are_threads(self.attention_backend)

    @model_validator(mode="before")
    @classmethod
    def _count_drafts(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not given.get("speculative_config"):
            return given
        try:
            count = SpeculativeConfig.parse(read_object(given["speculative_config"])).num_speculative_tokens
        except ValueError as error:
            raise ValueError(f"speculative_config: {error}") from None
        if str(given.get("speculative_tokens", count)) != str(count):
            raise ValueError("speculative_tokens and speculative_config disagree. Set only one")
        return given | {"speculative_tokens": count}

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _fit_by_default(cls, given: Any) -> Any:
        return None if given in ("auto", "-1", -1) else given  # vLLM's ways to ask for our default

    @field_validator("enable_chunked_prefill")
    @classmethod
    def _always_chunk(cls, given: bool) -> bool:
        if not given:
            raise ValueError("It can't be turned off. For fewer chunks, raise max_num_batched_tokens")
        return given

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
