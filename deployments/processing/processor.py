"""Checks an `InferenceRequest`, and makes the engine's requests from it."""

import json
import random
import uuid
from dataclasses import replace

from kvferry.deployments.processing.model import ServedModel
from kvferry.deployments.processing.reply import Reply
from kvferry.deployments.processing.request import InferenceRequest
from kvferry.deployments.processing.text import Encoded
from kvferry.deployments.refusals import over_limit
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.text.parser import ReplyForm
from kvferry.engine.text.tools import FORMATS

# What preparing takes, as bytes of JSON that take as long to parse.
PROMPT_SIZE = 2000
TOKEN_SIZE = 3


class Processor:
    """A request goes through `check`, then the tokenizer if it needs that, then `prepare`."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._seeds = random.Random(model.settings.engine.seed)

    def check(self, request: InferenceRequest) -> None:
        if not (request.adapter or self._model.is_base(request.model)):
            raise self._model.not_found(request.model)
        self.check_conversation(request)
        limits, params, prompts = self._model.settings.limits, request.params, len(request.prompts)
        constraint = params.structured_outputs
        tools = [[tool.schema, tool.grammar] for tool in request.tool_use.callable]
        schemas = json.dumps([constraint and constraint.model_dump(), tools]) if request.is_constrained else ""
        field = "tools" if tools else request.constraint_field
        for count, what, key, param in (
            (prompts, "There are {:,} prompts", "max_prompts", "prompt"),
            (params.n, "n is {:,}", "max_n", "n"),
            (prompts * params.n, "The prompts times n are {:,}", "max_choices", "n"),
            (len(params.stop), "There are {:,} stop strings", "max_stop_strings", "stop"),
            (max(map(len, params.stop), default=0), "A stop string has {:,} characters", "max_stop_length", "stop"),
            (len(params.bad_words), "There are {:,} bad words", "max_bad_words", "bad_words"),
            (max(map(len, params.bad_words), default=0), "A word has {:,} characters", "max_stop_length", "bad_words"),
            (len(params.stop_token_ids), "There are {:,} stop tokens", "max_stop_token_ids", "stop_token_ids"),
            (len(params.logit_bias), "There are {:,} biases", "max_logit_bias", "logit_bias"),
            (params.prompt_logprobs or 0, "{:,} logprobs are asked for", "max_logprobs", "logprobs"),
            (params.logprobs or 0, "{:,} logprobs are asked for", "max_logprobs", "logprobs"),
            (len(schemas), "The constraint has {:,} bytes", "max_schema_size", field),
        ):
            if count > getattr(limits, key):
                raise over_limit(what.format(count), key, limits, param)
        if (kept := request.truncate_prompt_tokens) is not None and kept < 1 and kept != -1:
            message = f"truncate_prompt_tokens is {kept}. Give at least 1, or -1 for all that fit."
            raise InvalidRequest(message, "truncate_prompt_tokens")
        if not (request.prompts and all(request.prompts)):
            raise InvalidRequest("The prompt is empty. Give some text, or at least one token.", "prompt")
        for prompt in request.prompts:
            if isinstance(prompt, list):
                request.check_fits(len(prompt), self._model.limits)

    def check_conversation(self, request: InferenceRequest) -> None:
        """A body's lists have been checked, but a stored history or a group of tools may have added to them."""
        limits, conversation = self._model.settings.limits, request.conversation
        if conversation and (count := len(conversation.messages)) > limits.max_messages:
            raise over_limit(f"There are {count:,} messages", "max_messages", limits, "messages")
        if (count := len(request.tool_use.tools)) > limits.max_tools:
            raise over_limit(f"There are {count:,} tools", "max_tools", limits, "tools")

    def prepare(self, request: InferenceRequest, encoded: Encoded) -> Reply:
        model, params, limits = self._model, request.params, self._model.limits
        kept = request.kept_tokens(limits.max_model_len)
        part = slice(None, kept) if request.embed else slice(kept and -kept, None)
        prompts = [prompt[part] for prompt in encoded.prompts]
        form = self._form(request, encoded)
        ends = form.format.ends if form and form.tools and not params.ignore_eos else ()
        end_ids = {token for token, text in model.markers.items() if text in ends}
        # The engine's ids reach the log, so they don't derive from the reply's name, which may be a secret.
        name, requests, seeds = uuid.uuid4().hex, [], request.seeds or self._seeds
        for number, prompt in enumerate(prompts):
            plain = limits.make_request(f"{name}-{number}", prompt, params, seeds, request.cache_salt)
            requests.append(
                replace(
                    plain,
                    stop_ids=plain.stop_ids | end_ids,
                    grammar=encoded.grammar,
                    shown_ids=frozenset(model.markers if form else ()),
                    embedding=model.embedding.for_request(model.settings.pooling) if request.embed else None,
                    priority=request.priority,
                    bad_words=encoded.bad_words,
                    thinking=encoded.thinking,
                    adapter=request.adapter,
                )
            )
        return Reply(request.name or uuid.uuid4().hex, (request.adapter or model).name, requests, encoded.echoes, form)

    def _form(self, request: InferenceRequest, encoded: Encoded) -> ReplyForm | None:
        """None if the reply is plain text."""
        tools = tuple(request.tool_use.callable)
        has_headers = request.conversation and self._model.tool_format == "harmony"
        if not (tools or encoded.thinking or has_headers):
            return None
        hidden = tuple(self._model.markers.values()) if request.params.skip_special_tokens else ()
        calls = FORMATS[self._model.tool_format or "hermes"]
        return ReplyForm(calls, tools, encoded.constrained, encoded.thinking, hidden)


def preparation_size(request: InferenceRequest, encoded: Encoded) -> int:
    shared = len(request.params.logit_bias) + len(request.params.stop_token_ids) + request.params.n
    return sum(PROMPT_SIZE + TOKEN_SIZE * (len(prompt) + shared) for prompt in encoded.prompts)
