"""The form in which KV leaves a replica: units of 16 tokens, free of device, layout, block size and TP size.

Recurrent state leaves as a unit of its own kind.
"""

import math
import struct
from dataclasses import dataclass, replace

import torch
import xxhash
from torch import Tensor

from kvferry.kernels.operands import FP8, FP8_HEADER, U8_HEADER

FORMAT_VERSION = 2  # the newest. A unit has the oldest that can describe it, so that older replicas read it.
MAGIC = b"KVFU"
# A dtype's place here is its number in stored units: add to the end only.
ENCODINGS = (torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8, FP8)
# magic, version, encoding, valid tokens, model identity, prefix key, layer group, layers, KV heads, head size
HEADER = struct.Struct("<4sHBB32s32sHHHH")
STATE_FORMAT_VERSION = 1
STATE_MAGIC = b"KVFS"
# magic, version, encoding, model identity, prefix key, layer group, layers, heads, numbers in a head
STATE_HEADER = struct.Struct("<4sHH32s32sHHII")
CHECKSUM_BYTES = 16  # XXH3: it guards against damage, and SHA-256 would take as long as the transfer
SMALLEST_SCALE = 1e-8
LEAST_FP8_EXPONENT = 127 - 64  # of a scale, as float32 stores it


def to_fp8(data: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 numbers, and a float32 scale for the last dimension: the least power of two that brings it within 448.

    So nothing overflows, and widening is exact. Data that isn't finite gets a scale of NaN.
    """
    largest = data.abs().amax(-1, keepdim=True).float()
    # 448 is 1.75 * 2**8, and a mantissa above 1.75 carries into the exponent.
    exponents = (((largest.view(torch.int32) + 0x1FFFFF) >> 23) - 8).clamp(min=LEAST_FP8_EXPONENT)
    scales = (exponents << 23).view(torch.float32).where(largest.isfinite(), torch.nan)
    return (data / scales).to(FP8), scales


def recoded(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert keys or values between the float types, FP8, and uint8, which is laid out as OpenVINO's kernels read it.

    The last dimension is one head of one token. In 8 bits that is a scale, for uint8 a zero point, and a byte a value.
    """
    if data.dtype == dtype:
        return data
    if data.dtype == torch.uint8:
        header = data[..., :U8_HEADER].clone(memory_format=torch.contiguous_format).view(torch.float32)
        return recoded((data[..., U8_HEADER:] - header[..., 1:]) * header[..., :1], dtype)
    if data.dtype == FP8:
        scales = data[..., :FP8_HEADER].clone(memory_format=torch.contiguous_format).view(torch.float32)
        return recoded(data[..., FP8_HEADER:].float() * scales, dtype)
    if dtype == FP8:
        values, scales = to_fp8(data)
        return torch.cat([scales.view(torch.uint8), values.view(torch.uint8)], -1).view(FP8)
    if dtype != torch.uint8:
        return data.to(dtype)
    lowest, highest = data.float().aminmax(dim=-1, keepdim=True)
    scale = ((highest - lowest) / 255).clamp(min=SMALLEST_SCALE)
    header = torch.cat([scale, -lowest / scale], -1).view(torch.uint8)
    return torch.cat([header, ((data - lowest) / scale).round().clamp(0, 255).to(torch.uint8)], -1)


class BadUnit(ValueError):
    """The bytes are damaged, or belong to another model or format version."""


@dataclass(frozen=True)
class Unit:
    """Up to 16 tokens of one layer group."""

    model: bytes  # 32 bytes of identity
    key: bytes  # of the prefix that it ends, or zeros
    group: int
    data: Tensor  # [layer, k|v, valid token, kv_head, dim]
    scales: Tensor | None = None  # float32 [layer, k|v, valid token, kv_head, 1], with int8 data

    @property
    def tokens(self) -> int:
        return self.data.shape[2]

    def converted(self, encoding: torch.dtype) -> "Unit":
        """In a store's dtype. No store has int8, so that encoding is only read."""
        values = self.data if self.scales is None else self.data * self.scales
        return replace(self, data=recoded(values, encoding), scales=None)

    def to_bytes(self) -> bytes:
        layers, _, tokens, heads, dim = self.data.shape
        version, encoding = 2 if self.data.dtype == FP8 else 1, ENCODINGS.index(self.data.dtype)
        header = HEADER.pack(MAGIC, version, encoding, tokens, self.model, self.key, self.group, layers, heads, dim)
        return _sealed(header, [each for each in (self.data, self.scales) if each is not None])

    @classmethod
    def from_bytes(cls, raw: bytes, model: bytes) -> "Unit":
        body = _checked(raw, MAGIC, HEADER, FORMAT_VERSION)
        _, _, encoding, tokens, owner, key, group, layers, heads, dim = HEADER.unpack_from(body)
        if owner != model:
            raise BadUnit("The KV unit belongs to another model.")
        size = (layers, 2, tokens, heads, dim)
        end = HEADER.size + math.prod(size) * ENCODINGS[encoding].itemsize
        data = torch.frombuffer(bytearray(body[HEADER.size : end]), dtype=ENCODINGS[encoding]).view(size)
        if data.dtype != torch.int8:
            return cls(model, key, group, data)
        scales = torch.frombuffer(bytearray(body[end:]), dtype=torch.float32).view(*size[:4], 1)
        return cls(model, key, group, data, scales)


@dataclass(frozen=True)
class StateUnit:
    """A sequence's recurrent state at one position, in all its recurrent layers."""

    model: bytes
    key: bytes  # of the prefix that led to it, or zeros
    group: int  # a number that no layer group has. With the key, it names the unit in a tier
    data: Tensor  # float32 [layer, head, numbers of a head]

    def to_bytes(self) -> bytes:
        encoding = ENCODINGS.index(self.data.dtype)
        fields = (STATE_MAGIC, STATE_FORMAT_VERSION, encoding, self.model, self.key, self.group, *self.data.shape)
        return _sealed(STATE_HEADER.pack(*fields), [self.data])

    @classmethod
    def from_bytes(cls, raw: bytes, model: bytes) -> "StateUnit":
        body = _checked(raw, STATE_MAGIC, STATE_HEADER, STATE_FORMAT_VERSION)
        _, _, encoding, owner, key, group, *size = STATE_HEADER.unpack_from(body)
        if owner != model:
            raise BadUnit("The KV unit belongs to another model.")
        data = torch.frombuffer(bytearray(body[STATE_HEADER.size :]), dtype=ENCODINGS[encoding])
        return cls(model, key, group, data.view(size))


AnyUnit = Unit | StateUnit


def read_unit(raw: bytes, model: bytes) -> AnyUnit:
    return StateUnit.from_bytes(raw, model) if raw.startswith(STATE_MAGIC) else Unit.from_bytes(raw, model)


def _sealed(header: bytes, tensors: list[Tensor]) -> bytes:
    """The header, the tensors and a checksum of them all."""
    parts = [memoryview(header), *(each.contiguous().view(torch.uint8).numpy().data for each in tensors)]
    checksum = xxhash.xxh3_128()
    for part in parts:
        checksum.update(part)
    return b"".join([*parts, checksum.digest()])


def _checked(raw: bytes, magic: bytes, header: struct.Struct, newest: int) -> memoryview:
    """All but the checksum, if that, the magic and the version are right."""
    body, checksum = memoryview(raw)[:-CHECKSUM_BYTES], raw[-CHECKSUM_BYTES:]
    if len(body) < header.size or not raw.startswith(magic):
        raise BadUnit("This is not a KV unit.")
    if not 1 <= (version := header.unpack_from(body)[1]) <= newest:
        raise BadUnit(f"The KV unit has format version {version}, but this kvferry reads up to {newest}.")
    if xxhash.xxh3_128_digest(body) != checksum:
        raise BadUnit("The KV unit fails its checksum: it is damaged or cut short.")
    return body
