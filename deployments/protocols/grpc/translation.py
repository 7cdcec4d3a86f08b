"""Between protobuf messages and the internal request and deltas."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, get_args

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.grpc import inference_pb2 as pb
from kvferry.deployments.processing.reply import Delta, Reply
from kvferry.deployments.processing.request import (
    Conversation,
    Effort,
    InferenceRequest,
    MessageRole,
    Prompt,
    Thinking,
    sampling_params,
)
from kvferry.deployments.protocols.bodies import read_json
from kvferry.deployments.protocols.lists import count_items
from kvferry.deployments.refusals import over_limit
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.request import TokenLogprobs
from kvferry.engine.text.parts import Arguments, CallStart, Reasoning
from kvferry.engine.text.tool_use import Tool, ToolChoice, ToolUse

FINISH_REASONS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


def generation(request: pb.GenerateRequest, limits: LimitSettings) -> InferenceRequest:
    given: dict[str, Any] = {}
    for field, value in request.sampling.ListFields():
        given[field.name] = dict(value) if isinstance(value, Mapping) else list(value) if field.is_repeated else value
    match request.sampling.WhichOneof("constraint"):
        case "json_schema":
            given["structured_outputs"] = {"json": read_json(given.pop("json_schema").encode(), limits)}
        case "regex" | "grammar" as kind:
            given["structured_outputs"] = {kind: given.pop(kind)}
        case "choice":
            given["structured_outputs"] = {"choice": list(given.pop("choice").values)}
    chat = request.HasField("conversation")
    prompt = conversation(request.conversation, limits) if chat else request.text or list(request.token_ids.ids)
    return InferenceRequest(
        [prompt],
        sampling_params(given, chat),
        request.model,
        cache_salt=_optional(request, "cache_salt"),
        priority=request.priority,
        truncate_prompt_tokens=_optional(request, "truncate_prompt_tokens"),
    )


def embedding(request: pb.EmbedRequest, limits: LimitSettings) -> InferenceRequest:
    if request.texts and request.token_ids:
        raise InvalidRequest("Give texts or token_ids, not both.")
    if (count := len(request.texts) + len(request.token_ids)) > limits.max_prompts:
        raise over_limit(f"There are {count:,} inputs", "max_prompts", limits)
    prompts: list[Prompt] = [*request.texts, *(list(each.ids) for each in request.token_ids)]
    return InferenceRequest(prompts, model=request.model, embed=True)


def conversation(given: pb.Conversation, limits: LimitSettings) -> Conversation:
    if unknown := {message.role for message in given.messages} - set(get_args(MessageRole)):
        raise InvalidRequest(
            f"There is no role '{min(unknown)[:100]}'. Use system, user, assistant or tool.", "messages"
        )
    # They are read as one text, so that the limits on JSON hold for all of them together.
    texts = [given.chat_template_kwargs, *(tool.parameters for tool in given.tools)]
    variables, *schemas = _objects(texts, limits)
    tools = [
        Tool(tool.name, _optional(tool, "description"), schema or None, tool.strict)
        for tool, schema in zip(given.tools, schemas, strict=True)
    ]
    tool_choice: ToolChoice = _one_of(given, "tool_choice", ToolChoice) or "auto"
    parallel = _optional(given, "parallel_tool_calls") is not False
    use = ToolUse(tools, tool_choice, list(given.allowed_tools) or None, parallel)
    effort, budget = _one_of(given, "reasoning_effort", Effort), _optional(given, "thinking_token_budget")
    return Conversation(list(map(_message, given.messages)), variables, use, Thinking(effort=effort, budget=budget))


def _message(given: pb.Message) -> dict[str, Any]:
    calls = [{"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in given.tool_calls]
    more = {"reasoning": given.reasoning, "tool_calls": calls, "tool_call_id": given.tool_call_id}
    return {"role": given.role, "content": given.content} | {key: value for key, value in more.items() if value}


def _objects(texts: list[str], limits: LimitSettings) -> list[dict[str, Any]]:
    problem = "chat_template_kwargs and each tool's parameters must be empty, or a JSON object as text."
    try:
        values = read_json(f"[{','.join(text or '{}' for text in texts)}]".encode(), limits)
    except InvalidRequest as error:
        raise InvalidRequest(problem) if error.code == "invalid_json" else error from None
    count_items("the schemas", values, limits)
    if len(values) != len(texts) or not all(isinstance(value, dict) for value in values):
        raise InvalidRequest(problem)
    return list(values)


def _optional(message: Any, field: str) -> Any:
    return getattr(message, field) if message.HasField(field) else None


def _one_of(message: Any, field: str, names: Any) -> Any:
    """The value of a string field, or None if it is empty."""
    if (value := getattr(message, field)) and value not in get_args(names):
        raise InvalidRequest(f"{field} is '{value[:100]}'. Use one of {', '.join(get_args(names))}.", field)
    return value or None


def choice(delta: Delta) -> pb.Choice:
    event = delta.event

    def entry(token: int, logprob: float) -> pb.Logprob:
        return pb.Logprob(token_id=token, token=event.spellings[token], logprob=logprob)

    def position(each: TokenLogprobs) -> pb.Logprobs:
        return pb.Logprobs(chosen=entry(each.token, each.logprob), top=[entry(*pair) for pair in each.top])

    written = pb.Choice(
        index=delta.choice,
        text=delta.text,
        token_ids=event.token_ids,
        logprobs=map(position, event.logprobs),
        prompt_logprobs=map(position, event.prompt_logprobs or ()),
        finish_reason=FINISH_REASONS[delta.finish_reason],
    )
    for part in delta.parts:
        if isinstance(part, Reasoning):
            written.reasoning += part.text
        elif isinstance(part, CallStart):
            written.tool_calls.add(index=part.number, id=part.id, name=part.name)
        elif isinstance(part, Arguments):
            call = written.tool_calls[-1] if written.tool_calls else written.tool_calls.add(index=part.number)
            call.arguments = part.text
    return written


def usage(reply: Reply) -> pb.Usage:
    return pb.Usage(
        prompt_tokens=reply.prompt_tokens,
        completion_tokens=reply.completion_tokens,
        cached_tokens=reply.cached_tokens,
        reasoning_tokens=reply.reasoning_tokens,
    )


def joined(pieces: Iterable[pb.GenerateResponse]) -> pb.GenerateResponse:
    by_choice: dict[int, list[pb.Choice]] = {}
    last_usage = None
    for piece in pieces:
        last_usage = piece.usage
        for part in piece.choices:
            by_choice.setdefault(part.index, []).append(part)
    return pb.GenerateResponse(choices=[_whole(by_choice[index]) for index in sorted(by_choice)], usage=last_usage)


def _whole(pieces: list[pb.Choice]) -> pb.Choice:
    whole = pb.Choice()
    for piece in pieces:
        whole.MergeFrom(piece)
    whole.text = "".join(piece.text for piece in pieces)
    whole.reasoning = "".join(piece.reasoning for piece in pieces)
    whole.ClearField("tool_calls")
    for index, group in groupby((call for piece in pieces for call in piece.tool_calls), lambda call: call.index):
        calls = list(group)
        arguments = "".join(call.arguments for call in calls)
        whole.tool_calls.add(index=index, id=calls[0].id, name=calls[0].name, arguments=arguments)
    return whole
