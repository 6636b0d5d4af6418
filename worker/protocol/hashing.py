"""Block hashes: the names that every process gives to a cached prefix.

They are part of the stored format. `tests/worker/protocol/test_hashing.py` fixes them with golden vectors.
"""

import struct
import sys
from array import array
from collections.abc import Iterable, Sequence

from xxhash import xxh3_64_intdigest

_ROOT_LABEL = b"warmroute/1"
TOKEN_BYTES = 4


def chain_root(salt: str | None = None, adapter: str | None = None) -> int:
    """The parent of a prompt's first block. Length prefixes keep ("ab", "c") apart from ("a", "bc")."""
    parts = [(text or "").encode() for text in (salt, adapter)]
    return xxh3_64_intdigest(_ROOT_LABEL + b"".join(struct.pack("<I", len(part)) + part for part in parts))


def pack_tokens(tokens: Iterable[int]) -> bytes:
    return _little_endian(array("I", tokens)).tobytes()


def unpack_tokens(packed: bytes) -> "array[int]":
    return _little_endian(array("I", packed))


def hash_block(parent: int, packed_tokens: bytes) -> int:
    return xxh3_64_intdigest(packed_tokens, parent)


def hash_chain(parent: int, packed: bytes, block_bytes: int) -> list[int]:
    """One hash for each full block of `packed`, each seeded with the one before."""
    blocks = struct.iter_unpack(f"{block_bytes}s", packed[: len(packed) - len(packed) % block_bytes])
    return [parent := xxh3_64_intdigest(block, parent) for (block,) in blocks]


def block_hashes(
    tokens: Sequence[int], block_size: int = 16, *, salt: str | None = None, adapter: str | None = None
) -> list[int]:
    """The 64-bit hash of each full block of `tokens`. A hash names its block and everything before it."""
    if block_size < 1:
        raise ValueError(f"block_size must be at least 1, not {block_size}")
    return hash_chain(chain_root(salt, adapter), pack_tokens(tokens), block_size * TOKEN_BYTES)


def hittable_blocks(prompt_tokens: int, block_size: int) -> int:
    """How many blocks a prompt can hit: its last token is always computed, for the logits."""
    return max(0, prompt_tokens - 1) // block_size


def format_hash(block_hash: int) -> str:
    """The 16 hex digits that routes and headers show."""
    return f"{block_hash:016x}"


def pack_hashes(hashes: Iterable[int]) -> bytes:
    return _little_endian(array("Q", hashes)).tobytes()


def unpack_hashes(packed: bytes) -> Sequence[int]:
    return _little_endian(array("Q", packed))


def _little_endian(values: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        values.byteswap()
    return values
