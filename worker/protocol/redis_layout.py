"""The Redis keys of a fleet, and of each worker's feed. Their spelling is a released format."""

from urllib.parse import quote

from .feed import FEED_VERSION

DEFAULT_FLEET = "default"


def feed_name(worker_id: str, rank: int = 0) -> str:
    """Quoting keeps an id's braces and colons from changing the key's hash tag or structure."""
    return f"{quote(worker_id, safe='')}/{rank}"


class FleetKeys:
    """One fleet's keys. No key of one fleet is a key of another, and the default fleet's have no name in them."""

    def __init__(self, fleet: str | None = None) -> None:
        prefix = f"warmroute:v{FEED_VERSION}"
        if fleet not in (None, DEFAULT_FLEET):
            prefix += f":fleet:{quote(str(fleet), safe='')}"
        self.prefix = prefix
        self.feeds = f"{prefix}:feeds"  # set: feed names, for discovery
        # The notification stream: it names the feeds that have just changed. Routers block on this one key, because
        # Redis Cluster cannot block one read on the streams of many workers.
        self.bell = f"{prefix}:bell"
        self.pins = f"{prefix}:pins"  # hash
        self.rollout = f"{prefix}:{{routers}}:rollout"  # hash: revisions and drained workers
        self.witnesses = f"{prefix}:{{routers}}:witnesses"  # hash: each replica's canary metrics
        self.load = f"{prefix}:{{routers}}:load"  # stream
        self.sessions = f"{prefix}:{{routers}}:sessions"  # stream
        self.usage = f"{prefix}:{{routers}}:usage"  # hash; with `:<writer>` after it, one router's last batch

    def feed(self, name: str) -> "FeedKeys":
        return FeedKeys(f"{self.prefix}:{{{name}}}")

    def stored_ids(self, tenant_digest: str) -> tuple[str, str]:
        """Two hashes, the newer first, that name the worker of each of a tenant's stored responses and batches."""
        base = f"{self.prefix}:{{stored:{tenant_digest}}}"
        return f"{base}:newer", f"{base}:older"


class FeedKeys:
    """One worker's keys. They share a hash tag, so one script may change them all."""

    def __init__(self, base: str) -> None:
        self.lease = f"{base}:lease"  # hash: epoch, seq, status
        self.blocks = f"{base}:blocks"  # set: reachable on any tier
        self.host = f"{base}:host"  # set: those of `blocks` that need the host tier
        self.changes = f"{base}:changes"  # stream: entry <seq>-0 holds change <seq>
        self._base = base

    def staging(self, epoch: str, seq: int) -> tuple[str, str]:
        """The two sets in which a snapshot is built before it is swapped in.

        Their names include the epoch and the change number, so an interrupted attempt's leftovers are never reused.
        """
        return f"{self._base}:staging:{epoch}:{seq}:blocks", f"{self._base}:staging:{epoch}:{seq}:host"
