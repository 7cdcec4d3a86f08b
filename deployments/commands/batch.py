"""`kvferry batch`: answer an OpenAI batch file in this process, with no server."""

import hashlib
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from kvferry.cluster.config import AppSettings
from kvferry.deployments.processing.processor import Processor
from kvferry.deployments.processing.text import TextProcessor
from kvferry.deployments.protocols.bodies import error_body, parse, read_json
from kvferry.deployments.protocols.openai.schema import ChatBody, CompletionBody, EmbeddingBody
from kvferry.deployments.protocols.openai.writers import ChoiceWriter, EmbeddingWriter, writer_for
from kvferry.deployments.refusals import Refusal, error_of
from kvferry.deployments.resolve import describe_model
from kvferry.engine import LLM, ConfigError, InvalidRequest
from kvferry.engine.request import Request, TokenEvent
from kvferry.engine.text.tokenizer import Tokenizer

ROUTES: dict[str, type[ChatBody | CompletionBody | EmbeddingBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/embeddings": EmbeddingBody,
}
ID_PREFIX = "batch_req_"


@dataclass
class Line:
    id: str  # from its text, so that a second run knows it wherever it has moved, and runs it again if it was edited
    number: int
    raw: bytes
    custom_id: str | None = None
    writer: ChoiceWriter | EmbeddingWriter | None = None
    unfinished: int = 0


def run_batch(source: Path, target: Path, settings: AppSettings) -> int:
    """Returns 0 once every line has an answer, even if some answers are errors."""
    try:
        if target.exists() and target.samefile(source):
            raise ConfigError("The output would overwrite the input. Give another output file.")
        everything = {line.id for line in _lines(source)}
        with target.open("a+b") as output:
            done = _answered(output, target) & everything
            with tqdm(total=len(everything), initial=len(done), desc="Answering", unit="line") as progress:
                errors = Batch(settings, output, progress).run(_lines(source), done) if everything - done else 0
    except OSError as error:
        raise ConfigError(f"Can't use {error.filename or target}: {error.strerror}.") from None
    print(
        f"Answered {len(everything - done)} lines, {errors} with an error. {len(done)} were done before.",
        file=sys.stderr,
    )
    return 0


class Batch:
    def __init__(self, settings: AppSettings, output: BinaryIO, progress: Any) -> None:
        pool = next(iter(settings.pools.values()))
        self._llm = LLM(settings.model, skip_tokenizer_init=True, **pool.engine.model_dump(exclude_unset=True))
        tokenizer = self._llm.tokenizer = Tokenizer(self._llm.resolved.tokenizer_source, settings.chat_template)
        self._model = describe_model(settings, self._llm.resolved, tokenizer, self._llm.max_model_len)
        self._llm.limits = self._model.limits
        self._processor, self._text = Processor(self._model), TextProcessor(self._model, tokenizer)
        self._output, self._progress = output, progress
        self._open: dict[str, Line] = {}  # by request
        self._custom_ids: set[str] = set()
        self._errors = 0

    def run(self, lines: Iterator[Line], done: set[str]) -> int:
        """Returns how many got an error."""
        with self._llm, closing(self._llm.run(self._requests(lines, done))) as events:
            for event in events:
                self._collect(event)
        return self._errors

    def _requests(self, lines: Iterator[Line], done: set[str]) -> Iterator[Request]:
        for line in lines:
            try:
                url, given = self._read(line)
                if line.id in done:
                    continue
                body: Any = parse(ROUTES[url], given, self._model.settings.limits)
                request = replace(body.request(self._model), adapter=self._model.adapters.get(body.model))
                self._processor.check(request)
                reply = self._processor.prepare(request, self._text.encode(request))
            except Exception as error:  # even a fault of ours costs only its line
                if line.id not in done:
                    self._fail(line, error)
                continue
            line.writer, line.unfinished = writer_for(body, reply), len(reply.requests) * reply.params.n
            self._open |= {request.id: line for request in reply.requests}
            yield from reply.requests

    def _read(self, line: Line) -> tuple[str, Any]:
        entry = read_json(line.raw, self._model.settings.limits)
        if not isinstance(entry, dict) or not isinstance(entry.get("custom_id"), str):
            raise InvalidRequest("It needs a custom_id that is a string, a url and a body.", "custom_id")
        line.custom_id = entry["custom_id"]
        if line.custom_id in self._custom_ids:
            raise InvalidRequest("An earlier line has this custom_id. Give each its own.", "custom_id")
        self._custom_ids.add(entry["custom_id"])
        if entry.get("method", "POST") != "POST" or str(entry.get("url")) not in ROUTES:
            raise InvalidRequest(f"Its method must be POST, and its url one of {', '.join(ROUTES)}.", "url")
        return entry["url"], entry.get("body")

    def _collect(self, event: TokenEvent) -> None:
        line = self._open[event.request_id]
        line.unfinished -= bool(event.finish_reason)
        if line.writer and event.error:
            line.writer = None
            self._fail(line, error_of(event))
        elif line.writer:
            line.writer.collect(line.writer.reply.read(event))
            if not line.unfinished:
                self._write(line, 200, line.writer.whole(), None)
        if not line.unfinished:
            self._open = {request: other for request, other in self._open.items() if other is not line}

    def _fail(self, line: Line, error: Exception) -> None:
        refusal = Refusal.of(error)
        self._errors += 1
        cause = {"code": refusal.code, "message": f"Line {line.number}: {refusal.message}"}
        self._write(line, refusal.status, error_body(refusal), cause)

    def _write(self, line: Line, status: int, body: Any, error: Any) -> None:
        response = {"status_code": status, "request_id": line.id, "body": body}
        answer = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        self._output.write(json.dumps(answer).encode() + b"\n")
        self._output.flush()
        self._progress.update()


def _lines(path: Path) -> Iterator[Line]:
    seen: Counter[bytes] = Counter()
    # Bytes that aren't UTF-8 are kept, and get their line an error.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(file, start=1):
            if raw := text.strip().encode(errors="surrogateescape"):
                digest = hashlib.sha256(raw).digest()[:12]
                seen[digest] += 1
                yield Line(f"{ID_PREFIX}{digest.hex()}_{seen[digest]}", number, raw)


def _answered(output: BinaryIO, path: Path) -> set[str]:
    """Also cuts off a last line that an interrupted run left half written."""
    output.seek(0)
    ids, beginning = set(), f'{{"id": "{ID_PREFIX}'.encode()
    for raw in filter(bytes.strip, output.readlines()):
        try:
            ids.add(json.loads(raw)["id"])
        except (ValueError, KeyError, TypeError):
            if raw.endswith(b"\n") or not beginning.startswith(raw[: len(beginning)]):
                raise ConfigError(
                    f"{path} holds something other than batch results. Give another output file."
                ) from None
            output.truncate(output.seek(-len(raw), os.SEEK_END))
        else:
            output.write(b"" if raw.endswith(b"\n") else b"\n")
    return ids
