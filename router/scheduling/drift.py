"""Compares what a worker's index promised with what the worker then counted."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Sequence

from msgspec import Struct

from .index import BlockIndex

FEED_LAG_S = 0.25  # how long after a reply the feed may still explain its miss
WINDOW_REPLIES = 8
LASTING_REPLIES = 4
KEPT_RECOMPUTED = 32
LOST_BLOCKS = 2  # a promise this long that finds nothing at all shows an unannounced reset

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


class Promise(Struct, eq=False):
    """What the index said of one prompt when it was sent."""

    prompt_tokens: int
    indexed_tokens: int  # the least that the worker must find
    expected_tokens: int  # with what was sent but is not confirmed
    last_hash: int | None
    hashes: Sequence[int]  # of the whole prompt
    listed_tokens: int = 0  # all that the index lists, where hybrid layers or speculation may make the hit less
    checkpoint: int | None = None  # the hash of the one that the hit ends at
    withdrawn: bool = False  # the feed has since removed some of it
    number: int = 0  # in the order of sending
    due_s: float = 0.0
    found_nothing: bool = False


class Drift:
    """While there is a `cause`, the index is not believed. It is again after a window of replies that agree."""

    def __init__(self) -> None:
        self.checked = 0
        self.counts: Counter[str] = Counter()
        self.cause: str | None = None
        self._open: set[Promise] = set()
        self._watched = 0
        # Requests that computed blocks which they were expected to hit, each with `_watched` as of its end.
        self._recomputed: deque[tuple[int, Promise]] = deque(maxlen=KEPT_RECOMPUTED)
        self._broken: deque[Promise] = deque()
        self._recent: deque[str | None] = deque(maxlen=WINDOW_REPLIES)

    def watch(self, promise: Promise) -> None:
        self._watched += 1
        promise.number = self._watched
        self._open.add(promise)

    def note_removal(self, index: BlockIndex | None) -> None:
        """None when everything was dropped."""
        for promise in self._open:
            promise.withdrawn |= index is None or (promise.last_hash or 0) not in index.tiers
            if index and promise.checkpoint is not None:
                promise.withdrawn |= promise.checkpoint not in index.tiers
        if index is None and self.cause == "lost":
            self.cause = None
            self._recent.clear()

    def check(
        self, promise: Promise, prompt_tokens: int | None, cached_tokens: int | None, size: int, now_s: float
    ) -> bool:
        """False if the worker found less than was promised, which is judged once the feed has had its say."""
        if cached_tokens is not None and cached_tokens < promise.expected_tokens:
            self._recomputed.append((self._watched, promise))
        if prompt_tokens is not None and prompt_tokens != promise.prompt_tokens:
            self._judge("tokens")
        elif cached_tokens is not None and cached_tokens < promise.indexed_tokens:
            promise.due_s = now_s + FEED_LAG_S
            # One checkpoint that is gone can undo a hit of any length.
            long_hit = promise.indexed_tokens >= LOST_BLOCKS * size and promise.checkpoint is None
            promise.found_nothing = long_hit and not cached_tokens
            self._broken.append(promise)
            return False
        elif cached_tokens is not None:
            self._judge("unseen" if self._is_unseen(promise, cached_tokens, size) else None)
        self._open.discard(promise)
        return True

    def settle(self, now_s: float) -> None:
        while self._broken and self._broken[0].due_s <= now_s:
            promise = self._broken.popleft()
            self._open.discard(promise)
            self._judge(None if promise.withdrawn else "lost")
            if promise.found_nothing and not promise.withdrawn:
                self.cause = self.cause or "lost"

    def _is_unseen(self, promise: Promise, cached_tokens: int, size: int) -> bool:
        """Requests in flight together may hit each other's blocks, in either order and whatever the index said."""
        least_tokens = cached_tokens / 2 - size
        if promise.expected_tokens >= least_tokens:
            return False
        ended = (other for watched, other in self._recomputed if watched >= promise.number)
        others = (other for other in (*self._open, *ended) if other is not promise)
        return all(_shared_blocks(promise.hashes, other.hashes) * size < least_tokens for other in others)

    def _judge(self, cause: str | None) -> None:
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
