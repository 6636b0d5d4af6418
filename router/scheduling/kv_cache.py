"""One worker's KV cache as the router knows it, and the hits that follow from that."""

from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from worker.protocol.feed import Announcement, Change, Coverage, HitLimits, Status, checkpoint_hash

from .directory import Listing
from .drift import Drift, PredictedHit
from .fading_sum import FadingSum
from .index import HASH_BYTES, BlockIndex, leading
from .prefill import HOST_TOKEN_WORK, prefill_work
from .request import Chain, TokenizedRequest
from .speculative import SpeculativeEntry, SpeculativeIndex
from .usable_hit import UsableHit

if TYPE_CHECKING:
    from .worker_view import WorkerView

APPROXIMATE_BLOCK_SIZE = 16
APPROXIMATE_CAPACITY_TOKENS = 1 << 19
CONFIRMATION_WAIT_S = 5.0  # how long after its first token a prompt may take to show in the feed
INFLOW_HALF_LIFE_S = 60.0

Quality = Literal["exact", "partial", "approximate"]


class Match(Struct):
    """How much of a request one worker is expected to have cached."""

    request: TokenizedRequest  # as this worker tokenizes it
    tokens: int  # all that the worker is expected to find
    confirmed_tokens: int  # those that its feed lists
    host_tokens: int  # those that must first be copied from the host tier
    work: float  # the prefill that is left to do, in the unit of `prefill_work`
    unusable_tokens: int = 0  # cached beyond `tokens`, where the engine cannot resume
    copied_tokens: int = 0  # the last of `tokens`, which it first copies from `source`
    source: "WorkerView | None" = None
    is_received: bool = False  # a prefill worker sends it all the rest
    transfer_s: float = 0.0  # for either; 0 for a copy that is made to learn its time

    @property
    def own_tokens(self) -> int:
        return self.tokens - self.copied_tokens


class KvCacheState:
    """Predicts a worker's cache hits from two indexes: a copy of its feed, and the speculative one of what was sent.

    The worker's `Member` reports what the worker says of its cache. Scheduling reports the requests that go there.
    """

    def __init__(self) -> None:
        self.block_size = APPROXIMATE_BLOCK_SIZE
        self.capacity_tokens = 0  # on the device; 0 while unknown
        self.host_capacity_tokens = 0
        self.index: BlockIndex | None = None
        self.speculative = SpeculativeIndex()
        self.current = False  # whether the index is following the feed now
        self.comparable = True  # false when the worker's tokenizer or template is not the router's
        self.coverage = Coverage.EXACT
        self.drift = Drift()
        self.usable = UsableHit(HitLimits())
        self.evicted_blocks = 0  # that its feed has removed while this router followed it, resets aside
        self.checkpoints = 0  # how many of the index's hashes are not blocks
        # Tokens stored lately. The more there are for its size, the younger the blocks that a cache evicts.
        self.inflow = FadingSum(INFLOW_HALF_LIFE_S)
        self._listing: Listing | None = None  # for whichever index it has

    def list_in(self, indexed: Listing | None, pending: Listing | None, presumed: Listing | None) -> None:
        """From now on, these hold every block that `match` could count."""
        self._listing = indexed
        self._replace_index(self.index)
        self.speculative.list_in(pending, presumed)

    @property
    def quality(self) -> Quality:
        if self.index is None or not self.comparable or self.coverage is Coverage.NONE:
            return "approximate"
        return "exact" if self.current and self.coverage is Coverage.EXACT and not self.drift.cause else "partial"

    @property
    def cached_blocks(self) -> int:
        return max(0, self.index.blocks - self.checkpoints) if self.index else len(self.speculative.presumed)

    def has_unused(self, tokens: int) -> bool:
        """Whether it is known to take so many more tokens without evicting."""
        return self.cached_blocks * self.block_size + tokens <= self.capacity_tokens

    @property
    def _trusted_index(self) -> BlockIndex | None:
        return self.index if self.comparable and not self.drift.cause else None

    def match(self, request: TokenizedRequest, now_s: float) -> Match:
        speculative = self.speculative
        if now_s >= speculative.next_expiry_s or self.drift.unexplained:
            self.advance(now_s)
        size = self.block_size
        index = self._trusted_index
        tokens = confirmed_tokens = host_tokens = unusable_tokens = 0
        work = 0.0
        for chain in request.chains(size):
            hashes = chain.hashes
            end = chain.hittable
            confirmed = leading(hashes, index.tiers, 0, end) if index else 0
            held = confirmed
            # Presumed blocks count only where the feed may be silent: it is not exact, or they follow an image.
            if speculative.presumed and (self.quality != "exact" or confirmed >= request.true_tokens // size):
                held = leading(hashes, speculative.presumed, confirmed, end)
            none_presumed = held == confirmed
            if speculative.pending:
                held = leading(hashes, speculative.pending, held, end)
            if self.usable.limited:
                usable = self._usable_blocks(hashes, held, index if none_presumed else None, speculative.pending)
                confirmed = min(usable, self._usable_blocks(hashes, confirmed, index))
                unusable_tokens += (held - usable) * size
                held = usable
            on_host = confirmed - index.device_blocks(hashes, confirmed) if index and index.host_blocks else 0
            tokens += held * size
            confirmed_tokens += confirmed * size
            host_tokens += on_host * size
            work += prefill_work(held * size, chain.tokens) + HOST_TOKEN_WORK * on_host * size
        return Match(request, tokens, confirmed_tokens, host_tokens, work, unusable_tokens)

    def may_hold(self, block_hash: int) -> bool:
        """Whether `match` could count the block."""
        if self.index and self.index.tiers[block_hash]:
            return True
        return block_hash in self.speculative.presumed or block_hash in self.speculative.pending

    def advance(self, now_s: float) -> None:
        """Does what has fallen due: pending blocks expire, and misses that the feed has not explained are drift."""
        if now_s >= self.speculative.next_expiry_s:
            self.speculative.drop_expired(now_s)
        self.drift.judge_unexplained(now_s)

    # What the worker and its feed say.

    def note_announcement(self, worker: Announcement) -> None:
        if worker.block_size not in (0, self.block_size):
            self.forget()
            self.block_size = worker.block_size
        if worker.hit_limits != self.usable.limits:
            self.usable = UsableHit(worker.hit_limits)
        self.capacity_tokens = worker.capacity_tokens
        self.host_capacity_tokens = worker.host_capacity_tokens

    def note_status(self, status: Status) -> None:
        self.checkpoints = status.load.checkpoints
        self.coverage = status.coverage if status.worker.block_size else Coverage.NONE

    def set_comparable(self, comparable: bool) -> None:
        self.comparable = comparable

    def install(self, index: BlockIndex, now_s: float) -> None:
        """Replaces the index with a whole snapshot."""
        if self.index and self.index.epoch != index.epoch:
            self.forget()
        if self.index is None:
            self._note_inflow(index.blocks, now_s)
        self._replace_index(index)
        self.resume()

    def apply(self, change: Change, now_s: float) -> bool:
        """False for a change that the index ignores."""
        assert self.index is not None
        blocks_before = self.index.blocks
        if not self.index.apply(change):
            return False
        self._note_inflow(self.index.blocks - blocks_before + len(change.gone) // HASH_BYTES, now_s)
        self._drop_confirmed()
        if change.reset:
            if self._trusted_index:
                self.speculative.drop_answered()
            self.speculative.clear_presumed()
            self.drift.note_removal(None)
        elif change.gone:
            self.evicted_blocks += len(change.gone) // HASH_BYTES
            self.drift.note_removal(self.index)
        return True

    def pause(self) -> None:
        """The feed cannot be read. The index stays in use, though it grows stale."""
        self.current = False

    def resume(self) -> None:
        """The index has caught up with the feed."""
        self.current = True
        self._drop_confirmed()

    def invalidate(self) -> None:
        """The index has missed changes, so it is dropped."""
        self._replace_index(None)
        self.current = False
        self.drift.note_removal(None)

    def forget(self) -> None:
        """The worker has lost its cache."""
        self.invalidate()
        self.inflow.clear()
        self.speculative.clear()

    # The life of a request: `predict_hit` and `add_pending`, then `note_computed` or `drop_pending`, then `check`.

    def predict_hit(self, match: Match) -> PredictedHit | None:
        """What the index says of a request that is being sent, even while it is not trusted. None if it cannot say."""
        request = match.request
        if not (self.index and self.current and request.exact and len(request.prompts) == 1):
            return None
        if self.quality == "approximate":
            return None
        size = self.block_size
        [chain] = request.chains(size)
        listed = leading(chain.hashes, self.index.tiers, 0, chain.hittable)
        held_tokens = max(match.tokens + match.unusable_tokens, listed * size)
        expected_tokens = held_tokens if self.coverage is Coverage.EXACT else request.tokens
        last_hash = chain.hashes[listed - 1] if listed else None
        hit = PredictedHit(request.tokens, listed * size, expected_tokens, last_hash, chain.hashes)
        if self.usable.limited:
            self._apply_hit_limits(hit, listed)
        self.drift.watch(hit)
        return hit

    def add_pending(self, request: TokenizedRequest) -> list[SpeculativeEntry]:
        """Counts a request's new blocks as cached from now on, so that the next one with its prefix follows it."""
        speculative = self.speculative
        index = self._trusted_index
        held = index.tiers if index else speculative.presumed
        entries = []
        for chain in request.chains(self.block_size):
            known_blocks = leading(chain.hashes, held, 0, len(chain.hashes))
            if index and self.usable.limits.checkpoints:
                for checkpoint in self._new_checkpoints(chain, known_blocks):
                    if checkpoint not in held:
                        entries.append(speculative.add_pending([checkpoint]))
            if known_blocks < len(chain.hashes):
                entries.append(speculative.add_pending(chain.hashes[known_blocks:]))
        return entries

    def drop_pending(self, entries: list[SpeculativeEntry]) -> None:
        """The request ended before its first token."""
        self.speculative.drop_pending(entries)

    def confirms(self, request: TokenizedRequest) -> bool:
        """Whether the feed will list the request's blocks."""
        return request.exact and self.quality == "exact"

    def note_computed(self, request: TokenizedRequest, entries: list[SpeculativeEntry], now_s: float) -> None:
        """The worker has answered, so it holds the prompt. Its blocks wait for the feed, or else become presumed."""
        self._note_inflow(len(request.prompts), now_s)  # the last, partial block takes a slot that no feed shows
        if self.confirms(request):
            self.speculative.expire_at(entries, now_s + CONFIRMATION_WAIT_S)
            return
        self._presume(request)
        if not self.current or self.coverage is Coverage.NONE:
            self._note_inflow(sum(len(entry.hashes) for entry in entries), now_s)
        self.speculative.drop_pending(entries)

    def check(
        self,
        request: TokenizedRequest,
        hit: PredictedHit,
        prompt_tokens: int | None,
        cached_tokens: int | None,
        now_s: float,
    ) -> None:
        """Compares a predicted hit with the counts in the worker's reply."""
        if hit.listed_tokens and cached_tokens is not None and not hit.evicted:
            self.usable.note_reply(hit.listed_tokens, cached_tokens, self.block_size)
        if not self.drift.check(hit, prompt_tokens, cached_tokens, self.block_size, now_s):
            self._presume(request)  # so that it still matches if the index loses its trust

    def _replace_index(self, index: BlockIndex | None) -> None:
        if self.index:
            self.index.list_in(None)
        if index:
            index.list_in(self._listing)
        self.index = index

    def _presume(self, request: TokenizedRequest) -> None:
        capacity_tokens = (self.capacity_tokens + self.host_capacity_tokens) or APPROXIMATE_CAPACITY_TOKENS
        for chain in request.chains(self.block_size):
            self.speculative.presume(chain.hashes, capacity_tokens // self.block_size)

    def _usable_blocks(self, hashes: Sequence[int], held: int, index: BlockIndex | None, *more: Container[int]) -> int:
        """Without an index, nothing is known of checkpoints."""
        return self.usable.blocks(hashes, held, index.tiers, *more) if index else self.usable.blocks(hashes, held)

    def _apply_hit_limits(self, hit: PredictedHit, listed: int) -> None:
        size = self.block_size
        usable = self._usable_blocks(hit.hashes, listed, self.index)
        hit.listed_tokens = listed * size
        hit.indexed_tokens = self.usable.sure_tokens(usable * size, size)
        if self.usable.limits.checkpoints and usable:
            hit.checkpoint = checkpoint_hash(hit.hashes[usable - 1])

    def _new_checkpoints(self, chain: Chain, known_blocks: int) -> set[int]:
        """An engine keeps one at the end of a prompt, and one at the branch point from what is cached."""
        held = leading(chain.hashes, self.speculative.pending, known_blocks, len(chain.hashes))
        branch_point = min(chain.hittable, held)
        ends = [blocks - self.usable.dropped_blocks for blocks in (branch_point, chain.hittable)]
        return {checkpoint_hash(chain.hashes[blocks - 1]) for blocks in ends if blocks > 0}

    def _drop_confirmed(self) -> None:
        if self.speculative.pending:
            index = self._trusted_index
            if index:
                self.speculative.drop_confirmed(index.tiers)

    def _note_inflow(self, blocks: int, now_s: float) -> None:
        self.inflow.add(blocks * self.block_size, now_s)
