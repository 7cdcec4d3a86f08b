"""What goes into an engine, and what comes out."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kvferry.engine.adapter import Adapter
from kvferry.engine.cache.keys import PrefixKeys
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.params import SamplingParams

FinishReason = Literal["stop", "length", "error"]
Pooling = Literal["mean", "last"]


class Embedding(NamedTuple):
    """How a prompt's last hidden states become one vector."""

    pooling: Pooling
    normalize: bool


class ThinkingSpan(NamedTuple):
    """How a model marks its thinking, and what one request makes of it."""

    opener: str
    closer: str
    gap: str = ""  # the white space that follows the closer
    anywhere: bool = False  # it may begin later than at the start of a reply
    start: Literal["before", "inside", "after"] = "before"  # where the prompt leaves off
    budget: int | None = None  # in tokens; a request that has one needs a grammar


@dataclass(frozen=True)
class Request:
    """All that is needed to run a request, or to continue it on any replica with the same tokens."""

    id: str
    prompt: list[int]
    params: SamplingParams  # with a seed, and a max_tokens that fits the context
    stop_ids: frozenset[int]
    choices: dict[int, list[int]]  # each unfinished choice's tokens so far
    cache_salt: str | None = None
    alone: bool = False  # it may have crashed replicas, so it shares no batch until it has yielded a token
    prefetch: bool = False  # it has no real tokens, and only brings a prefix into the cache
    grammar: str | None = None  # in llguidance's Lark
    shown_ids: frozenset[int] = frozenset()  # special tokens that stay in the text, for a parser to find
    embedding: Embedding | None = None  # it asks for one, and for no tokens
    priority: int = 0  # a lower one is admitted and computed sooner, and preempted later
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the reply may not complete
    thinking: ThinkingSpan | None = None
    adapter: Adapter | None = None

    def prefix_keys(self, identity: bytes) -> PrefixKeys:
        return PrefixKeys(identity, self.cache_salt, self.adapter.digest if self.adapter else None)


class TokenLogprobs(NamedTuple):
    """The model's own log-probabilities at one position: before temperature, penalties and bias."""

    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # the likeliest first


@dataclass(slots=True)
class TokenEvent:
    """Zero or more new tokens of one choice."""

    request_id: str
    choice: int
    index: int  # how many tokens the choice had before these
    token_ids: list[int]
    logprobs: Sequence[TokenLogprobs] = ()  # this and the like are seldom used, so by default they allocate nothing
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the token or string that ended it
    cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs] | None = None  # from the second prompt token on, in a first event
    embedding: bytes | None = None  # little-endian float32
    error: str | None = None  # why its finish_reason is "error"
    internal_error: bool = False  # the error is ours, not the request's
    prefill_seconds: float = field(default=0.0, compare=False)  # from its first step to this, its first event
    # The detokenizer adds these.
    text: str = ""
    offsets: tuple[int, ...] = ()  # where each token starts in the choice's text, with logprobs
    spellings: dict[int, bytes] = field(default_factory=dict)  # of every token that has a logprob
    thinking_tokens: int = 0  # how many of the choice's tokens so far were thinking
    token_ends: tuple[tuple[int, int], ...] = ()  # if it has several: `len(text)` and `thinking_tokens` after each


@dataclass(frozen=True)
class Limits:
    """What requests are checked against on entry."""

    vocab_size: int
    max_model_len: int
    eos_ids: frozenset[int]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the model's own, for fields of `SamplingParams`
    generates: bool = True  # an embedding model may have no head

    @property
    def end_tokens(self) -> list[int]:
        """A config may name end tokens that its vocabulary lacks."""
        return sorted(token for token in self.eos_ids if 0 <= token < self.vocab_size)

    def make_request(
        self, request_id: str, prompt: Sequence[int], params: SamplingParams, seeds: random.Random, salt: str | None
    ) -> Request:
        """Check a prompt, fill in the model's defaults, cut `max_tokens` to the context, and give it a seed."""
        if not self.generates and (params.max_tokens != 0 or params.prompt_logprobs is not None):
            raise InvalidRequest("This model has no output head, so it can't generate. Ask it for embeddings.", "model")
        params = self._with_defaults(params)
        room = self.max_model_len - len(prompt)
        if not prompt:
            raise InvalidRequest("The prompt is empty. Give at least one token.", "prompt")
        if room < (params.max_tokens != 0) or room < params.min_tokens:
            raise self.too_long(len(prompt), max(params.min_tokens, params.max_tokens != 0))
        self.check_ids(prompt, "prompt")
        self.check_ids(params.logit_bias, "logit_bias")
        self.check_ids(params.stop_token_ids, "stop_token_ids")
        settled: dict[str, Any] = {
            "max_tokens": room if params.max_tokens is None else min(params.max_tokens, room),
            "structured_outputs": None,  # the engine goes by `grammar`
            "bad_words": [],  # and by the request's tokens for these
            "seed": seeds.getrandbits(63) if params.seed is None else params.seed,
        }
        eos_ids = () if params.ignore_eos else self.end_tokens
        stop_ids = frozenset((*params.stop_token_ids, *eos_ids))
        choices: dict[int, list[int]] = {choice: [] for choice in range(params.n)}
        return Request(request_id, list(prompt), params.model_copy(update=settled), stop_ids, choices, salt)

    def too_long(self, prompt_tokens: int, reply_tokens: int) -> InvalidRequest:
        return context_overflow(
            self.max_model_len,
            f"this request needs {prompt_tokens + reply_tokens}: {prompt_tokens} in the prompt and "
            f"{int(reply_tokens)} in the reply. Shorten the prompt, or ask for fewer tokens.",
        )

    def _with_defaults(self, params: SamplingParams) -> SamplingParams:
        given = {"max_tokens", *params.model_fields_set}
        unset = {name: value for name, value in self.defaults.items() if name not in given}
        # The model's length is for a request with no limit, and doesn't replace the usual 16.
        if params.max_tokens is None and "max_tokens" in self.defaults:
            unset["max_tokens"] = max(self.defaults["max_tokens"], params.min_tokens)
        return params.model_copy(update=unset)

    def check_ids(self, ids: Iterable[int], param: str) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise InvalidRequest(
                    f"Token id {token} in {param} is outside the vocabulary. Use ids from 0 to {self.vocab_size - 1}.",
                    param,
                )


def context_overflow(limit: int, excess: str, param: str = "prompt") -> InvalidRequest:
    """It begins with OpenAI's words, by which litellm and other clients know to shorten a conversation."""
    message = f"This model's maximum context length is {limit} tokens, but {excess}"
    return InvalidRequest(message, param, "context_length_exceeded")
