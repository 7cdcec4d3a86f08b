"""The `args` of a Serve application: one model, its pools of replicas, and their shared cache."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from kvferry.engine.cache.manager import Transfers
from kvferry.engine.errors import suggestion
from kvferry.engine.request import Pooling
from kvferry.engine.settings import EngineSettings, Settings, read_object
from kvferry.engine.sizes import Size
from kvferry.engine.text.tools import FormatName, ReasoningName

Role = Literal["both", "prefill", "decode"]
LogForm = Literal["text", "json", "none"]
STAGES: tuple[Role, ...] = ("prefill", "decode")
# A stream must be able to move to any pool.
SAME_IN_EVERY_POOL: tuple[str, ...] = ("revision", "max_model_len", "generation_config", "hf_overrides", "tokenizer")
SAME_IN_EVERY_POOL += ("enable_lora", "max_lora_rank")
# vLLM's names of parsers, where they differ from those of our formats.
PARSER_NAMES = {
    "tool_call_format": {
        **dict.fromkeys(("qwen", "qwen25", "granite4"), "hermes"),
        **dict.fromkeys(("qwen3_coder", "qwen3_xml"), "qwen_xml"),
        **dict.fromkeys(("llama3_json", "llama4_json"), "llama3"),
        **dict.fromkeys(("glm45", "glm47"), "glm"),
        "openai": "harmony",
    },
    "reasoning_format": {
        **dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "olmo3"), "think"),
        "openai_gptoss": "harmony",
    },
}
CACHE_SIZES = {"kv_cache_size", "num_kv_blocks"}  # either way of sizing replaces the other
LONGEST_ADAPTER_NAME = 256
AdapterName = Annotated[str, Field(min_length=1, max_length=LONGEST_ADAPTER_NAME)]


class LoraModule(Settings):
    name: AdapterName
    """What requests give as their `model`."""
    path: str = Field(min_length=1)
    """A PEFT folder or a Hugging Face name."""
    base_model_name: str | None = None
    """Accepted, and without effect."""


class PoolSettings(Settings):
    role: Role = "both"
    """A `prefill` pool hands each request, with its blocks, to a pool that decodes."""
    min_replicas: int = Field(default=1, ge=0)
    max_replicas: int = Field(default=1, ge=1)
    """Default: `min_replicas`, or 1."""
    target_queue_depth: float = Field(default=4, gt=0)
    """Waiting requests for each replica at which the pool grows, and overflow pools start to help."""
    upscale_delay_s: float = Field(default=10, ge=0)
    downscale_delay_s: float = Field(default=300, ge=0)
    weight: float = Field(default=1, gt=0)
    """How many requests a replica takes for each one that a replica of weight 1 takes."""
    overflow: bool = False
    """Use this pool only when the others are full or down."""
    num_cpus: float = Field(default=0, ge=0)
    """CPUs that each rank reserves in Ray."""
    resources: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    """Custom Ray resources that each rank reserves, which ties the pool to the nodes that have them."""
    step_timeout_s: float = Field(default=300, gt=0)
    """A replica whose step takes longer is replaced."""
    engine: EngineSettings = EngineSettings()
    """The application's engine settings, with those written among this pool's keys."""

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(
                f"min_replicas ({self.min_replicas}) is above max_replicas ({self.max_replicas}). Lower it"
            )
        return self

    def does(self, stage: Role) -> bool:
        return self.role in ("both", stage)


class CacheSettings(Settings):
    host_size: Size = 0
    """Host memory of each node for evicted blocks. It is allocated as needed."""
    disk_dir: str | None = None
    """A folder on each node for evicted blocks. It outlasts a restart."""
    disk_size: Size = 0
    """The most that this model keeps in `disk_dir`."""
    linger_s: float | None = Field(default=None, ge=5)
    """How long a node's tiers outlive its last replica. Default: for ever, which keeps an autoscaler off the node."""
    transfers: Transfers = "auto"
    """Whether to copy a prefix that lies elsewhere. `auto` does when that is quicker than computing it."""

    @model_validator(mode="after")
    def _check_disk(self) -> Self:
        if bool(self.disk_dir) != bool(self.disk_size):
            raise ValueError("The disk tier needs both disk_dir and disk_size. Set both, or neither")
        return self

    @property
    def has_tiers(self) -> bool:
        return bool(self.host_size or self.disk_dir)


class LimitSettings(Settings):
    max_body_size: Size = 16 << 20
    """Of an HTTP body or a gRPC message."""
    max_json_depth: int = Field(default=64, ge=8, le=200)
    max_json_containers: int = Field(default=200_000, ge=1)
    """Objects and arrays in a body."""
    max_json_members: int = Field(default=200_000, ge=1)
    """Keys of all the objects in a body."""
    max_json_values: int = Field(default=3_000_000, ge=1)
    """Values in a body, such as token ids."""
    max_list_items: int = Field(default=100_000, ge=1)
    """Items of all the lists in a body together, but for prompts and their token ids."""
    max_messages: int = Field(default=10_000, ge=1)
    """Messages or input items in a conversation."""
    max_tools: int = Field(default=2048, ge=0)
    max_prompts: int = Field(default=2048, ge=1)
    """Prompts or embedding inputs in a request."""
    max_n: int = Field(default=128, ge=1)
    max_choices: int = Field(default=4096, ge=1)
    """Prompts times `n`."""
    max_stop_strings: int = Field(default=64, ge=0)
    max_stop_length: int = Field(default=1024, ge=1)
    """Characters in a stop string."""
    max_stop_token_ids: int = Field(default=1024, ge=0)
    max_logit_bias: int = Field(default=1024, ge=0)
    """Entries in `logit_bias`."""
    max_bad_words: int = Field(default=1024, ge=0)
    """Words in `bad_words`. Each may be as long as a stop string."""
    max_logprobs: int = Field(default=20, ge=0)
    """Alternatives at each position."""
    max_schema_size: Size = 256 << 10
    """Of a request's schemas, regular expression or choices, as JSON."""
    max_queue: int = Field(default=4096, ge=1)
    """Prompts at each ingress that have had no token yet. Past it, requests get a 429."""
    max_pending_size: Size = 256 << 20
    """Of the request bodies that each ingress holds at once. Past it, large requests get a 429."""
    max_unread_tokens: int = Field(default=32_768, ge=1)
    """Events, of about a token each, kept for a client that reads too slowly. Past it, its request is ended."""
    response_store_size: Size = 256 << 20
    """Of the responses that the Responses API keeps. Past it, the least recently used go. 0 keeps none."""
    response_store_s: float = Field(default=3600, gt=0)
    """How long a stored response is kept after it was last written or used."""
    journal_size: Size = 256 << 20
    """Of the journal of resumable streams. Past it, those unread the longest go. With 0, there is no journal."""
    journal_s: float = Field(default=600, gt=0)
    """How long the journal keeps a stream that nobody reads."""


class AppSettings(Settings):
    model: str = Field(min_length=1)
    """A Hugging Face name or a folder."""
    served_model_name: str | list[str] | None = None
    """The model's name in the API, or several, of which replies give the first. Default: `model`."""
    chat_template: str | None = None
    """A Jinja template, in place of the model's own."""
    tool_call_format: Literal["auto"] | FormatName = "auto"
    """How the model writes tool calls. `auto` goes by its chat template."""
    reasoning_format: Literal["auto", "none"] | ReasoningName = "auto"
    """How the model marks its thinking. `auto` goes by its chat template, and `none` leaves it in the content."""
    pooling: Literal["auto"] | Pooling = "auto"
    """An embedding is the `mean` of a text's last hidden states, or the `last`. `auto` goes by the model's files."""
    lora_modules: list[LoraModule] = Field(default_factory=list)
    """The LoRA adapters that requests can choose."""
    allow_runtime_lora_updating: bool = False
    """Let clients load and unload adapters."""
    engine: EngineSettings = EngineSettings()
    pools: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$")], PoolSettings]
    """Default: one pool, `main`, with one replica."""
    cache: CacheSettings = CacheSettings()
    limits: LimitSettings = LimitSettings()
    frontend_replicas: int = Field(default=1, ge=1)
    """Replicas of each of the ingress, the tokenizer and the detokenizer."""
    frontend_resources: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    """Custom Ray resources that each of those replicas reserves. With them, a node gets at most one of each kind."""
    replica_wait_s: float = Field(default=900, gt=0)
    """How long a request waits for an engine replica to start."""
    shutdown_grace_s: float = Field(default=120, ge=0, le=86_400)
    """How long open requests may run on when the server or their replica stops."""
    request_log: LogForm = "text"
    """The form of the log's one line for each request."""
    otlp_traces_endpoint: str | None = None
    """The URL of an OpenTelemetry collector, which gets each request's spans."""

    @property
    def names(self) -> list[str]:
        """The model's, in the API."""
        given = self.served_model_name or self.model
        return [given] if isinstance(given, str) else list(dict.fromkeys(given))

    @field_validator(*PARSER_NAMES, mode="before")
    @classmethod
    def _know_parser_names(cls, given: Any, info: ValidationInfo) -> Any:
        return PARSER_NAMES[str(info.field_name)].get(str(given), given)

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _read_lora_modules(cls, given: Any) -> Any:
        if isinstance(given, dict):  # names and their paths, or one adapter without the list
            is_one = {"name", "path"} <= given.keys()
            return [given] if is_one else [{"name": name, "path": path} for name, path in given.items()]
        given = [given] if isinstance(given, str) else given or []
        return [_lora_module(each) for each in given] if isinstance(given, list) else given

    @model_validator(mode="before")
    @classmethod
    def _fold_engine_settings_into_pools(cls, given: Any) -> Any:
        pools = (given.get("pools") or {"main": {}}) if isinstance(given, dict) else None
        if not isinstance(pools, dict) or not isinstance(shared := given.get("engine") or {}, dict):
            return given
        try:
            EngineSettings.parse(shared)
        except ValueError as error:  # once, not for every pool
            raise ValueError(f"engine: {error}") from None
        if given.get("lora_modules") or given.get("allow_runtime_lora_updating"):
            shared = {"enable_lora": True} | shared
        return given | {"pools": {name: _fold(name, pool, shared) for name, pool in pools.items()}}

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        for stage in STAGES:
            if not any(pool.does(stage) and not pool.overflow for pool in self.pools.values()):
                raise ValueError(f"No pool does the {stage} without being overflow. Give one the role {stage} or both")
        return self

    @model_validator(mode="after")
    def _check_adapters(self) -> Self:
        is_enabled = all(pool.engine.enable_lora for pool in self.pools.values())
        if not is_enabled and (self.lora_modules or self.allow_runtime_lora_updating):
            raise ValueError("enable_lora is false, so there can be no adapters. Remove it, or the adapters' settings")
        taken = {*self.names, self.model}
        for module in self.lora_modules:
            if module.name in taken:
                raise ValueError(f"lora_modules: The name '{module.name}' is taken. Give each adapter its own")
            taken.add(module.name)
        return self


def _lora_module(given: Any) -> Any:
    """A flag gives NAME=PATH, or JSON."""
    if not isinstance(given, str) or given.lstrip().startswith("{"):
        return read_object(given)
    name, equals, path = given.partition("=")
    if not equals:
        raise ValueError(f"'{given}' doesn't say both an adapter's name and its path. Write NAME=PATH")
    return {"name": name.strip(), "path": path.strip()}


def _fold(name: str, pool: Any, shared: dict[str, Any]) -> Any:
    if not isinstance(pool := pool or {}, dict):
        return pool
    own_keys = PoolSettings.model_fields.keys() - {"engine"}
    for key in pool:
        if key in SAME_IN_EVERY_POOL:
            raise ValueError(f"pools.{name}: {key} must be the same in every pool. Move it to `engine`")
        if key not in (known := own_keys | EngineSettings.model_fields.keys()):
            raise ValueError(f"pools.{name}: There is no setting '{key}'. {suggestion(str(key), known)}")
    own = {key: value for key, value in pool.items() if key in own_keys}
    engine = {key: value for key, value in pool.items() if key not in own_keys}
    if engine.keys() & CACHE_SIZES:
        shared = {key: value for key, value in shared.items() if key not in CACHE_SIZES}
    return {"max_replicas": own.get("min_replicas") or 1} | own | {"engine": shared | engine}
