"""The self-test's child. After each stage it sends an empty text, or a complaint and no more."""

import faulthandler
import pickle
import resource
from collections.abc import Iterator
from multiprocessing.connection import Connection

from kvferry.kernels.children import parent_connection
from kvferry.kernels.selftest.process import START_SECONDS, Exam


def _stages(exam: Exam) -> Iterator[None]:
    import torch

    from kvferry.kernels.collective import Rendezvous
    from kvferry.kernels.conformance import ALL_CHECKS, Case, Trial
    from kvferry.kernels.devices import Placement, open_candidate

    torch.set_num_threads(1)
    yield
    backend = open_candidate(exam.candidate, Placement(2, Rendezvous(gpu=exam.gpu_index), exam.options, strict=True))
    trial = Trial(backend, Case.of(exam.needs))
    yield
    for check in exam.checks:
        ALL_CHECKS[check](trial)
        yield


def _main(connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort here is an answer, not a crash to look into
    exam: Exam = pickle.loads(connection.recv_bytes())
    try:
        for _ in _stages(exam):
            connection.send("")
            # If the parent is killed while a kernel hangs, nobody else would end this process.
            faulthandler.dump_traceback_later(exam.candidate.patience + START_SECONDS, exit=True)
    except Exception as error:
        wrong = type(error).__name__ == "WrongNumbers"
        connection.send(f"gave wrong numbers: {error}" if wrong else f"raised {type(error).__name__}: {error}")


if __name__ == "__main__":
    _main(parent_connection())
