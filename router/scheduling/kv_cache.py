"""One worker's cache as the router knows it: its index, and the prompts on their way there."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from typing import Literal

from msgspec import Struct

from worker.protocol.feed import Change, Coverage, HitLimits, checkpoint_hash

from .drift import Drift, Promise
from .index import BlockIndex, leading
from .prefill import HOST_TOKEN_WORK, prefill_work
from .request import Chain, TokenizedRequest
from .sent import SentIndex
from .usable_hit import UsableHit

APPROXIMATE_BLOCK_SIZE = 16
APPROXIMATE_CAPACITY_TOKENS = 1 << 19
CLAIM_GRACE_S = 5.0  # how long after its first token a prompt may take to show in the feed
INFLOW_HALF_LIFE_S = 60.0

Quality = Literal["exact", "partial", "approximate"]


class Match(Struct):
    request: TokenizedRequest  # as this worker tokenizes it
    tokens: int  # all that the worker is expected to find
    confirmed_tokens: int  # those that its feed vouches for
    host_tokens: int
    work: float  # what is left to do, in the unit of `prefill_work`
    unusable_tokens: int = 0  # held beyond `tokens`, where the engine cannot resume


class Claim(Struct, eq=False):
    """Blocks that count as cached because they were sent, until the feed confirms or denies them."""

    hashes: Sequence[int]
    lapses_s: float = math.inf


class KvCacheState:
    """Predicts a worker's hits from its index, and from what was sent there where the index cannot speak."""

    def __init__(self) -> None:
        self.block_size = APPROXIMATE_BLOCK_SIZE
        self.capacity_tokens = 0  # on the device; 0 while unknown
        self.host_capacity_tokens = 0
        self.index: BlockIndex | None = None
        self.current = False  # whether the index is following the feed now
        self.comparable = True  # false when the worker's tokenizer or template is not the router's
        self.coverage = Coverage.EXACT
        self.drift = Drift()
        self.usable = UsableHit(HitLimits())
        self.checkpoints = 0  # how many of the index's hashes are not blocks
        self._sent = SentIndex()
        self._claims: dict[Claim, None] = {}
        self._claimed: Counter[int] = Counter()
        self._next_lapse_s = math.inf
        self._inflow_tokens = 0.0
        self._inflow_at_s = 0.0

    @property
    def quality(self) -> Quality:
        if self.index is None or not self.comparable or self.coverage is Coverage.NONE:
            return "approximate"
        return "exact" if self.current and self.coverage is Coverage.EXACT and not self.drift.cause else "partial"

    @property
    def _believed(self) -> BlockIndex | None:
        return self.index if self.comparable and not self.drift.cause else None

    @property
    def cached_blocks(self) -> int:
        return max(0, self.index.blocks - self.checkpoints) if self.index else len(self._sent.blocks)

    def inflow_tokens(self, now_s: float) -> float:
        """Tokens stored lately. The more there are for its size, the younger the blocks that a cache evicts."""
        return self._inflow_tokens * math.exp2((self._inflow_at_s - now_s) / INFLOW_HALF_LIFE_S)

    def match(self, request: TokenizedRequest, now_s: float) -> Match:
        if now_s >= self._next_lapse_s:
            self._lapse_claims(now_s)
        self.drift.settle(now_s)
        size, index = self.block_size, self._believed
        tokens = confirmed_tokens = host_tokens = unusable_tokens = 0
        work = 0.0
        for chain in request.chains(size):
            hashes, end = chain.hashes, chain.hittable
            confirmed = leading(hashes, index.tiers, 0, end) if index else 0
            held = confirmed
            # What was sent counts only where the feed cannot speak.
            if self._sent.blocks and (self.quality != "exact" or confirmed >= request.true_tokens // size):
                held = leading(hashes, self._sent.blocks, confirmed, end)
            listed = held == confirmed
            if self._claimed:
                held = leading(hashes, self._claimed, held, end)
            if self.usable.limited:
                usable = self._usable_blocks(hashes, held, index if listed else None, self._claimed)
                confirmed = min(usable, self._usable_blocks(hashes, confirmed, index))
                unusable_tokens += (held - usable) * size
                held = usable
            on_host = confirmed - index.device_blocks(hashes, confirmed) if index and index.host_blocks else 0
            tokens += held * size
            confirmed_tokens += confirmed * size
            host_tokens += on_host * size
            work += prefill_work(held * size, chain.tokens) + HOST_TOKEN_WORK * on_host * size
        return Match(request, tokens, confirmed_tokens, host_tokens, work, unusable_tokens)

    def install(self, index: BlockIndex, now_s: float) -> None:
        if self.index and self.index.epoch != index.epoch:
            self.forget()
        if self.index is None:
            self._note_inflow(index.blocks, now_s)
        self.index = index
        self.resume()

    def resume(self) -> None:
        """The index has caught up with the feed."""
        self.current = True
        self._settle_claims(reset=False)

    def apply(self, change: Change, now_s: float) -> bool:
        assert self.index is not None
        before = self.index.blocks
        if not self.index.apply(change):
            return False
        self._note_inflow(self.index.blocks - before + len(change.gone) // 8, now_s)
        self._settle_claims(change.reset)
        if change.reset:
            self._sent = SentIndex()
        if change.reset or change.gone:
            self.drift.note_removal(None if change.reset else self.index)
        return True

    def distrust(self) -> None:
        """The index has missed changes."""
        self.index, self.current = None, False
        self.drift.note_removal(None)

    def forget(self) -> None:
        """The worker has lost its cache."""
        self.distrust()
        self._inflow_tokens = 0.0
        self.forget_sent()

    def forget_sent(self) -> None:
        self._sent = SentIndex()
        self.withdraw(list(self._claims))

    def promise(self, match: Match) -> Promise | None:
        """What the index says of a request that is being sent, believed or not, to be checked against the reply."""
        request, size = match.request, self.block_size
        if not (
            self.index
            and self.current
            and self.quality != "approximate"
            and request.exact
            and len(request.prompts) == 1
        ):
            return None
        [chain] = request.chains(size)
        listed = leading(chain.hashes, self.index.tiers, 0, chain.hittable)
        held_tokens = max(match.tokens + match.unusable_tokens, listed * size)
        expected_tokens = held_tokens if self.coverage is Coverage.EXACT else request.tokens
        last_hash = chain.hashes[listed - 1] if listed else None
        promise = Promise(request.tokens, listed * size, expected_tokens, last_hash, chain.hashes)
        if self.usable.limited:
            self._limit(promise, chain.hashes, listed)
        self.drift.watch(promise)
        return promise

    def claim(self, request: TokenizedRequest) -> list[Claim]:
        held = index.tiers if (index := self._believed) else self._sent.blocks
        claims = []
        for chain in request.chains(self.block_size):
            known = leading(chain.hashes, held, 0, len(chain.hashes))
            if index and self.usable.limits.checkpoints:
                claims += [self._add_claim([mark]) for mark in self._new_checkpoints(chain, known) if mark not in held]
            if hashes := chain.hashes[known:]:
                claims.append(self._add_claim(hashes))
        return claims

    def confirms(self, request: TokenizedRequest) -> bool:
        """Whether the feed will list the request's blocks."""
        return request.exact and self.quality == "exact"

    def computed(self, request: TokenizedRequest, claims: list[Claim], now_s: float) -> None:
        """The worker has answered, so it holds the prompt: either its feed will say so, or nothing will."""
        self._note_inflow(len(request.prompts), now_s)  # the last, partial block takes a slot that no feed shows
        if self.confirms(request):
            for claim in claims:
                claim.lapses_s = now_s + CLAIM_GRACE_S
            self._next_lapse_s = min(self._next_lapse_s, now_s + CLAIM_GRACE_S)
            return
        self.note_sent(request)
        if not self.current or self.coverage is Coverage.NONE:
            self._note_inflow(sum(len(claim.hashes) for claim in claims), now_s)
        self.withdraw(claims)

    def note_sent(self, request: TokenizedRequest) -> None:
        for chain in request.chains(self.block_size):
            self.add_sent(chain.hashes)

    def add_sent(self, hashes: Sequence[int]) -> None:
        capacity_tokens = self.capacity_tokens + self.host_capacity_tokens or APPROXIMATE_CAPACITY_TOKENS
        self._sent.add(hashes, capacity_tokens // self.block_size)

    def check(
        self,
        request: TokenizedRequest,
        promise: Promise,
        prompt_tokens: int | None,
        cached_tokens: int | None,
        now_s: float,
    ) -> None:
        if promise.listed_tokens and cached_tokens is not None and not promise.withdrawn:
            self.usable.note_reply(promise.listed_tokens, cached_tokens, self.block_size)
        if not self.drift.check(promise, prompt_tokens, cached_tokens, self.block_size, now_s):
            self.note_sent(request)  # which will count if the index is set aside

    def withdraw(self, claims: list[Claim]) -> None:
        claimed = self._claimed
        for claim in claims:
            if claim in self._claims:
                del self._claims[claim]
                for block_hash in claim.hashes:
                    if claimed[block_hash] == 1:
                        claimed.pop(block_hash)
                    else:
                        claimed[block_hash] -= 1

    def _usable_blocks(self, hashes: Sequence[int], held: int, index: BlockIndex | None, *more: Container[int]) -> int:
        """Without an index, nothing is known of checkpoints."""
        return self.usable.blocks(hashes, held, index.tiers, *more) if index else self.usable.blocks(hashes, held)

    def _limit(self, promise: Promise, hashes: Sequence[int], listed: int) -> None:
        size = self.block_size
        usable = self._usable_blocks(hashes, listed, self.index)
        promise.listed_tokens = listed * size
        promise.indexed_tokens = self.usable.sure_tokens(usable * size, size)
        if self.usable.limits.checkpoints and usable:
            promise.checkpoint = checkpoint_hash(hashes[usable - 1])

    def _new_checkpoints(self, chain: Chain, known: int) -> set[int]:
        """An engine keeps one at the end of a prompt, and one where the prompt parts from what is cached."""
        branch = min(chain.hittable, leading(chain.hashes, self._claimed, known, len(chain.hashes)))
        ends = [blocks - self.usable.dropped_blocks for blocks in (branch, chain.hittable)]
        return {checkpoint_hash(chain.hashes[blocks - 1]) for blocks in ends if blocks > 0}

    def _add_claim(self, hashes: Sequence[int]) -> Claim:
        claim = Claim(hashes)
        self._claims[claim] = None
        self._claimed.update(hashes)
        return claim

    def _lapse_claims(self, now_s: float) -> None:
        self.withdraw([claim for claim in self._claims if claim.lapses_s <= now_s])
        self._next_lapse_s = min((claim.lapses_s for claim in self._claims), default=math.inf)

    def _settle_claims(self, reset: bool) -> None:
        if self._claims and (index := self._believed):
            blocks = index.tiers
            self.withdraw([c for c in self._claims if c.hashes[-1] in blocks or (reset and c.lapses_s < math.inf)])

    def _note_inflow(self, blocks: int, now_s: float) -> None:
        self._inflow_tokens = self.inflow_tokens(now_s) + blocks * self.block_size
        self._inflow_at_s = now_s


def holders(caches: Sequence[KvCacheState], block_hash: int | None) -> list[int]:
    """The numbers of those whose `match` could count the block, and perhaps of others."""
    return [
        number
        for number, cache in enumerate(caches if block_hash is not None else ())
        if (cache.index and cache.index.tiers[block_hash])
        or block_hash in cache._sent.blocks
        or block_hash in cache._claimed
    ]
