"""Caches block hashes for runs of 32 or 512 blocks, so that a returning conversation hashes only its new blocks."""

from collections.abc import Sequence

from xxhash import xxh3_128_intdigest

from worker.protocol.hashing import hash_chain, pack_hashes, unpack_hashes

STRETCH_BLOCKS = 32
LONG_STRETCHES = 16  # the start of a long prompt is looked up this many at a time
KEPT_STRETCHES = 32_768  # in each of two generations, so that forgetting costs nothing


class HashMemory:
    """A memo for `hash_chain`. A stretch is a run of blocks. Threads may share it: a race can only lose an entry."""

    def __init__(self) -> None:
        self._newer: dict[int, bytes] = {}
        self._older: dict[int, bytes] = {}

    def chain(self, parent: int, packed: bytes, block_bytes: int) -> Sequence[int]:
        """Equals `hash_chain`."""
        if len(packed) < STRETCH_BLOCKS * block_bytes:
            return hash_chain(parent, packed, block_bytes)
        return unpack_hashes(self._hashes(parent, memoryview(packed), block_bytes, STRETCH_BLOCKS * LONG_STRETCHES))

    def _hashes(self, parent: int, packed: memoryview, block_bytes: int, stretch_blocks: int) -> bytes:
        """Stretches of this length are remembered whole, and one that is partly known is made of shorter ones."""
        if stretch_blocks < STRETCH_BLOCKS:
            return pack_hashes(hash_chain(parent, bytes(packed), block_bytes))
        step = stretch_blocks * block_bytes
        shorter_blocks = stretch_blocks // LONG_STRETCHES
        end = len(packed) // step * step
        parts = []
        for start in range(0, end, step):
            stretch = packed[start : start + step]
            key = _key(parent, stretch, block_bytes)
            hashes = self._newer.get(key)
            if hashes is None:
                is_partly_known = _key(parent, stretch[: shorter_blocks * block_bytes], block_bytes) in self._newer
                inner_blocks = shorter_blocks if is_partly_known else 0
                hashes = self._older.get(key) or self._hashes(parent, stretch, block_bytes, inner_blocks)
                self._keep(key, hashes)
            parts.append(hashes)
            parent = int.from_bytes(hashes[-8:], "little")
        parts.append(self._hashes(parent, packed[end:], block_bytes, shorter_blocks))
        return b"".join(parts)

    def _keep(self, key: int, hashes: bytes) -> None:
        if len(self._newer) >= KEPT_STRETCHES:
            self._older = self._newer
            self._newer = {}
        self._newer[key] = hashes


def _key(parent: int, stretch: memoryview, block_bytes: int) -> int:
    return xxh3_128_intdigest(stretch, parent) ^ block_bytes
