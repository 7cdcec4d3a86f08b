"""Tries each new grammar in a child process.

llguidance's own limits miss some costs: a long chain of `$ref`s overflows its stack, and thousands of optional
properties take it many seconds.
"""

import os
import queue
import signal
import threading
from functools import lru_cache
from multiprocessing.connection import Connection

from kvferry.engine.errors import InvalidRequest
from kvferry.engine.sampling.grammars import Grammars
from kvferry.kernels.children import Child

CPU_SECONDS = 0.8
STACK_BYTES = 1 << 20  # less than any thread that later compiles it has


class GrammarCheck:
    """Any thread may call it. Each that does at the same time gets a child of its own."""

    def __init__(self, grammars: Grammars) -> None:
        self.grammars = grammars
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        self._problem = lru_cache(64)(self._ask)

    def __call__(self, grammar: str, param: str) -> str:
        if problem := self._problem(grammar):
            message = f"The constraint is invalid, unsupported or too costly: {problem}. Correct or simplify it."
            raise InvalidRequest(message, param)
        return grammar

    def _ask(self, grammar: str) -> str | None:
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = Child(_serve)
            child.connection.send(self.grammars.arguments)
        child.connection.send(grammar)
        problem: str | None = child.connection.recv()
        self._idle.put(child)
        return problem


def _serve(parent: Connection) -> None:
    """Forks for each grammar, so that one that kills its process doesn't cost the vocabulary."""
    grammars = Grammars(*parent.recv())
    threading.stack_size(STACK_BYTES)
    while True:
        grammar = parent.recv()
        if (pid := os.fork()) == 0:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            thread = threading.Thread(target=_answer, args=(parent, grammars, grammar))
            thread.start()
            thread.join()
            os._exit(1)
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            slow = status == -signal.SIGPROF
            parent.send(f"it takes over {CPU_SECONDS} s to compile" if slow else "it is nested too deeply to compile")


def _answer(parent: Connection, grammars: Grammars, grammar: str) -> None:
    problem = grammars.problem(grammar)
    signal.setitimer(signal.ITIMER_PROF, 0)
    parent.send(problem)
    os._exit(0)
