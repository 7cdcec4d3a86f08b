import struct

import pytest
import torch
import xxhash

from kvferry.kernels.operands import FP8
from kvferry.kernels.portable import ENCODINGS, BadUnit, Unit

MODEL, KEY = bytes(range(32)), bytes(range(32, 64))


def unit(encoding=torch.float32, tokens=16):
    data = torch.randn(3, 2, tokens, 2, 12, generator=torch.Generator().manual_seed(0))
    if encoding == torch.int8:  # which is only ever read
        scales = data.abs().amax(-1, keepdim=True) / 127
        return Unit(MODEL, KEY, 1, (data / scales).round().to(encoding), scales)
    return Unit(MODEL, KEY, 1, data).converted(encoding)


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_a_round_trip_is_exact(encoding, tokens):
    sent = unit(encoding, tokens)
    received = Unit.from_bytes(sent.to_bytes(), MODEL)
    assert (received.key, received.group, received.tokens) == (KEY, 1, tokens)
    assert torch.equal(received.data.view(torch.uint8), sent.data.view(torch.uint8))
    assert torch.equal(received.converted(torch.float32).data, sent.converted(torch.float32).data)


@pytest.mark.parametrize("encoding", ENCODINGS[1:], ids=str)
def test_import_converts_the_encoding(encoding):
    torch.testing.assert_close(
        unit(encoding).converted(torch.float32).data, unit().data, atol=0.02, rtol=(encoding == FP8) / 16
    )


def test_format_version_1_is_as_documented():
    header = b"KVFU" + struct.pack("<HBB", 1, 0, 1) + MODEL + KEY + struct.pack("<4H", 5, 1, 1, 2)
    body = header + struct.pack("<4f", 1, 2, 3, 4)
    stored = body + xxhash.xxh3_128_digest(body)
    read = Unit.from_bytes(stored, MODEL)
    assert (read.group, read.data.tolist()) == (5, [[[[[1, 2]]], [[[3, 4]]]]])
    assert read.to_bytes() == stored


def test_format_version_2_is_as_documented():
    header = b"KVFU" + struct.pack("<HBB", 2, 5, 1) + MODEL + KEY + struct.pack("<4H", 5, 1, 1, 2 + 4)
    body = header + struct.pack("<f2Bf2B", 0.5, 0x38, 0xFE, 4, 0x01, 0x3C)
    stored = body + xxhash.xxh3_128_digest(body)
    read = Unit.from_bytes(stored, MODEL)
    assert read.converted(torch.float32).data.flatten().tolist() == [0.5, -224, 2**-7, 6]
    assert read.to_bytes() == stored


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda raw: raw[:200] + bytes([raw[200] ^ 1]) + raw[201:], "checksum"),
        (lambda raw: raw[:-1], "checksum"),
        (lambda raw: b"", "not a KV unit"),
        (lambda raw: raw[:4] + b"\x03" + raw[5:], "format version 3"),
        (lambda raw: Unit(KEY, KEY, 1, unit().data).to_bytes(), "another model"),
    ],
)
def test_a_bad_unit_is_refused_with_the_reason(spoil, reason):
    with pytest.raises(BadUnit, match=reason):
        Unit.from_bytes(spoil(unit().to_bytes()), MODEL)
