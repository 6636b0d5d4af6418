"""Hits, misses and thrash of one cache."""

from msgspec import Struct

from ..protocol.hashing import hittable_blocks
from ..protocol.thrash import ThrashWindow
from .blocks import TokenChain
from .history import CACHE_MULTIPLES
from .pool import BlockPool


class Hit(Struct, frozen=True):
    """The prompt tokens that a request found cached, by tier."""

    device: int = 0
    host: int = 0

    @property
    def tokens(self) -> int:
        return self.device + self.host


class CacheStats(Struct):
    """Counts since the worker started, and the cache's present state."""

    hit_tokens: int
    host_hit_tokens: int
    miss_tokens: int
    thrash_tokens: int
    evicted_blocks: int
    cached_blocks: int
    pinned_blocks: int
    capacity_blocks: int
    host_capacity_blocks: int
    block_size: int
    thrashing: bool
    hit_rate: float | None
    estimated_hit_rate: dict[str, float | None]  # by multiple of the cache's size: "1.5x", "2x", "4x"


class HitCounter:
    """Counts each admitted prompt's hit, and what a cache 1.5, 2 or 4 times as large would have hit."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._prompt_tokens = 0
        self._device_tokens = 0
        self._host_tokens = 0
        self._recoverable_tokens = [0] * len(CACHE_MULTIPLES)
        self._window = ThrashWindow()

    def recoverable_blocks(self, chain: TokenChain, matched_blocks: int) -> list[int]:
        """Ask before the request takes its slots: the evictions that it causes are not its own misses."""
        hittable = hittable_blocks(len(chain.tokens), chain.block_size)
        return self._pool.history.recoverable_blocks(chain.hashes[matched_blocks:hittable])

    def record(self, prompt_tokens: int, hit: Hit, recoverable_blocks: list[int], now_s: float) -> None:
        pool = self._pool
        self._prompt_tokens += prompt_tokens
        self._device_tokens += hit.device
        self._host_tokens += hit.host
        for index, blocks in enumerate(recoverable_blocks):
            self._recoverable_tokens[index] += blocks * pool.block_size
        capacity_tokens = (pool.device_blocks + pool.host_blocks) * pool.block_size
        self._window.record(prompt_tokens, recoverable_blocks[-1] * pool.block_size, capacity_tokens, now_s)

    def stats(self, pinned_blocks: int, now_s: float) -> CacheStats:
        hit_tokens = self._device_tokens + self._host_tokens
        return CacheStats(
            hit_tokens=hit_tokens,
            host_hit_tokens=self._host_tokens,
            miss_tokens=self._prompt_tokens - hit_tokens,
            thrash_tokens=self._recoverable_tokens[-1],
            evicted_blocks=self._pool.history.evicted_blocks,
            cached_blocks=len(self._pool.cached),
            pinned_blocks=pinned_blocks,
            capacity_blocks=self._pool.device_blocks,
            host_capacity_blocks=self._pool.host_blocks,
            block_size=self._pool.block_size,
            thrashing=self._window.thrashing(now_s),
            hit_rate=self._share(hit_tokens),
            estimated_hit_rate={
                f"{multiple:g}x": self._share(hit_tokens + tokens)
                for multiple, tokens in zip(CACHE_MULTIPLES, self._recoverable_tokens, strict=True)
            },
        )

    def _share(self, tokens: int) -> float | None:
        return tokens / self._prompt_tokens if self._prompt_tokens else None
