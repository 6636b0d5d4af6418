"""One rank of a sidecar without its sockets: frames in, and what its feed then publishes out."""

import itertools

from tests.support.kv_events import Dialect, chain_digests, pack_batch
from worker.engines import STOCK_ENGINES
from worker.protocol.feed import Announcement
from worker.protocol.hashing import block_hashes, unpack_hashes
from worker.sidecar.mirror import MirrorRules
from worker.sidecar.rank import Rank
from worker.sidecar.settings import SidecarSettings


class Mirrored:
    """Needs a running event loop."""

    def __init__(self, dialect="vllm", block_size=4, *, rules=None, replay=None, saved=None):
        self.dialect, self.block_size = Dialect(dialect), block_size
        self.rules = rules or MirrorRules(counts_copies=self.dialect.engine == "vllm")
        settings = SidecarSettings(
            engine=STOCK_ENGINES[self.dialect.engine], engine_url="", events="", replay=replay, rules=self.rules
        )
        self.rank = Rank(settings, Announcement("engine", "", (), 0, 0), saved)
        self.rank.connected = True
        self.rank.publish()
        self.sequencer = self.rank.sequencer
        self._times_s = itertools.count(1000.0)

    @property
    def coverage(self):
        return self.rank.feed.log.coverage

    @property
    def problem(self):
        return self.rank.feed.log.problem

    def stored(self, prompt, first=0, end=None, **fields):
        """The event for blocks `first` to `end` of the prompt."""
        size, digests = self.block_size, self.digests(prompt, fields.get("salt"), fields.get("adapter"))[:end]
        parent = digests[first - 1] if first else None
        return self.dialect.stored(digests[first:], parent, prompt[first * size : len(digests) * size], size, **fields)

    def removed(self, prompt, first=0, end=None, **fields):
        return self.dialect.removed(self.digests(prompt)[first:end], **fields)

    def digests(self, prompt, salt=None, adapter=None):
        return chain_digests(prompt, self.block_size, salt, adapter)

    def batch(self, *events):
        return pack_batch(list(events), next(self._times_s))

    def send(self, *events):
        self.deliver(self.sequencer.position.next_seq, self.batch(*events))

    def deliver(self, seq, payload):
        self.apply(self.sequencer.live([b"", seq.to_bytes(8), payload]))

    def replay(self, buffer, *, finished=True):
        """One request to an engine whose buffer maps numbers to batches."""
        start = self.sequencer.begin_replay()
        for seq in sorted(seq for seq in buffer if seq >= start):
            self.apply(self.sequencer.replayed(seq, buffer[seq]))
        self.apply(self.sequencer.end_replay(finished))

    def apply(self, steps):
        self.rank.apply(steps)
        self.rank.publish()

    def published(self):
        """The hashes on the device, and those that need the host."""
        pages = list(self.rank.feed.log.snapshot())
        return [set(unpack_hashes(b"".join(getattr(page, tier) for page in pages))) for tier in ("device", "host")]

    def tiers(self, prompt, **scope):
        """A letter for each whole block: `d` on the device, `h` through the host, `-` not published."""
        device, host = self.published()
        hashes = block_hashes(prompt, self.rank.feed.log.worker.block_size or self.block_size, **scope)
        return "".join("d" if each in device else "h" if each in host else "-" for each in hashes)
