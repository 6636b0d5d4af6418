"""Reads cached blocks for a peer, and takes a peer's blocks into the host tier.

Both go in batches, each between two steps. A block is listed as soon as its step is planned, and that order is what
keeps a reader from seeing it before it has been computed.
"""

import time
from concurrent.futures import Future
from functools import partial
from typing import Self

from ..cache.blocks import Block, TokenChain
from ..protocol.hashing import hittable_blocks
from .engine import Engine

BATCH_BYTES = 32 << 20  # a few milliseconds of copying


def batch_blocks(engine: Engine) -> int:
    return max(1, BATCH_BYTES // engine.runner.block_bytes)


class BlockExport:
    """Follows a chain through the cache from `first_block` on. Every block's tokens and salt must be the chain's."""

    def __init__(self, engine: Engine, chain: TokenChain, first_block: int, kv_identity: str) -> None:
        self._engine = engine
        self._chain = chain
        self._index = first_block
        self._identity = kv_identity
        with engine.loop.scheduler() as scheduler:
            before = scheduler.pool.match(chain, min(first_block, len(chain.hashes)))
        self._parent: Block | None = before[-1] if before else None
        self._end = len(chain.hashes) if len(before) == first_block else 0

    def next_batch(self) -> Future[list[bytes]]:
        """Empty once the chain ends, or its next block is not cached."""
        return self._engine.loop.between_steps(self._read)

    def _read(self) -> list[bytes]:
        if self._identity != self._engine.runner.kv_identity:
            return []
        places = []
        with self._engine.loop.scheduler() as scheduler:
            pool = scheduler.pool
            for index in range(self._index, min(self._end, self._index + batch_blocks(self._engine))):
                block = pool.cached.get(self._chain.hashes[index])
                if block is None or not block.holds(self._chain, index, self._parent):
                    break
                places.append(pool.copies.locate(block.tier, block.slot))
                self._parent = block
        self._index += len(places)
        return self._engine.runner.read_blocks(places)


class BlockImport:
    """Holds host slots for the blocks that a chain lacks. On leaving, those that were filled enter the cache."""

    def __init__(self, engine: Engine, chain: TokenChain) -> None:
        self.first_block = 0
        self.entered_blocks = 0
        self.kv_identity = engine.runner.kv_identity
        self._engine = engine
        self._chain = chain
        self._slots: list[int] = []
        self.filled_blocks = 0

    @property
    def wanted_blocks(self) -> int:
        return len(self._slots)

    def reserve(self, most_tokens: int) -> Self:
        """For the blocks within the chain's first `most_tokens`."""
        chain = self._chain
        end = min(hittable_blocks(len(chain.tokens), chain.block_size), most_tokens // chain.block_size)
        with self._engine.loop.scheduler() as scheduler:
            self.first_block = len(scheduler.lookup(chain))
            self._slots = scheduler.pool.reserve_host_slots(chain, end - self.first_block)
        return self

    def write(self, blocks: list[bytes]) -> Future[None]:
        """The next blocks, in order."""
        return self._engine.loop.between_steps(partial(self._write, blocks))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._engine.loop.scheduler() as scheduler:
            pool = scheduler.pool
            now_s = time.monotonic()
            usable_blocks = self.filled_blocks if self.kv_identity == self._engine.runner.kv_identity else 0
            self.entered_blocks = pool.enter(self._chain, self.first_block, self._slots, usable_blocks, now_s)
            self._slots = []

    def _write(self, blocks: list[bytes]) -> None:
        """If the import ends meanwhile, its slots still get no other content before the next step."""
        with self._engine.loop.scheduler():
            slots = self._slots[self.filled_blocks : self.filled_blocks + len(blocks)]
        self._engine.runner.write_host_blocks(slots, blocks[: len(slots)])
        self.filled_blocks += len(slots)
