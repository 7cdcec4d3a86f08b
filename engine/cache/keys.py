"""Names for prefixes, the same on every replica of a model whatever its block size."""

import hashlib
import struct
from collections.abc import Sequence

KEY_TOKENS = 16
NO_KEY = bytes(32)  # of a unit that belongs to one sequence, and is in no prefix index
STATE = 0xFFFF  # stands for a layer group in the name of recurrent state. It is part of the stored formats
_PACK = struct.Struct(f"<{KEY_TOKENS}I").pack


class PrefixKeys:
    """A SHA-256 chain over the model's identity, the request's adapter and salt, and the tokens, 16 at a time."""

    def __init__(self, identity: bytes, salt: str | None, adapter: str | None = None) -> None:
        salted = b"" if salt is None else b"salt:" + salt.encode(errors="surrogatepass")
        adapted = b"" if adapter is None else b"adapter:" + adapter.encode()  # a digest, so of a fixed length
        model = hashlib.sha256(identity).digest() + adapted
        self._chain = [hashlib.sha256(b"kvferry prefix 1" + model + salted).digest()]

    def assume(self, keys: list[bytes]) -> None:
        """Take the keys of tokens that we don't have."""
        self._chain[1:] = keys

    def between(self, tokens: Sequence[int], first: int, end: int) -> list[bytes]:
        """A key for each whole 16 of the tokens `first` to `end`. `tokens` may only have grown since the last call."""
        chain = self._chain
        for start in range((len(chain) - 1) * KEY_TOKENS, end - KEY_TOKENS + 1, KEY_TOKENS):
            chain.append(hashlib.sha256(chain[-1] + _PACK(*tokens[start : start + KEY_TOKENS])).digest())
        return chain[first // KEY_TOKENS + 1 : end // KEY_TOKENS + 1]
