"""How much of a cached prefix an engine can use, where hybrid layers or speculation make that less than all of it."""

from collections.abc import Container, Sequence

from worker.protocol.feed import HitLimits, checkpoint_hash

DROP_REPLIES = 2  # this many more hits that are one block short than whole ones show that the engine drops a block


class UsableHit:
    """One worker's limits. Its sidecar can tell that it speculates, but only replies show if that costs a block."""

    def __init__(self, limits: HitLimits) -> None:
        self.limits = limits
        self.limited = limits.hybrid or limits.speculative
        # Speculation moves a hybrid model's checkpoints in ways that its events do not show.
        self.only_bounded = limits.hybrid and (limits.speculative or not limits.checkpoints)
        self._short_replies = 0

    @property
    def dropped_blocks(self) -> int:
        """How many blocks at the end of a hit the engine computes again."""
        return 1 if self._short_replies >= DROP_REPLIES else 0

    def blocks(self, hashes: Sequence[int], held: int, *indexes: Container[int]) -> int:
        """How many of the `held` leading blocks it can use. `indexes` list the checkpoints, if they are known."""
        usable = max(0, held - self.dropped_blocks)
        return last_checkpoint(hashes, usable, indexes) if indexes and self.limits.checkpoints else usable

    def sure_tokens(self, tokens: int, block_size: int) -> int:
        """How much of a usable hit the engine must find, unless the index is wrong."""
        if self.only_bounded:
            return 0
        may_drop = self.limits.speculative and not self.dropped_blocks
        return max(0, tokens - block_size) if may_drop else tokens

    def note_reply(self, held_tokens: int, cached_tokens: int, block_size: int) -> None:
        if not (self.limits.speculative and held_tokens):
            return
        if cached_tokens == held_tokens - block_size:
            self._short_replies = min(2 * DROP_REPLIES, self._short_replies + 1)
        elif cached_tokens == held_tokens:
            self._short_replies = max(0, self._short_replies - 1)


def last_checkpoint(hashes: Sequence[int], held: int, indexes: Sequence[Container[int]]) -> int:
    """The most leading blocks, up to `held`, that end at a listed checkpoint."""
    for blocks in range(held, 0, -1):
        checkpoint = checkpoint_hash(hashes[blocks - 1])
        for index in indexes:
            if checkpoint in index:
                return blocks
    return 0
