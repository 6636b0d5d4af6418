"""Remembers block hashes by long stretches of tokens, so that a returning conversation hashes only its end."""

from collections.abc import Sequence

from xxhash import xxh3_128_intdigest

from worker.protocol.hashing import hash_chain, pack_hashes, unpack_hashes

STRETCH_BLOCKS = 64
KEPT_STRETCHES = 16_384  # in each of two generations, so that forgetting costs nothing


class HashMemory:
    """Threads may share it: a race can only lose an entry."""

    def __init__(self) -> None:
        self._newer: dict[int, bytes] = {}
        self._older: dict[int, bytes] = {}

    def chain(self, parent: int, packed: bytes, block_bytes: int) -> Sequence[int]:
        """Equals `hash_chain`."""
        step = STRETCH_BLOCKS * block_bytes
        if len(packed) < step:
            return hash_chain(parent, packed, block_bytes)
        parts, end = [], len(packed) // step * step
        for start in range(0, end, step):
            stretch = packed[start : start + step]
            key = xxh3_128_intdigest(stretch, parent)
            hashes = self._newer.get(key)
            if hashes is None:
                hashes = self._older.get(key) or pack_hashes(hash_chain(parent, stretch, block_bytes))
                self._keep(key, hashes)
            parts.append(hashes)
            parent = int.from_bytes(hashes[-8:], "little")
        parts.append(pack_hashes(hash_chain(parent, packed[end:], block_bytes)))
        return unpack_hashes(b"".join(parts))

    def _keep(self, key: int, hashes: bytes) -> None:
        if len(self._newer) >= KEPT_STRETCHES:
            self._older, self._newer = self._newer, {}
        self._newer[key] = hashes
