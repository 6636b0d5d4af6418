"""Compares what a worker's index promised with what the worker then counted."""

from collections import Counter, deque

from msgspec import Struct

from .index import BlockIndex

FEED_LAG_S = 0.25  # how long after a reply the feed may still explain its miss
WINDOW_REPLIES = 8
LASTING_REPLIES = 4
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
    listed_tokens: int = 0  # all that the index lists, where hybrid layers or speculation may make the hit less
    checkpoint: int | None = None  # the hash of the one that the hit ends at
    withdrawn: bool = False  # the feed has since removed some of it
    due_s: float = 0.0
    found_nothing: bool = False


class Drift:
    """While there is a `cause`, the index is not believed. It is again after a window of replies that agree."""

    def __init__(self) -> None:
        self.checked = 0
        self.counts: Counter[str] = Counter()
        self.cause: str | None = None
        self._open: set[Promise] = set()
        self._broken: deque[Promise] = deque()
        self._recent: deque[str | None] = deque(maxlen=WINDOW_REPLIES)

    def watch(self, promise: Promise) -> None:
        if promise.last_hash is not None:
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
            self._judge("unseen" if cached_tokens > 2 * (promise.expected_tokens + size) else None)
        self._open.discard(promise)
        return True

    def settle(self, now_s: float) -> None:
        while self._broken and self._broken[0].due_s <= now_s:
            promise = self._broken.popleft()
            self._open.discard(promise)
            self._judge(None if promise.withdrawn else "lost")
            if promise.found_nothing and not promise.withdrawn:
                self.cause = self.cause or "lost"

    def _judge(self, cause: str | None) -> None:
        self.checked += 1
        self._recent.append(cause)
        if cause:
            self.counts[cause] += 1
            if self._recent.count(cause) >= LASTING_REPLIES:
                self.cause = cause
        elif self.cause and self._recent.count(None) == WINDOW_REPLIES:
            self.cause = None
