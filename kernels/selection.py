"""Picks the best back end that fits the model, is installed, and passes its self-test."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from kvferry.kernels import registry
from kvferry.kernels.registry import INVARIANT, OPERATIONS, Candidate, Gpu, Needs, Option, devices_of
from kvferry.kernels.selftest.process import SelfTest
from kvferry.kernels.selftest.verdicts import failure_of

CORE_CHECKS = (*OPERATIONS, "rotate_and_cache")

logger = logging.getLogger(__name__)


class NoBackend(RuntimeError):
    """The back end that was asked for can't serve, or none can."""


class Choice(NamedTuple):
    candidate: Candidate
    options: tuple[str, ...]


def choose(device: str, name: str, needs: Needs, gpu: Gpu | None = None, gpu_index: int = 0) -> Choice:
    if device not in devices_of(name):
        raise NoBackend(f"attention_backend '{name}' can't run on device '{device}'. Leave attention_backend at auto.")
    passed_over: dict[str, str] = {}
    for candidate in registry.candidates():
        if candidate.device != device or name not in ("auto", candidate.name):
            continue
        if candidate.on_request and name == "auto":
            continue
        if reason := candidate.misfit(needs, gpu) or candidate.absence():
            passed_over[candidate.name] = reason
            continue
        test = SelfTest(candidate, needs, (*CORE_CHECKS, *needs.feature_checks), gpu, gpu_index)
        # Whoever names a back end may have just mended it.
        if failure := failure_of(test, retry=name != "auto"):
            passed_over[candidate.name] = f"it failed its self-test: {failure}"
            if name == "auto":
                logger.warning("The back end '%s' failed its self-test: %s. Trying the next.", candidate.name, failure)
            continue
        choice = Choice(candidate, _working_options(test))
        _announce(choice, gpu, passed_over)
        return choice
    if name != "auto":
        raise NoBackend(
            f"attention_backend '{name}' can't be used: {passed_over[name]}. "
            "Mend that, or leave attention_backend at auto."
        )
    raise NoBackend(f"No back end works on device '{device}'. {_listed(passed_over)} Run `kvferry doctor`.")


def option_failures(test: SelfTest, failure_of: Callable[[SelfTest], object]) -> dict[str, str | None]:
    """Why each speed-up that fits the model and the GPU must stay off, or None if it works.

    A child takes seconds to start, so one tests them all. Only after a failure does each get its own.
    """
    wanted = {option.name for option in test.candidate.options if option.serves(test.needs)}
    fitting = [option for option in test.candidate.options_for(test.gpu) if option.name in wanted]

    def lacks(option: Option, working: list[Option]) -> list[str]:
        on = {each.name for each in working}
        return [name for name in option.requires if name in wanted and name not in on]

    def run(tested: list[Option], working: list[Option]) -> str | None:
        checks = dict.fromkeys([*(check for option in tested for check in option.checks), *test.needs.uses])
        failure = failure_of(test._replace(checks=tuple(checks), options=tuple(each.name for each in working)))
        return f"failed its self-test: {failure}" if failure else None

    if len(fitting) > 1 and not any(lacks(option, fitting) for option in fitting) and not run(fitting, fitting):
        return {option.name: None for option in fitting}
    failures: dict[str, str | None] = {}
    working: list[Option] = []
    for option in fitting:
        missing = lacks(option, working)
        failures[option.name] = f"needs '{missing[0]}', which is off" if missing else run([option], [*working, option])
        working += [] if failures[option.name] else [option]
    return failures


def _working_options(test: SelfTest) -> tuple[str, ...]:
    failures = option_failures(test, failure_of)
    if failure := failures.get(INVARIANT.name):
        raise NoBackend(f"batch_invariant {failure}. Turn it off, or run `kvferry doctor`.")
    for name, failure in failures.items():
        if failure:
            logger.warning("The speed-up '%s' %s. Going on without it.", name, failure)
    return tuple(name for name, failure in failures.items() if not failure)


def _announce(choice: Choice, gpu: Gpu | None, passed_over: dict[str, str]) -> None:
    slow = choice.candidate.name == "reference" and passed_over
    logger.log(
        logging.WARNING if slow else logging.INFO,
        "Using the back end '%s'%s on %s%s.%s",
        choice.candidate.name,
        f" ({', '.join(choice.options)})" if choice.options else "",
        gpu.name if gpu else "Neuron" if choice.candidate.name == "neuron" else "the CPU",
        ", which is slow" if slow else "",
        f" Passed over: {_listed(passed_over)}" if passed_over else "",
    )


def _listed(reasons: dict[str, str]) -> str:
    return " ".join(f"'{name}': {reason}." for name, reason in reasons.items())
