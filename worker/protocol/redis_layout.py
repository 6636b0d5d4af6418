"""Where things are in Redis."""

from urllib.parse import quote

from .feed import FEED_VERSION

PREFIX = f"warmroute:v{FEED_VERSION}"
FEEDS_KEY = f"{PREFIX}:feeds"  # a set of feed names, for discovery
# A stream of the names of feeds that have just changed. A cluster lets no one read wait on many workers' streams.
BELL_KEY = f"{PREFIX}:bell"


def feed_name(worker_id: str, rank: int = 0) -> str:
    """Quoting keeps an id's braces and colons from changing the key's hash tag or structure."""
    return f"{quote(worker_id, safe='')}/{rank}"


class FeedKeys:
    """One worker's keys. They share a hash tag, so one script may change them all."""

    def __init__(self, name: str) -> None:
        base = f"{PREFIX}:{{{name}}}"
        self.lease = f"{base}:lease"  # hash: epoch, seq, status
        self.blocks = f"{base}:blocks"  # set: reachable on any tier
        self.host = f"{base}:host"  # set: those of `blocks` that need the host tier
        self.changes = f"{base}:changes"  # stream: entry <seq>-0 holds change <seq>
        self._base = base

    def staging(self, epoch: str, seq: int) -> tuple[str, str]:
        """Named after their content, so that what an interrupted attempt left cannot pass for another's."""
        return f"{self._base}:staging:{epoch}:{seq}:blocks", f"{self._base}:staging:{epoch}:{seq}:host"
