"""A model in this process."""

import itertools
import operator
import os
import random
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from tqdm.auto import tqdm

from kvferry.engine.cache.manager import CacheManager
from kvferry.engine.core import local_link, start_engine
from kvferry.engine.counters import Counters
from kvferry.engine.environment import warn_of_mistyped_variables
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.execution.spawned import SpawnedRanks
from kvferry.engine.execution.threaded import in_process
from kvferry.engine.models.blueprint import Blueprint
from kvferry.engine.models.preflight import check_checkpoint
from kvferry.engine.outputs import CompletionOutput, RequestMetrics, RequestOutput
from kvferry.engine.request import Limits, Request
from kvferry.engine.sampling.params import SamplingParams
from kvferry.engine.settings import EngineSettings
from kvferry.engine.text.detokenizer import Detokenizer
from kvferry.engine.text.tokenizer import Message, Tokenizer

Prompt = str | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """`model` is a Hugging Face name or a folder. The other keywords are those of `EngineSettings`."""

    def __init__(self, model: str | os.PathLike[str], *, skip_tokenizer_init: bool = False, **settings: Any) -> None:
        warn_of_mistyped_variables()
        blueprint = Blueprint.of(os.fspath(model), EngineSettings.parse(settings))
        check_checkpoint(blueprint)
        self.tokenizer = None if skip_tokenizer_init else Tokenizer(blueprint.source)
        executor = in_process(blueprint) if blueprint.settings.in_one_process else SpawnedRanks(blueprint)
        self.cache_manager = CacheManager()
        # The cache is private to this object, so its keys need not name the model.
        self.engine = start_engine(blueprint, executor, local_link(self.cache_manager), "local", identity=bytes(32))
        eos_ids = blueprint.eos_ids | (self.tokenizer.eos_ids if self.tokenizer else frozenset())
        self._limits = Limits(blueprint.spec.vocab_size, self.engine.max_model_len, eos_ids)
        self._seeds = random.Random(blueprint.settings.seed)
        self._ids = itertools.count()
        self._lock = threading.Lock()

    @property
    def vocab_size(self) -> int:
        return self._limits.vocab_size

    @property
    def max_model_len(self) -> int:
        return self._limits.max_model_len

    @property
    def counters(self) -> Counters:
        return replace(self.engine.scheduler.counters)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Complete each prompt: a string, or a dict with `prompt` or `prompt_token_ids` and perhaps `cache_salt`.

        The results are in the prompts' order. If any prompt is invalid, none is run.
        """
        prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        params = sampling_params or SamplingParams()
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        if len(each) != len(prompts):
            raise InvalidRequest(
                f"There are {len(prompts)} prompts but {len(each)} SamplingParams. Give one, or one each."
            )
        prepared = [self._prepare(prompt, params) for prompt, params in zip(prompts, each, strict=True)]
        with self._lock, tqdm(total=len(prepared), desc="Generating", unit="prompt", disable=not use_tqdm) as progress:
            self._run([request for request, _ in prepared], {request.id: out for request, out in prepared}, progress)
        return [output for _, output in prepared]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **template_options: bool,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each of a list.

        The other keywords are `add_generation_prompt` and `continue_final_message`.
        """
        tokenizer = self._need_tokenizer()
        several = bool(messages) and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        options = {**(chat_template_kwargs or {}), **template_options}
        texts = [tokenizer.render(conversation, chat_template, **options) for conversation in conversations]
        prompts = [
            {"prompt": text, "prompt_token_ids": tokenizer.encode(text, add_special_tokens=False)} for text in texts
        ]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def close(self) -> None:
        """Stop the threads and ranks now, not when the object is collected."""
        self.engine.executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequest(
                "Text and stop strings need the tokenizer. Use token ids, or drop skip_tokenizer_init."
            )
        return self.tokenizer

    def _prepare(self, prompt: Prompt, params: SamplingParams) -> tuple[Request, RequestOutput]:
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
        request = self._limits.make_request(str(next(self._ids)), ids, params, self._seeds, given.get("cache_salt"))
        choices = [CompletionOutput(choice) for choice in request.choices]
        return request, RequestOutput(request.id, text, ids, choices, RequestMetrics(time.monotonic()))

    def _run(self, requests: list[Request], outputs: dict[str, RequestOutput], progress: Any) -> None:
        scheduler = self.engine.scheduler
        detokenizer = Detokenizer(self.tokenizer) if self.tokenizer else None
        try:
            for request in requests:
                scheduler.add(request)
                if detokenizer:
                    detokenizer.open(request)
            while not scheduler.is_idle:
                for event in self.engine.step() or ():
                    if detokenizer:
                        detokenizer.process(event)
                    if isinstance(event.stop_reason, str):
                        scheduler.abort(event.request_id, event.choice)
                    output = outputs[event.request_id]
                    output.add(event, time.monotonic())
                    if event.finish_reason and output.finished:
                        progress.update()
        finally:
            for request in requests:  # after an interrupt, leave nothing behind for the next call
                scheduler.abort(request.id)
            self.engine.exchange()
