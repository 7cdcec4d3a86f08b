"""Picks the best back end that fits the model, is installed, and passes its self-test."""

import logging
from typing import NamedTuple

from kvferry.kernels import registry
from kvferry.kernels.registry import OPERATIONS, Candidate, Gpu, Needs, devices_of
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


def _working_options(test: SelfTest) -> tuple[str, ...]:
    working: tuple[str, ...] = ()
    for option in test.candidate.options_for(test.gpu):
        checks = (*option.checks, *test.needs.features)
        if failure := failure_of(test._replace(checks=checks, options=(*working, option.name))):
            logger.warning("The speed-up '%s' failed its self-test: %s. Going on without it.", option.name, failure)
        else:
            working += (option.name,)
    return working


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
