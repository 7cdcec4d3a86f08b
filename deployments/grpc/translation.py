"""Between protobuf messages and the HTTP API's bodies, so that both are checked by the same code."""

from collections.abc import Iterable, Mapping
from typing import Any

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.grpc import inference_pb2 as pb
from kvferry.deployments.openai.bodies import over_limit, parse, read_json
from kvferry.deployments.openai.schema import ChatBody, CompletionBody, DetokenizeBody, EmbeddingBody, TokenizeBody
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.request import TokenEvent

FINISH_REASONS = {None: pb.FINISH_REASON_UNSPECIFIED, "stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


def generation_body(request: pb.GenerateRequest, limits: LimitSettings) -> ChatBody | CompletionBody:
    sampling, body = request.sampling, dict[str, Any](model=request.model)
    for field, value in sampling.ListFields():
        body[field.name] = dict(value) if isinstance(value, Mapping) else list(value) if field.is_repeated else value
    match sampling.WhichOneof("constraint"):
        case "json_schema":
            body["structured_outputs"] = {"json": read_json(body.pop("json_schema").encode(), limits)}
        case "regex":
            body["structured_outputs"] = {"regex": body.pop("regex")}
        case "choice":
            body["structured_outputs"] = {"choice": list(body.pop("choice").values)}
    if request.HasField("cache_salt"):
        body["cache_salt"] = request.cache_salt
    if not request.HasField("conversation"):
        return parse(CompletionBody, body | {"prompt": request.text or list(request.token_ids.ids)})
    scored = {"logprobs": True, "top_logprobs": sampling.logprobs} if "logprobs" in body else {}
    return parse(ChatBody, body | scored | {"messages": _messages(request.conversation, limits)})


def embedding_body(request: pb.EmbedRequest, limits: LimitSettings) -> EmbeddingBody:
    if request.texts and request.token_ids:
        raise InvalidRequest("Give texts or token_ids, not both.")
    if (count := len(request.texts) + len(request.token_ids)) > limits.max_prompts:
        raise over_limit(f"There are {count:,} inputs", "max_prompts", limits)
    given: list[Any] = list(request.texts)
    given += [list(each.ids) for each in request.token_ids]
    return parse(EmbeddingBody, {"model": request.model, "input": given})


def tokenize_body(request: pb.TokenizeRequest, limits: LimitSettings) -> TokenizeBody:
    body: dict[str, Any] = {"model": request.model}
    if request.HasField("add_special_tokens"):
        body["add_special_tokens"] = request.add_special_tokens
    if request.HasField("conversation"):
        return parse(TokenizeBody, body | {"messages": _messages(request.conversation, limits)})
    return parse(TokenizeBody, body | {"prompt": request.text})


def detokenize_body(request: pb.DetokenizeRequest) -> DetokenizeBody:
    return parse(DetokenizeBody, {"model": request.model, "tokens": list(request.token_ids)})


def choice(event: TokenEvent) -> pb.Choice:
    def entry(token: int, logprob: float) -> pb.Logprob:
        return pb.Logprob(token_id=token, token=event.spellings[token], logprob=logprob)

    return pb.Choice(
        index=event.choice,
        text=event.text,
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


def _messages(conversation: pb.Conversation, limits: LimitSettings) -> list[dict[str, str]]:
    if (count := len(conversation.messages)) > limits.max_json_containers:
        raise over_limit(f"There are {count:,} messages", "max_json_containers", limits)
    return [{"role": message.role, "content": message.content} for message in conversation.messages]
