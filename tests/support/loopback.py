"""Runs a third party's client in a network of its own, where it can reach one port of our loopback and nothing else.

A relay on each side joins that port to a Unix socket. Run as a program, this file is the inner side.
"""

import asyncio
import fcntl
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache, partial

SET_INTERFACE_FLAGS, UP = 0x8914, 1


@cache
def unshare():
    """The command that makes such a network, or None if this machine allows none."""
    for command in (["unshare", "--net"], ["unshare", "--net", "--map-root-user"]):
        with suppress(OSError):
            if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
                return command
    return None


def run_isolated(command, port, **options):
    """As `subprocess.run`, with its output as text."""

    async def run(path):
        to_server = partial(asyncio.open_connection, "127.0.0.1", port)
        async with await asyncio.start_unix_server(partial(_relay, to_server), path):
            whole = [*unshare(), sys.executable, "-I", __file__, path, str(port), *command]
            return await asyncio.to_thread(
                subprocess.run, whole, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
            )

    with tempfile.TemporaryDirectory(prefix="kvferry-", dir="/tmp") as folder:
        return asyncio.run(run(f"{folder}/socket"))


async def _relay(connect, reader, writer):
    async def copy(source, target):
        with suppress(ConnectionError):
            while chunk := await source.read(1 << 16):
                target.write(chunk)
                await target.drain()
        target.close()

    far_reader, far_writer = await connect()
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))


async def _run_inside(path, port, *command):
    with socket.socket() as control:
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    await asyncio.start_server(partial(_relay, partial(asyncio.open_unix_connection, path)), "127.0.0.1", int(port))
    return (await asyncio.to_thread(subprocess.run, command, timeout=90)).returncode


if __name__ == "__main__":
    sys.exit(asyncio.run(_run_inside(*sys.argv[1:])))
