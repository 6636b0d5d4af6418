"""Detects an index that has drifted from its worker's cache, by comparing predicted hits with the replies' counts."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Sequence

from msgspec import Struct

from .index import BlockIndex

FEED_LAG_S = 0.25  # how long after a reply the feed may still explain its miss by an eviction
WINDOW_REPLIES = 8
LASTING_REPLIES = 4  # this many replies of the window, with one cause, are drift
KEPT_RECOMPUTED = 32
LOST_BLOCKS = 2  # a predicted hit this long that finds nothing at all shows an unannounced reset

CAUSES = {
    "lost": (
        "it misses blocks that its feed lists. Its cache was reset without an event, removals are not published, "
        "or something between router and engine picks another worker or rank"
    ),
    "unseen": (
        "it hits blocks that its feed does not list under the router's hashes. Its events are incomplete, or its "
        "tokenizer, salt or adapter name is not the router's"
    ),
    "tokens": (
        "it counts other prompt lengths than the router does, so their tokenizers or chat templates differ. Give "
        "the router the engine's --model, --revision and --chat-template"
    ),
}


class PredictedHit(Struct, eq=False):
    """What the index said of one prompt when it was sent."""

    prompt_tokens: int
    indexed_tokens: int  # the least that the worker must find
    expected_tokens: int  # with the blocks of the speculative index
    last_hash: int | None  # of the last block that the index listed
    hashes: Sequence[int]  # of the whole prompt
    listed_tokens: int = 0  # all that the index lists, where hybrid layers or speculation may make the hit less
    checkpoint: int | None = None  # the hash of the checkpoint that the hit ends at
    evicted: bool = False  # the feed has since removed some of its blocks
    number: int = 0  # in the order of sending
    explain_by_s: float = 0.0  # after a miss: until when the feed may explain it
    found_nothing: bool = False


class Drift:
    """One worker's record of predicted hits that were wrong.

    While there is a `cause`, a key of `CAUSES`, the index is not trusted. Eight replies in a row that agree with it
    restore the trust.
    """

    def __init__(self) -> None:
        self.checked = 0
        self.counts: Counter[str] = Counter()
        self.cause: str | None = None
        self.unexplained: deque[PredictedHit] = deque()  # misses that wait for the feed, oldest first
        self._unjudged: set[PredictedHit] = set()
        self._sent = 0
        # Requests that computed blocks which they were expected to hit, each with `_sent` as of its end.
        self._recomputed: deque[tuple[int, PredictedHit]] = deque(maxlen=KEPT_RECOMPUTED)
        self._recent: deque[str | None] = deque(maxlen=WINDOW_REPLIES)

    def watch(self, hit: PredictedHit) -> None:
        self._sent += 1
        hit.number = self._sent
        self._unjudged.add(hit)

    def note_removal(self, index: BlockIndex | None) -> None:
        """The feed has removed blocks from `index`. None means that it has removed them all."""
        if index is None:
            for hit in self._unjudged:
                hit.evicted = True
            if self.cause == "lost":
                self.cause = None
                self._recent.clear()
            return
        listed = index.tiers
        for hit in self._unjudged:
            if (hit.last_hash or 0) not in listed or (hit.checkpoint is not None and hit.checkpoint not in listed):
                hit.evicted = True

    def check(
        self, hit: PredictedHit, prompt_tokens: int | None, cached_tokens: int | None, block_size: int, now_s: float
    ) -> bool:
        """False if the worker found less than the index listed. That miss is judged after `FEED_LAG_S`."""
        if cached_tokens is not None and cached_tokens < hit.expected_tokens:
            self._recomputed.append((self._sent, hit))
        if prompt_tokens is not None and prompt_tokens != hit.prompt_tokens:
            self._record("tokens")
        elif cached_tokens is not None and cached_tokens < hit.indexed_tokens:
            hit.explain_by_s = now_s + FEED_LAG_S
            # One checkpoint that is gone can undo a hit of any length.
            is_long = hit.indexed_tokens >= LOST_BLOCKS * block_size and hit.checkpoint is None
            hit.found_nothing = is_long and not cached_tokens
            self.unexplained.append(hit)
            return False
        elif cached_tokens is not None:
            self._record("unseen" if self._is_unseen(hit, cached_tokens, block_size) else None)
        self._unjudged.discard(hit)
        return True

    def judge_unexplained(self, now_s: float) -> None:
        """A miss whose time is up counts as drift, unless the feed has evicted its blocks meanwhile."""
        while self.unexplained and self.unexplained[0].explain_by_s <= now_s:
            hit = self.unexplained.popleft()
            self._unjudged.discard(hit)
            self._record(None if hit.evicted else "lost")
            if hit.found_nothing and not hit.evicted:
                self.cause = self.cause or "lost"

    def _is_unseen(self, hit: PredictedHit, cached_tokens: int, block_size: int) -> bool:
        """Whether the worker hit over twice what was predicted, and no concurrent request explains that.

        Requests in flight together may hit each other's blocks, in either order and whatever the index said.
        """
        least_tokens = cached_tokens / 2 - block_size
        if hit.expected_tokens >= least_tokens:
            return False
        ended_since = (other for sent, other in self._recomputed if sent >= hit.number)
        concurrent = (other for other in (*self._unjudged, *ended_since) if other is not hit)
        return all(_shared_blocks(hit.hashes, other.hashes) * block_size < least_tokens for other in concurrent)

    def _record(self, cause: str | None) -> None:
        """None is a reply that agrees with the index."""
        self.checked += 1
        self._recent.append(cause)
        if cause:
            self.counts[cause] += 1
            if self._recent.count(cause) >= LASTING_REPLIES:
                self.cause = cause
        elif self.cause and self._recent.count(None) == WINDOW_REPLIES:
            self.cause = None


def _shared_blocks(first: Sequence[int], second: Sequence[int]) -> int:
    """Bisects, since chained hashes that differ once differ from there on."""
    return bisect_left(range(min(len(first), len(second))), True, key=lambda n: first[n] != second[n])
