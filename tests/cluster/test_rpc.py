import asyncio
from collections import namedtuple

import pytest

from kvferry.cluster.kv_transfer import rpc

Echo, Broken, Stuck = (namedtuple(name, "word") for name in ("Echo", "Broken", "Stuck"))


def exchange(kind, seconds=5, address=lambda real: real):
    called = []

    async def echo(word):
        called.append(word)
        return word, [b"x" * (1 << 20), b""]

    async def broken(word):
        raise KeyError(word)

    async def run():
        server = rpc.RpcServer({Echo: echo, Broken: broken, Stuck: lambda word: asyncio.sleep(60)})
        await server.open("127.0.0.1")
        try:
            return await rpc.call(address(server.address), kind("hi"), seconds)
        except rpc.RpcError as error:
            assert not called and server.address.rpartition(":")[2] not in str(error)
            raise
        finally:
            server.close()

    return asyncio.run(run())


def test_a_reply_has_a_value_and_raw_parts():
    assert exchange(Echo) == ("hi", [b"x" * (1 << 20), b""])


def test_a_caller_without_the_secret_gets_nothing():
    with pytest.raises(rpc.RpcError):
        exchange(Echo, address=lambda real: real[: -rpc.SECRET_BYTES] + "z" * rpc.SECRET_BYTES)


@pytest.mark.parametrize(("kind", "reason"), [(Broken, "KeyError"), (Stuck, "TimeoutError")])
def test_a_failure_or_a_timeout_is_an_rpc_error(kind, reason):
    with pytest.raises(rpc.RpcError, match=reason):
        exchange(kind, seconds=1)
