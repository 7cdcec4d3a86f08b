"""Checks an `InferenceRequest`, and makes the engine's requests from it."""

import json
import random
import uuid
from dataclasses import replace
from functools import partial

from kvferry.deployments.processing.model import ServedModel
from kvferry.deployments.processing.reply import Reply
from kvferry.deployments.processing.request import InferenceRequest
from kvferry.deployments.processing.text import Encoded
from kvferry.deployments.refusals import over_limit
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.text.tools import FORMATS, CallParser


class Processor:
    """A request goes through `check`, then the tokenizer if it needs that, then `prepare`."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._seeds = random.Random(model.settings.engine.seed)

    def check(self, request: InferenceRequest) -> None:
        self._model.check_name(request.model)
        limits, params, prompts = self._model.settings.limits, request.params, len(request.prompts)
        constraint = params.structured_outputs
        tools = [[tool.schema, tool.grammar] for tool in request.tool_use.callable]
        schemas = json.dumps([constraint and constraint.model_dump(), tools]) if request.is_constrained else ""
        for count, what, key, param in (
            (prompts, "There are {:,} prompts", "max_prompts", "prompt"),
            (params.n, "n is {:,}", "max_n", "n"),
            (prompts * params.n, "The prompts times n are {:,}", "max_choices", "n"),
            (len(params.stop), "There are {:,} stop strings", "max_stop_strings", "stop"),
            (max(map(len, params.stop), default=0), "A stop string has {:,} characters", "max_stop_length", "stop"),
            (params.logprobs or 0, "{:,} logprobs are asked for", "max_logprobs", "logprobs"),
            (len(schemas), "The constraint has {:,} bytes", "max_schema_size", request.constraint_field),
        ):
            if count > getattr(limits, key):
                raise over_limit(what.format(count), key, limits, param)
        if not (request.prompts and all(request.prompts)):
            raise InvalidRequest("The prompt is empty. Give some text, or at least one token.", "prompt")

    def prepare(self, request: InferenceRequest, encoded: Encoded) -> Reply:
        model, params, name = self._model, request.params, uuid.uuid4().hex
        names = [tool.name for tool in request.tool_use.callable]
        # A length that the client has set is refused if it overruns the context. A default is cut.
        asked = (params.max_tokens or 0) if "max_tokens" in params.model_fields_set else None
        for prompt in encoded.prompts:
            if asked is not None and len(prompt) + asked > model.limits.max_model_len:
                raise model.limits.too_long(len(prompt), asked)
        markers = model.call_markers if names and params.skip_special_tokens else {}
        embedding = model.embedding.for_request(model.settings.pooling) if request.embed else None
        requests = []
        for number, prompt in enumerate(encoded.prompts):
            plain = model.limits.make_request(f"{name}-{number}", prompt, params, self._seeds, request.cache_salt)
            requests.append(replace(plain, grammar=encoded.grammar, shown_ids=frozenset(markers), embedding=embedding))
        parser = partial(CallParser, FORMATS[model.tool_format], names, list(markers.values()))
        return Reply(request.name or name, model.name, requests, encoded.echoes, parser if names else None)
