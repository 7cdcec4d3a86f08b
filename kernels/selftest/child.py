"""The self-test's child. After each stage it sends an empty text, or a complaint and no more."""

import faulthandler
import pickle
import resource
from collections.abc import Iterator
from multiprocessing.connection import Connection

from kvferry.kernels.children import parent_connection
from kvferry.kernels.selftest.process import START_SECONDS, SelfTest


def _stages(test: SelfTest) -> Iterator[None]:
    import torch

    from kvferry.kernels.collective import Rendezvous
    from kvferry.kernels.conformance import ALL_CHECKS, Case, Trial
    from kvferry.kernels.contract import Placement

    torch.set_num_threads(1)
    yield
    backend = test.candidate.open(Placement(2, Rendezvous(gpu=test.gpu_index), test.options, strict=True))
    trial = Trial(backend, Case.of(test.needs))
    yield
    for check in test.checks:
        ALL_CHECKS[check](trial)
        yield


def _main(connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort here is an answer, not a crash to look into
    test: SelfTest = pickle.loads(connection.recv_bytes())
    try:
        for _ in _stages(test):
            connection.send("")
            # If the parent is killed while a kernel hangs, nobody else would end this process.
            faulthandler.dump_traceback_later(test.candidate.patience + START_SECONDS, exit=True)
    except Exception as error:
        wrong = type(error).__name__ == "WrongNumbers"
        connection.send(f"gave wrong numbers: {error}" if wrong else f"raised {type(error).__name__}: {error}")


if __name__ == "__main__":
    _main(parent_connection())
