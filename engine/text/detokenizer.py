"""Turns a stream of tokens into a stream of text, and ends it at a stop string.

The text depends on the tokens alone, not on how they were grouped into events. So a stream that resumes elsewhere
is rebuilt by replaying its tokens, and streamed pieces add up to the unstreamed text.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Protocol

from kvferry.engine.request import Request, TokenEvent
from kvferry.engine.text.thinking import ThinkingTracker

INCOMPLETE = "\ufffd"
CONTEXT_TOKENS = 8
CHARACTER_BYTES = 4  # at most, in UTF-8


class Vocabulary(Protocol):
    @property
    def special_tokens(self) -> Mapping[int, str]: ...

    def is_text(self, token: int) -> bool: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def spelling(self, token: int) -> bytes: ...


class IncrementalDecoder:
    """Decodes each token after the ones before it: spaces and split characters depend on them.

    `DecodeStream` of tokenizers takes quadratic time over a run of tokens that have no text.
    """

    def __init__(
        self, vocabulary: Vocabulary, before: Sequence[int], skip_special_tokens: bool, shown: Container[int] = ()
    ) -> None:
        self._vocabulary, self._skip, self._shown = vocabulary, skip_special_tokens, shown
        self._window: list[int] = []
        self._given = 0  # characters of the window's text that are out, or belong to the prompt
        context = [token for token in before[-CONTEXT_TOKENS:] if self._shows(token)]
        for count in range(1, len(context) + 1):
            text = vocabulary.decode(context[-count:])
            if text and INCOMPLETE not in text:
                self._window, self._given = context[-count:], len(text)
                break
        self._fresh = len(self._window)  # where the tokens start that have yet to end on a whole character
        self.length = 0  # of the text so far
        self._last = (0, "")  # the last token's text, with where that starts

    def add(self, token: int) -> str:
        new = self._extend(token) if self._shows(token) else ""
        self._last = (self.length, new)
        self.length += len(new)
        return new

    def offset(self, token: int) -> int:
        """Where the token that was just added starts. Stray bytes before it may have come out along with it."""
        start, text = self._last
        own = self._vocabulary.spelling(token).decode(errors="replace")
        return start + len(text.removesuffix(own)) if text.endswith(own) and INCOMPLETE not in own else start

    def flush(self) -> str:
        """What is left: bytes that never made a character."""
        return self._vocabulary.decode(self._window)[self._given :]

    def _shows(self, token: int) -> bool:
        """The others stay out of the window, where thousands of them would be decoded again for each token."""
        vocabulary = self._vocabulary
        if token in vocabulary.special_tokens:
            return not self._skip or token in self._shown
        return vocabulary.is_text(token)

    def _extend(self, token: int) -> str:
        decode = self._vocabulary.decode
        self._window.append(token)
        text = decode(self._window)
        new = text[self._given :].rstrip(INCOMPLETE)
        if new and not text.endswith(INCOMPLETE):
            self._window = self._window[self._fresh :]
            self._given, self._fresh = len(decode(self._window)), len(self._window)
        elif len(self._window) - self._fresh > CONTEXT_TOKENS:
            # Only the last character can still change, so the rest is let go.
            held = text.endswith(INCOMPLETE)
            new = text[self._given : len(text) - held]
            self._window = self._window[-CHARACTER_BYTES:]
            self._given, self._fresh = max(0, len(decode(self._window)) - held), 0
        else:
            self._given += len(new)
        return new


class TextStream:
    """One choice."""

    def __init__(self, vocabulary: Vocabulary, request: Request, choice: int) -> None:
        self._params, self._stop_ids = request.params, request.stop_ids
        self._decoder = IncrementalDecoder(
            vocabulary, request.prompt, request.params.skip_special_tokens, request.shown_ids
        )
        self._held = ""  # may be the beginning of a stop string
        self._spelling = vocabulary.spelling
        self.thinking = ThinkingTracker(request.thinking) if request.thinking else None
        self.tokens = 0
        for token in request.choices[choice]:
            self.add(token)

    def offset(self, token: int) -> int:
        """Where the token that was just added starts in the text. A stop string may end the text before that."""
        return self._decoder.length if self._is_left_out(token) else self._decoder.offset(token)

    def _is_left_out(self, token: int) -> bool:
        return token in self._stop_ids and not self._params.include_stop_str_in_output

    def add(self, token: int) -> tuple[str, str | None]:
        """The text that this token releases, and the stop string that it completes."""
        params = self._params
        self.tokens += 1
        if self._is_left_out(token):
            return "", None
        if self.thinking and not self.thinking.is_past:
            self.thinking.add(self._spelling(token))
        old = len(self._held)
        text = self._held + self._decoder.add(token)
        if not params.stop:
            return text, None
        if self.tokens > params.min_tokens:
            found = [(at, stop) for stop in params.stop if (at := text.find(stop, max(0, old - len(stop) + 1))) >= 0]
            if found:
                at, stop = min(found)
                return text[: at + len(stop) * params.include_stop_str_in_output], stop
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in params.stop))
        keep = next(starts, len(text))
        self._held = text[keep:]
        return text[:keep], None

    def flush(self) -> str:
        return self._held + self._decoder.flush()


class Detokenizer:
    """The text of many requests at once."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._streams: dict[str, dict[int, TextStream]] = {}

    def open(self, request: Request) -> None:
        self._streams[request.id] = {
            choice: TextStream(self._vocabulary, request, choice) for choice in request.choices
        }

    def close(self, request_id: str) -> None:
        self._streams.pop(request_id, None)

    def process(self, event: TokenEvent) -> TokenEvent | None:
        """Give the event its text, and cut it at a stop string. None if it has nothing new.

        After a stop string, `stop_reason` is that string, and the caller should abort the choice.
        """
        streams = self._streams.get(event.request_id, {})
        if (stream := streams.get(event.choice)) is None:
            return None
        if (repeated := stream.tokens - event.index) and not event.error:
            if repeated >= len(event.token_ids):
                return None
            event.index = stream.tokens
            event.token_ids, event.logprobs = event.token_ids[repeated:], event.logprobs[repeated:]
        ends: list[tuple[int, int]] = []
        for count, token in enumerate(event.token_ids, start=1):
            text, stop = stream.add(token)
            event.text += text
            if len(event.token_ids) > 1:
                ends.append((len(event.text), stream.thinking.tokens if stream.thinking else 0))
            if event.logprobs:
                event.offsets += (stream.offset(token),)
            if stop is not None:
                event.token_ids, event.logprobs = event.token_ids[:count], event.logprobs[:count]
                event.finish_reason, event.stop_reason = "stop", stop
                break
        else:
            event.text += stream.flush() if event.finish_reason else ""
        event.token_ends = tuple(ends)
        if stream.thinking:
            event.thinking_tokens = stream.thinking.tokens
        if event.finish_reason:
            del streams[event.choice]
            if not streams:
                self.close(event.request_id)
        for position in (*event.logprobs, *(event.prompt_logprobs or ())):
            for token in (position.token, *(token for token, _ in position.top)):
                event.spellings[token] = self._vocabulary.spelling(token)
        return event
