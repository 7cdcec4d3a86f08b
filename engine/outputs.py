"""What `LLM` returns."""

import struct
from dataclasses import dataclass, field

from kvferry.engine.request import FinishReason, TokenEvent, TokenLogprobs


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] | None = None  # at each position, the chosen token and the likeliest
    cumulative_logprob: float | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    error: str | None = None  # why its finish_reason is "error"


@dataclass
class RequestMetrics:
    """Seconds of `time.monotonic`."""

    arrival_time: float
    first_token_time: float | None = None
    finished_time: float | None = None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    metrics: RequestMetrics
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # None for the first token
    num_cached_tokens: int = 0
    embedding: list[float] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)

    def add(self, event: TokenEvent, now: float) -> None:
        output = self.outputs[event.choice]
        output.text += event.text
        output.token_ids += event.token_ids
        output.finish_reason, output.stop_reason, output.error = event.finish_reason, event.stop_reason, event.error
        if event.embedding:
            self.embedding = floats(event.embedding)
        for position in event.logprobs:
            output.logprobs = output.logprobs or []
            output.logprobs.append(_by_token(position, event.spellings))
            output.cumulative_logprob = (output.cumulative_logprob or 0) + position.logprob
        if self.metrics.first_token_time is None:
            self.metrics.first_token_time, self.num_cached_tokens = now, event.cached_tokens
            if event.prompt_logprobs is not None:
                self.prompt_logprobs = [None, *(_by_token(each, event.spellings) for each in event.prompt_logprobs)]
        if event.finish_reason and self.finished:
            self.metrics.finished_time = now


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class EmbeddingRequestOutput:
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput


def floats(embedding: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(embedding) // 4}f", embedding))


def _by_token(position: TokenLogprobs, spellings: dict[int, bytes]) -> dict[int, Logprob]:
    ranked = [(position.token, position.logprob, position.rank)]
    ranked += [(token, logprob, rank) for rank, (token, logprob) in enumerate(position.top, start=1)]
    return {
        token: Logprob(logprob, rank, spellings[token].decode(errors="replace") if spellings else None)
        for token, logprob, rank in ranked
    }
