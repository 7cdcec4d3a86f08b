"""Real processes under real watchdogs. Those that hang are killed, and those that are only slow are not."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvferry.cluster.liveness import watchdog
from kvferry.cluster.liveness.heartbeat import TIMEOUT_VARIABLE, Contact, hang_timeout
from kvferry.cluster.liveness.observer import Loss, Observer
from kvferry.cluster.tasks import Coalesced
from kvferry.engine.errors import ConfigError
from trials.client import wait_for
from trials.servers import watchdog_of

# It runs each line of its input on its event loop, and then prints one.
PROGRAM = """
import asyncio, ctypes, json, os, re, signal, sys, threading, time
from kvferry.cluster.liveness.heartbeat import Heartbeat

def hold_gil(seconds):
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.alarm(seconds)
    try:
        re.match("(a+)+b", "a" * 99)
    except ZeroDivisionError:
        pass

async def main():
    heartbeat = Heartbeat("the subject", "127.0.0.1")
    print(json.dumps(heartbeat.contact), flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        exec(line)
        print("done", flush=True)

asyncio.run(main())
"""


class Subject:
    def __init__(self, popen):
        self.popen, self.process = popen, psutil.Process(popen.pid)
        self.contact = Contact(*json.loads(popen.stdout.readline()))
        self.watchdog = watchdog_of(self.process)

    def run(self, line):
        """Whether it lived through the line."""
        print(line, file=self.popen.stdin, flush=True)
        return self.popen.stdout.readline() == "done\n"

    def kill_watchdog(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.watchdog.kill()

    def cause_of_death(self):
        assert self.popen.wait(60) == -signal.SIGKILL
        return self.popen.stderr.read()


@pytest.fixture
def start_subject(monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "1")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with contextlib.ExitStack() as stack:

        def start():
            popen = stack.enter_context(subprocess.Popen([sys.executable, "-P", "-c", PROGRAM], text=True, **pipes))
            stack.callback(popen.kill)
            subject = Subject(popen)
            stack.callback(subject.kill_watchdog)
            return subject

        yield start


@pytest.fixture
def subject(start_subject):
    return start_subject()


def observe(subject, action):
    """The loss that an observer reports, after an action that begins once it is connected."""

    def is_connected():
        return any(each.status == psutil.CONN_ESTABLISHED for each in subject.watchdog.net_connections())

    async def run():
        loss = asyncio.create_task(Observer(subject.contact).until_lost())
        await asyncio.to_thread(wait_for, is_connected, "the observer to connect")
        await action(loss)
        return await loss

    return asyncio.run(run())


def test_a_stopped_process_is_killed_and_its_observer_told(subject):
    async def stop(_):
        subject.process.suspend()

    assert observe(subject, stop) is Loss.HUNG
    assert f"Killing the subject (pid {subject.popen.pid}): it is stopped." in subject.cause_of_death()


@pytest.mark.parametrize(
    ("line", "cause"),
    [("threading.Event().wait()", "its event loop is blocked"), ("ctypes.PyDLL(None).pause()", "holds the GIL")],
)
def test_a_blocked_event_loop_or_a_deadlock_under_the_gil_is_a_hang(subject, line, cause):
    assert not subject.run(f"heartbeat.follow_loop(); heartbeat._beat(); {line}")
    assert cause in subject.cause_of_death()


def test_long_work_a_wait_for_a_device_and_loading_are_no_hangs(start_subject):
    lines = [
        "heartbeat.follow_loop(); heartbeat._beat(); hold_gil(4)",
        "heartbeat.follow_loop(60); heartbeat._beat(); ctypes.PyDLL(None).sleep(4)",
        "time.sleep(4)",
        "ctypes.PyDLL(None).sleep(4)",
    ]
    subjects = [start_subject() for _ in lines]
    with ThreadPoolExecutor(len(lines)) as threads:
        assert list(threads.map(Subject.run, subjects, lines)) == [True] * len(lines)


def test_an_event_loop_that_spins_is_judged_by_its_own_cpu_time(monkeypatch):
    monkeypatch.setattr(watchdog, "SPIN_TIMEOUTS", 0.05)
    silence = watchdog.Silence(os.getpid(), os.getpid(), 1)
    assert silence.sample() is None
    end = time.thread_time() + 0.1
    while time.thread_time() < end:
        pass
    assert silence.sample() == "its event loop is spinning"


def test_a_pause_of_the_whole_machine_harms_nothing_nor_does_a_watchdogs_death(subject):
    async def pause(loss):
        for process in (subject.watchdog, subject.process):
            process.suspend()
        time.sleep(2.5)  # noqa: ASYNC251 - the observer stalls too
        for process in (subject.watchdog, subject.process):
            process.resume()
        await asyncio.sleep(0.6)
        subject.watchdog.kill()
        await asyncio.to_thread(wait_for, lambda: set(subject.process.children()) - {subject.watchdog}, "another")
        assert subject.run("pass") and not loss.done()
        subject.process.kill()

    assert observe(subject, pause) is Loss.DIED


def test_a_process_that_was_given_up_on_a_silent_node_is_killed_when_it_thaws(subject):
    async def freeze_then_thaw(loss):
        for process in (subject.watchdog, subject.process):
            process.suspend()
        await loss
        for process in (subject.process, subject.watchdog):
            process.resume()

    assert observe(subject, freeze_then_thaw) is Loss.SILENT
    assert "it was given up" in subject.cause_of_death()


def test_only_the_secret_ends_a_process(subject):
    async def send_other_bytes():
        reader, writer = await asyncio.open_connection(subject.contact.host, subject.contact.port)
        with contextlib.closing(writer):
            writer.write(b"x" * len(subject.contact.secret))
            await reader.read()

    asyncio.run(send_other_bytes())
    assert subject.run("pass") and subject.watchdog.status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("given", ["0", "nan", "soon"])
def test_a_bad_timeout_is_refused(monkeypatch, given):
    monkeypatch.setenv(TIMEOUT_VARIABLE, given)
    with pytest.raises(ConfigError, match="1 or more seconds"):
        hang_timeout()


def test_callers_during_a_poll_share_the_next_one():
    runs = []

    async def poll():
        runs.append(None)
        await asyncio.sleep(0.01)

    async def run():
        polling = Coalesced(poll)
        polling.soon()
        await asyncio.sleep(0)
        await asyncio.wait([polling.soon() for _ in range(50)])

    asyncio.run(run())
    assert len(runs) == 2
