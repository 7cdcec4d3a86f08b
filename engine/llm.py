"""A model in this process."""

import itertools
import operator
import os
import random
import threading
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self

from tqdm.auto import tqdm

from kvferry.engine.adapter import Adapter, LoRARequest
from kvferry.engine.cache.manager import CacheManager
from kvferry.engine.core import local_link, start_engine
from kvferry.engine.counters import Counters
from kvferry.engine.environment import warn_of_mistyped_variables
from kvferry.engine.errors import ConfigError, InvalidRequest
from kvferry.engine.execution.executor import in_process
from kvferry.engine.execution.parallelism import for_this_host
from kvferry.engine.execution.spawned import SpawnedRanks
from kvferry.engine.heap import frozen_heap
from kvferry.engine.loading.embedding import EmbeddingConfig, read_embedding_config
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.lora.peft import BaseModules, check_adapter
from kvferry.engine.lora.targets import base_modules
from kvferry.engine.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestMetrics,
    RequestOutput,
)
from kvferry.engine.params import SamplingParams
from kvferry.engine.request import Pooling, Request, TokenEvent
from kvferry.engine.sampling.grammar_check import GrammarCheck
from kvferry.engine.sampling.grammars import Grammars, expression
from kvferry.engine.settings import AUTO_RANKS, EngineSettings
from kvferry.engine.text.detokenizer import Detokenizer
from kvferry.engine.text.messages import Message
from kvferry.engine.text.tokenizer import Tokenizer

Prompt = str | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None
Prepared = tuple[Request, RequestOutput]
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """`model` is a Hugging Face name or a folder. The other keywords are those of `EngineSettings`."""

    def __init__(self, model: str | os.PathLike[str], *, skip_tokenizer_init: bool = False, **settings: Any) -> None:
        warn_of_mistyped_variables()
        asked = EngineSettings.parse(settings)
        resolved = ResolvedConfig.of(os.fspath(model), asked)
        resolved = self.resolved = for_this_host(resolved) if asked.tensor_parallel_size == AUTO_RANKS else resolved
        resolved.check_checkpoint()
        self.tokenizer = None if skip_tokenizer_init else Tokenizer(resolved.tokenizer_source)
        executor = in_process(resolved) if resolved.settings.in_one_process else SpawnedRanks(resolved)
        self.cache_manager = CacheManager()
        # The cache is private to this object, so its keys need not name the model.
        self.engine = start_engine(resolved, executor, local_link(self.cache_manager), "local", identity=bytes(32))
        eos_ids = self.tokenizer.eos_ids if self.tokenizer else frozenset()
        self.limits = resolved.limits(self.engine.max_model_len, eos_ids)
        resolved.generation.announce()
        self._seeds = random.Random(resolved.settings.seed)
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._hub_adapters: dict[str, Adapter] = {}

    @property
    def vocab_size(self) -> int:
        return self.limits.vocab_size

    @property
    def max_model_len(self) -> int:
        return self.limits.max_model_len

    @property
    def counters(self) -> Counters:
        return replace(self.engine.scheduler.counters)

    def get_tokenizer(self) -> Any:
        """The tokenizer, as transformers loads it."""
        return self._need_tokenizer().pretrained

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Complete each prompt: a string, or a dict with `prompt` or `prompt_token_ids` and perhaps `cache_salt`.

        The results are in the prompts' order. If any prompt is invalid, none is run.
        `lora_request` is one adapter for all the prompts, or an adapter or None for each.
        """
        prompts = _as_list(prompts)
        params = sampling_params or SamplingParams()
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        if len(each) != len(prompts):
            raise InvalidRequest(
                f"There are {len(prompts)} prompts but {len(each)} SamplingParams. Give one, or one each."
            )
        prepared = [self._prepare(prompt, params) for prompt, params in zip(prompts, each, strict=True)]
        return self._collect(self._adapted(prepared, lora_request), use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling: Pooling | Literal["auto"] = "auto",
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt, made as the model's sentence-transformers files say.

        Without those it is the mean of the last hidden states, scaled to unit length.
        """
        embedding = self._embedding.for_request(pooling)
        prepared = [
            self._prepare(self._for_embedding(each), SamplingParams(max_tokens=0)) for each in _as_list(prompts)
        ]
        prepared = [(replace(request, embedding=embedding), out) for request, out in prepared]
        outputs = self._collect(self._adapted(prepared, lora_request), use_tqdm)
        return [EmbeddingRequestOutput(out.prompt_token_ids, EmbeddingOutput(out.embedding)) for out in outputs]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each of a list.

        The other keywords are `tools`, `add_generation_prompt` and `continue_final_message`.
        """
        tokenizer = self._need_tokenizer()
        several = bool(messages) and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        options = {**(chat_template_kwargs or {}), **template_options}
        texts = [tokenizer.render(conversation, chat_template, **options) for conversation in conversations]
        prompts = [
            {"prompt": text, "prompt_token_ids": tokenizer.encode(text, add_special_tokens=False)} for text in texts
        ]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request)

    def run(self, requests: Iterable[Request]) -> Generator[TokenEvent, None, None]:
        """The events of ready-made requests, which are drawn only as the queue has room. Closing it aborts them."""
        scheduler, pending = self.engine.scheduler, iter(requests)
        detokenizer = Detokenizer(self.tokenizer) if self.tokenizer else None
        with self._lock, frozen_heap():
            try:
                while True:
                    for request in itertools.islice(pending, max(0, scheduler.max_num_seqs - len(scheduler.waiting))):
                        matchers = self._check_grammar.grammars.matchers(request) if request.grammar else None
                        scheduler.add(request, matchers)
                        if detokenizer:
                            detokenizer.open(request)
                    if scheduler.is_idle:
                        return
                    for event in self.engine.step() or ():
                        if detokenizer:
                            detokenizer.process(event)
                        if isinstance(event.stop_reason, str):
                            scheduler.abort(event.request_id, event.choice)
                        yield event
            finally:
                for sequence in [*scheduler.running.values(), *scheduler.waiting.values()]:
                    scheduler.abort(sequence.request.id)  # after an interrupt, leave nothing for the next call
                self.engine.exchange()

    def close(self) -> None:
        """Stop the threads and ranks now, not when the object is collected."""
        self.engine.executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _embedding(self) -> EmbeddingConfig:
        return read_embedding_config(self.resolved.source)

    def _for_embedding(self, prompt: Prompt) -> Prompt:
        given = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(given, Mapping) or "prompt_token_ids" in given or not given.get("prompt"):
            return prompt
        ids = self._need_tokenizer().encode_for_embedding(given["prompt"], self._embedding, self.max_model_len)
        return {**given, "prompt_token_ids": ids}

    @cached_property
    def _check_grammar(self) -> GrammarCheck:
        self._need_tokenizer()
        return GrammarCheck(Grammars.of(self.resolved.tokenizer_source, self.limits))

    def _need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequest(
                "Text and stop strings need the tokenizer. Use token ids, or drop skip_tokenizer_init."
            )
        return self.tokenizer

    def _prepare(self, prompt: Prompt, params: SamplingParams) -> Prepared:
        given: Mapping[str, Any] = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(given, Mapping) or not given.keys() & {"prompt", "prompt_token_ids"}:
            raise InvalidRequest('A prompt is a string or {"prompt_token_ids": [...]}.', "prompt")
        if params.stop:
            self._need_tokenizer()
        text = given.get("prompt")
        if "prompt_token_ids" in given:
            ids = [operator.index(token) for token in given["prompt_token_ids"]]
        else:
            ids = self._need_tokenizer().encode(text) if text else []
        request = self.limits.make_request(str(next(self._ids)), ids, params, self._seeds, given.get("cache_salt"))
        if constraint := params.structured_outputs:
            grammar = self._check_grammar(f"start: {expression(constraint)}", "structured_outputs")
            request = replace(request, grammar=grammar)
        if params.bad_words:
            request = replace(request, bad_words=self._need_tokenizer().bad_words(params.bad_words))
        choices = [CompletionOutput(choice) for choice in request.choices]
        return request, RequestOutput(request.id, text, ids, choices, RequestMetrics(time.monotonic()))

    def _adapted(self, prepared: list[Prepared], given: Adapters) -> list[Prepared]:
        each = [given] * len(prepared) if given is None or isinstance(given, LoRARequest) else given
        if len(each) != len(prepared):
            raise InvalidRequest(f"There are {len(prepared)} prompts but {len(each)} adapters. Give one, or one each.")
        adapters = {lora: self._check_adapter(lora) if lora else None for lora in set(each)}
        pairs = zip(prepared, each, strict=True)
        return [(replace(request, adapter=adapters[lora]), output) for (request, output), lora in pairs]

    def _check_adapter(self, lora: LoRARequest) -> Adapter:
        """A folder is looked at anew in each call, since training may have written to it."""
        if not self.resolved.settings.enable_lora:
            raise InvalidRequest("LoRA is not enabled. Pass enable_lora=True to LLM.", "lora_request")
        path = os.fspath(lora.lora_path)
        try:
            adapter = self._hub_adapters.get(path) or check_adapter(lora.lora_name, path, self._base_modules)
        except ConfigError as error:
            raise InvalidRequest(str(error), "lora_request") from None
        if adapter.revision:
            self._hub_adapters[path] = adapter
        return adapter

    @cached_property
    def _base_modules(self) -> BaseModules:
        return base_modules(self.resolved.source.model, self.resolved.spec, self.resolved.settings)

    def _collect(self, prepared: list[Prepared], use_tqdm: bool) -> list[RequestOutput]:
        outputs = {request.id: output for request, output in prepared}
        with (
            tqdm(total=len(prepared), desc="Generating", unit="prompt", disable=not use_tqdm) as progress,
            closing(self.run(request for request, _ in prepared)) as events,
        ):
            for event in events:
                outputs[event.request_id].add(event, time.monotonic())
                if event.finish_reason and outputs[event.request_id].finished:
                    progress.update()
        return list(outputs.values())


def _as_list(prompts: Prompt | Sequence[Prompt]) -> list[Prompt]:
    return [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
