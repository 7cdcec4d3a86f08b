import asyncio

import pytest

from kvferry.cluster import dock


def exchange(name, seconds=5, address=lambda real: real):
    called = []

    async def echo(word):
        called.append(word)
        return word, [b"x" * (1 << 20), b""]

    async def broken(word):
        raise KeyError(word)

    async def run():
        server = dock.Dock({"echo": echo, "broken": broken, "stuck": lambda word: asyncio.sleep(60)})
        await server.open("127.0.0.1")
        try:
            return await dock.call(address(server.address), name, seconds, word="hi")
        except dock.DockError as error:
            assert not called and server.address.rpartition(":")[2] not in str(error)
            raise
        finally:
            server.close()

    return asyncio.run(run())


def test_a_reply_has_a_value_and_raw_parts():
    assert exchange("echo") == ("hi", [b"x" * (1 << 20), b""])


def test_a_caller_without_the_secret_gets_nothing():
    with pytest.raises(dock.DockError):
        exchange("echo", address=lambda real: real[: -dock.SECRET_BYTES] + "z" * dock.SECRET_BYTES)


@pytest.mark.parametrize(("name", "reason"), [("broken", "KeyError"), ("stuck", "TimeoutError")])
def test_a_failure_or_a_timeout_is_a_dock_error(name, reason):
    with pytest.raises(dock.DockError, match=reason):
        exchange(name, seconds=1)
