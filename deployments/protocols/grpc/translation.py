"""Between protobuf messages and the internal request and deltas."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.grpc import inference_pb2 as pb
from kvferry.deployments.processing.reply import Delta
from kvferry.deployments.processing.request import Conversation, InferenceRequest, MessageRole, Prompt, sampling_params
from kvferry.deployments.protocols.bodies import read_json
from kvferry.deployments.refusals import over_limit
from kvferry.engine.errors import InvalidRequest

FINISH_REASONS = {None: pb.FINISH_REASON_UNSPECIFIED, "stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


def generation(request: pb.GenerateRequest, limits: LimitSettings) -> InferenceRequest:
    given: dict[str, Any] = {}
    for field, value in request.sampling.ListFields():
        given[field.name] = dict(value) if isinstance(value, Mapping) else list(value) if field.is_repeated else value
    match request.sampling.WhichOneof("constraint"):
        case "json_schema":
            given["structured_outputs"] = {"json": read_json(given.pop("json_schema").encode(), limits)}
        case "regex":
            given["structured_outputs"] = {"regex": given.pop("regex")}
        case "choice":
            given["structured_outputs"] = {"choice": list(given.pop("choice").values)}
    chat = request.HasField("conversation")
    prompt = conversation(request.conversation, limits) if chat else request.text or list(request.token_ids.ids)
    salt = request.cache_salt if request.HasField("cache_salt") else None
    return InferenceRequest([prompt], sampling_params(given, chat), request.model, cache_salt=salt)


def embedding(request: pb.EmbedRequest, limits: LimitSettings) -> InferenceRequest:
    if request.texts and request.token_ids:
        raise InvalidRequest("Give texts or token_ids, not both.")
    if (count := len(request.texts) + len(request.token_ids)) > limits.max_prompts:
        raise over_limit(f"There are {count:,} inputs", "max_prompts", limits)
    prompts: list[Prompt] = [*request.texts, *(list(each.ids) for each in request.token_ids)]
    return InferenceRequest(prompts, model=request.model, embed=True)


def conversation(given: pb.Conversation, limits: LimitSettings) -> Conversation:
    if (count := len(given.messages)) > limits.max_json_containers:
        raise over_limit(f"There are {count:,} messages", "max_json_containers", limits)
    if unknown := {message.role for message in given.messages} - set(get_args(MessageRole)):
        raise InvalidRequest(f"There is no role '{min(unknown)[:100]}'. Use system, user or assistant.", "messages")
    return Conversation([{"role": message.role, "content": message.content} for message in given.messages])


def choice(delta: Delta) -> pb.Choice:
    event = delta.event

    def entry(token: int, logprob: float) -> pb.Logprob:
        return pb.Logprob(token_id=token, token=event.spellings[token], logprob=logprob)

    return pb.Choice(
        index=delta.choice,
        text=delta.text,
        token_ids=event.token_ids,
        logprobs=[
            pb.Logprobs(chosen=entry(each.token, each.logprob), top=[entry(*pair) for pair in each.top])
            for each in event.logprobs
        ],
        finish_reason=FINISH_REASONS[event.finish_reason],
    )


def joined(pieces: Iterable[pb.GenerateResponse]) -> pb.GenerateResponse:
    choices: dict[int, pb.Choice] = {}
    usage = None
    for piece in pieces:
        usage = piece.usage
        for part in piece.choices:
            whole = choices.setdefault(part.index, pb.Choice())
            text = whole.text + part.text
            whole.MergeFrom(part)
            whole.text = text
    return pb.GenerateResponse(choices=[choices[index] for index in sorted(choices)], usage=usage)
