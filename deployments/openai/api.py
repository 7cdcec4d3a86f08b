"""Turns bodies into the engine's requests. HTTP, gRPC and batch files all come through here."""

import json
import random
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from kvferry.cluster.config import AppSettings
from kvferry.deployments.openai.bodies import over_limit
from kvferry.deployments.openai.replies import ChatReply, CompletionReply, EmbeddingReply, Reply
from kvferry.deployments.openai.schema import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    EmbeddingBody,
    GenerationBody,
    TokenizeBody,
)
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.models.embedding import EmbeddingConfig
from kvferry.engine.request import Limits, Request
from kvferry.engine.sampling.params import SamplingParams
from kvferry.engine.text.tools import FORMATS, CallParser, FormatName, ToolUse

# Calls the `TextWork` method of that name, wherever it runs.
AskText = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class ServedModel:
    settings: AppSettings
    limits: Limits
    embedding_size: int
    embedding: EmbeddingConfig
    tool_format: FormatName
    call_markers: dict[int, str]  # the special tokens that this format has

    @property
    def name(self) -> str:
        return self.settings.served_model_name or self.settings.model


class Job(NamedTuple):
    requests: list[Request]
    reply: Reply


class Api:
    def __init__(self, model: ServedModel, ask_text: AskText) -> None:
        self.model, self._text = model, ask_text
        self._seeds = random.Random(model.settings.engine.seed)

    def check_model(self, body: Body) -> None:
        if body.model and body.model not in (self.model.name, self.model.settings.model):
            message = f"There is no model '{body.model[:200]}' here. Use '{self.model.name}'."
            raise InvalidRequest(message, "model", "model_not_found")

    async def completion(self, body: CompletionBody) -> Job:
        name, params, given = f"cmpl-{uuid.uuid4().hex}", body.params(), body.prompts
        self._check(body, params, len(given))
        is_text = isinstance(given[0], str)
        prompts = await self._text("encode", given, body.add_special_tokens) if is_text else given
        requests = await self._requests(name, prompts, params, body, exact=body.max_tokens is not None)
        echoes = None
        if body.echo:
            scored = params.logprobs is not None
            echoes = await self._text("echo", given, body.add_special_tokens, params.skip_special_tokens, scored)
        return Job(requests, CompletionReply(name, self.model.name, requests, echoes))

    async def chat(self, body: ChatBody) -> Job:
        name, params, parser = f"chatcmpl-{uuid.uuid4().hex}", body.params(), None
        self._check(body, params, 1)
        prompt = await self._text("encode_chat", *body.template_input(body.messages))
        requests = await self._requests(name, [prompt], params, body, exact=True, tools=body.tool_use())
        if names := body.callable_names():
            markers = self.model.call_markers if params.skip_special_tokens else {}
            requests = [replace(request, shown_ids=frozenset(markers)) for request in requests]
            parser = partial(CallParser, FORMATS[self.model.tool_format], names, list(markers.values()))
        return Job(requests, ChatReply(name, self.model.name, requests, parser))

    async def embedding(self, body: EmbeddingBody) -> Job:
        name, params, given, model = f"embd-{uuid.uuid4().hex}", SamplingParams(max_tokens=0), body.prompts, self.model
        self._check(body, params, len(given))
        if body.dimensions not in (None, model.embedding_size):
            message = f"This model's embeddings have {model.embedding_size} dimensions, and can't be cut. Leave it out."
            raise InvalidRequest(message, "dimensions")
        embedding = model.embedding.for_request(model.settings.pooling)
        is_text = isinstance(given[0], str)
        prompts = await self._text("encode_for_embedding", given, body.add_special_tokens) if is_text else given
        requests = [
            replace(
                model.limits.make_request(f"{name}-{n}", ids, params, self._seeds, body.cache_salt),
                embedding=embedding,
            )
            for n, ids in enumerate(prompts)
        ]
        return Job(requests, EmbeddingReply(model.name, requests, body.encoding_format == "base64"))

    async def tokenize(self, body: TokenizeBody) -> list[int]:
        self.check_model(body)
        if body.messages is not None:
            return list(await self._text("encode_chat", *body.template_input(body.messages)))
        return list((await self._text("encode", [body.prompt or ""], body.add_special_tokens))[0])

    async def detokenize(self, body: DetokenizeBody) -> str:
        self.check_model(body)
        if len(body.tokens) > self.model.limits.max_model_len:
            raise self.model.limits.too_long(len(body.tokens), 0)
        self.model.limits.check_ids(body.tokens, "tokens")
        return str(await self._text("decode", body.tokens))

    def _check(self, body: Body, params: SamplingParams, prompts: int) -> None:
        self.check_model(body)
        limits = self.model.settings.limits
        for count, what, key, param in (
            (prompts, "There are {:,} prompts", "max_prompts", "prompt"),
            (params.n, "n is {:,}", "max_n", "n"),
            (prompts * params.n, "The prompts times n are {:,}", "max_choices", "n"),
            (len(params.stop), "There are {:,} stop strings", "max_stop_strings", "stop"),
            (max(map(len, params.stop), default=0), "A stop string has {:,} characters", "max_stop_length", "stop"),
            (params.logprobs or 0, "{:,} logprobs are asked for", "max_logprobs", "logprobs"),
        ):
            if count > getattr(limits, key):
                raise over_limit(what.format(count), key, limits, param)

    async def _requests(
        self,
        name: str,
        prompts: list[list[int]],
        params: SamplingParams,
        body: GenerationBody,
        exact: bool,
        tools: ToolUse | None = None,
    ) -> list[Request]:
        """With `exact`, a `max_tokens` that overruns the context is an error, and isn't cut."""
        limits, own = self.model.limits, self.model.settings.limits
        for prompt in prompts:
            if exact and len(prompt) + (params.max_tokens or 0) > limits.max_model_len:
                raise limits.too_long(len(prompt), params.max_tokens or 0)
        requests = [
            limits.make_request(f"{name}-{n}", ids, params, self._seeds, body.cache_salt)
            for n, ids in enumerate(prompts)
        ]
        param, constraint = body.constraint()
        if not (constraint or tools):
            return requests
        param = "tools" if tools else param
        if (size := len(json.dumps([constraint and constraint.model_dump(), tools]))) > own.max_schema_size:
            raise over_limit(f"The constraint has {size:,} bytes", "max_schema_size", own, param)
        grammar = await self._text("grammar", constraint, tools, param)
        return [replace(request, grammar=grammar) for request in requests]
