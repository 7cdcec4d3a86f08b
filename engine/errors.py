"""Errors that the user can mend. Each message says what is wrong and what to do."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


class ConfigError(ValueError):
    """The model, settings or hardware keep the engine from starting."""


class InvalidRequest(ValueError):
    """One request can't be served. No other is affected."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(message)
        self.param, self.code = param, code


class EngineFailure(RuntimeError):
    """The engine has stopped working, and has to be replaced."""


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def explain(problems: Sequence[Mapping[str, Any]], most: int = 3) -> str:
    """A sentence for each of pydantic's first problems, without its type names and links."""
    sentences = []
    for problem in problems[:most]:
        place = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if problem["type"] not in ("missing", "value_error"):
            message += f", but it is {repr(problem['input'])[:60]}"
        sentences.append(f"{place}: {message}" if place else message)
    return " ".join(sentence if sentence.endswith("?") else f"{sentence}." for sentence in sentences)
