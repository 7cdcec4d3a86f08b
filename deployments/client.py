"""gRPC clients for a kvferry server. They import neither torch nor Ray.

Failures raise `grpc.RpcError`, whose `code()` and `details()` say what went wrong.
"""

import asyncio
import json
import os
import time
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import grpc

from kvferry.deployments.grpc import inference_pb2 as pb
from kvferry.deployments.grpc.inference_pb2_grpc import InferenceStub

if TYPE_CHECKING:
    from kvferry.deployments.grpc.inference_pb2_grpc import InferenceAsyncStub

DEFAULT_TARGET = "127.0.0.1:9000"
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # many embeddings pass gRPC's 4 MiB
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),  # a stream may be waiting to resume
]
RESUME_PAUSE_SECONDS = 0.2
STEADY_SECONDS = 1.0  # a call that lasts this long has resumed its stream, even if no token came
# A proxy that has lost its ingress, or has yet to learn the routes, may answer with any other code.
FINAL_CODES = ("INVALID_ARGUMENT", "UNAUTHENTICATED", "PERMISSION_DENIED", "DEADLINE_EXCEEDED", "ABORTED")

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages


class Sampling(TypedDict, total=False):
    """As in inference.proto."""

    n: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    min_tokens: int
    max_tokens: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    include_stop_str_in_output: bool
    ignore_eos: bool
    skip_special_tokens: bool
    logprobs: int
    json_schema: Mapping[str, Any]
    regex: str
    choice: Sequence[str]
    grammar: str
    prompt_logprobs: int
    bad_words: Sequence[str]
    model: str  # a LoRA adapter's name
    cache_salt: str
    priority: int
    truncate_prompt_tokens: int
    # These are for messages.
    tools: Sequence[Mapping[str, Any]]  # each with a name, and `parameters` as a dict; OpenAI's form works too
    tool_choice: str
    allowed_tools: Sequence[str]
    parallel_tool_calls: bool
    reasoning_effort: str
    thinking_token_budget: int
    chat_template_kwargs: Mapping[str, Any]


class _Resumption:
    """Follows a stream through the calls that carry it, and says when to make another."""

    def __init__(self, request: pb.GenerateRequest, connection: "_Connection") -> None:
        self._connection, self._began = connection, time.monotonic()
        self._request = pb.ResumableRequest(request=request)
        self._is_resumable = connection._resume_s > 0
        self._broke: float | None = None  # when, if it has not gone on since
        self._answered: float | None = None  # when the server took up the present call
        self._is_complete = False

    def call(self) -> Any:
        stub, options = self._connection._stub, dict(self._connection._options)
        if options["timeout"] is not None:
            options["timeout"] -= time.monotonic() - self._began
        if self._is_resumable:
            return stub.GenerateResumable(self._request, **options)
        return stub.GenerateStream(self._request.request, **options)

    def is_shown(self, response: pb.GenerateResponse) -> bool:
        self._request.last_event_id, self._answered = response.event_id, self._answered or time.monotonic()
        if response.choices:
            self._broke = None
        self._is_complete = response.HasField("usage")
        return self._is_complete or bool(response.choices)

    def pause_after(self, error: Any) -> float | None:
        """Seconds until the next call, or None at the stream's end. It raises an error that is final."""
        if self._is_complete:
            return None
        error = error or _CutShort()
        code, can_resume = error.code().name, bool(self._request.last_event_id)
        if code == "UNIMPLEMENTED" and self._is_resumable and not can_resume:  # an older server
            self._is_resumable = False
            return 0
        now = time.monotonic()
        if self._answered and now - self._answered > STEADY_SECONDS:
            self._broke = None
        is_first = self._broke is None
        self._broke, self._answered = self._broke or now, None
        is_late = now - self._broke > self._connection._resume_s
        if code in FINAL_CODES or is_late or not can_resume or self._connection._is_closed:
            raise error
        return 0 if is_first else RESUME_PAUSE_SECONDS


class _CutShort(grpc.RpcError):
    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode.UNAVAILABLE

    def details(self) -> str:
        return "The stream ended before its last response."


class _Connection:
    _grpc: Any = grpc  # or its asyncio twin

    def __init__(
        self,
        target: str = DEFAULT_TARGET,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        resume_s: float = 60,
    ) -> None:
        self._resume_s, self._is_closed = resume_s, False
        key = os.environ.get("KVFERRY_API_KEY", "").strip() if api_key is None else api_key
        metadata = (("authorization", f"Bearer {key}"),) if key else ()
        self._options: dict[str, Any] = {"metadata": metadata, "timeout": timeout}
        if credentials:
            self._channel = self._grpc.secure_channel(target, credentials, CHANNEL_OPTIONS)
        else:
            self._channel = self._grpc.insecure_channel(target, CHANNEL_OPTIONS)
        self._stub: Any = InferenceStub(self._channel)


class Client(_Connection):
    """`api_key` defaults to KVFERRY_API_KEY. `timeout` is each call's, in seconds. `credentials` turn on TLS.

    A stream that breaks is resumed, if that can be done within `resume_s` seconds. With 0, streams aren't journalled.
    """

    _stub: InferenceStub

    def generate(self, prompt: Prompt, **sampling: Unpack[Sampling]) -> pb.GenerateResponse:
        """A prompt is text, token ids, or messages with the fields of inference.proto's `Message`."""
        return self._stub.Generate(_generation(prompt, sampling), **self._options)

    def stream(self, prompt: Prompt, **sampling: Unpack[Sampling]) -> Generator[pb.GenerateResponse, None, None]:
        """The last response has only `usage`. Closing it early cancels the generation."""
        stream = _Resumption(_generation(prompt, sampling), self)
        while True:
            call, failure = stream.call(), None
            try:
                yield from filter(stream.is_shown, call)
            except grpc.RpcError as error:
                failure = error
            finally:
                call.cancel()
            if (pause := stream.pause_after(failure)) is None:
                return
            time.sleep(pause)

    def embed(self, inputs: str | Sequence[str] | Sequence[Sequence[int]]) -> list[list[float]]:
        return [list(each.values) for each in self._stub.Embed(_embedding(inputs), **self._options).embeddings]

    def tokenize(self, text: str | Messages, add_special_tokens: bool = True) -> list[int]:
        return list(self._stub.Tokenize(_tokenization(text, add_special_tokens), **self._options).ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._stub.Detokenize(pb.DetokenizeRequest(token_ids=token_ids), **self._options).text

    def close(self) -> None:
        self._is_closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client` for asyncio. Create it inside the event loop."""

    _grpc = grpc.aio
    _stub: "InferenceAsyncStub"

    async def generate(self, prompt: Prompt, **sampling: Unpack[Sampling]) -> pb.GenerateResponse:
        return await self._stub.Generate(_generation(prompt, sampling), **self._options)

    async def stream(self, prompt: Prompt, **sampling: Unpack[Sampling]) -> AsyncGenerator[pb.GenerateResponse, None]:
        stream = _Resumption(_generation(prompt, sampling), self)
        while True:
            call, failure = stream.call(), None
            try:
                async for response in call:
                    if stream.is_shown(response):
                        yield response
            except grpc.RpcError as error:
                failure = error
            finally:
                call.cancel()
            if (pause := stream.pause_after(failure)) is None:
                return
            await asyncio.sleep(pause)

    async def embed(self, inputs: str | Sequence[str] | Sequence[Sequence[int]]) -> list[list[float]]:
        return [list(each.values) for each in (await self._stub.Embed(_embedding(inputs), **self._options)).embeddings]

    async def tokenize(self, text: str | Messages, add_special_tokens: bool = True) -> list[int]:
        return list((await self._stub.Tokenize(_tokenization(text, add_special_tokens), **self._options)).ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return (await self._stub.Detokenize(pb.DetokenizeRequest(token_ids=token_ids), **self._options)).text

    async def close(self) -> None:
        self._is_closed = True
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _prompt_fields(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    if len(prompt) and isinstance(prompt[0], Mapping):
        return {"conversation": {"messages": prompt}}
    return {"token_ids": {"ids": prompt}}


def _generation(prompt: Prompt, sampling: Sampling) -> pb.GenerateRequest:
    given: dict[str, Any] = {key: value for key, value in sampling.items() if value is not None}
    if len(given.keys() & {"json_schema", "regex", "choice", "grammar"}) > 1:
        raise ValueError("Give only one of json_schema, regex, choice and grammar.")
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    for key in given.keys() & {"json_schema", "chat_template_kwargs"}:
        given[key] = json.dumps(given[key])
    if "tools" in given:
        given["tools"] = [_tool(tool.get("function", tool)) for tool in given["tools"]]
    if "choice" in given:
        given["choice"] = pb.Strings(values=given["choice"])
    fields = _prompt_fields(prompt)
    if for_messages := {key: given.pop(key) for key in given.keys() & pb.Conversation.DESCRIPTOR.fields_by_name.keys()}:
        if "conversation" not in fields:
            raise ValueError(f"{min(for_messages)} needs messages as the prompt.")
        fields["conversation"] |= for_messages
    fields |= {
        key: given.pop(key) for key in given.keys() & {"model", "cache_salt", "priority", "truncate_prompt_tokens"}
    }
    return pb.GenerateRequest(**fields, sampling=pb.Sampling(**given))


def _tool(function: Mapping[str, Any]) -> pb.Tool:
    given: dict[str, Any] = {**function, "parameters": json.dumps(function.get("parameters") or {})}
    return pb.Tool(**given)


def _embedding(inputs: str | Sequence[str] | Sequence[Sequence[int]]) -> pb.EmbedRequest:
    several = [inputs] if isinstance(inputs, str) else inputs
    ids = [pb.TokenIds(ids=each) for each in several if not isinstance(each, str)]
    return pb.EmbedRequest(texts=[each for each in several if isinstance(each, str)], token_ids=ids)


def _tokenization(text: str | Messages, add_special_tokens: bool) -> pb.TokenizeRequest:
    return pb.TokenizeRequest(**_prompt_fields(text), add_special_tokens=add_special_tokens)
