"""One worker as scheduling sees it, and one request in flight to it."""

import math
from collections.abc import Hashable

from xxhash import xxh3_64_intdigest

from worker.protocol.feed import Load
from worker.protocol.hashing import pack_hashes

from .fading_sum import FadingSum
from .headroom import Headroom
from .kv_cache import KvCacheState, Match
from .kv_use import KvInUse, KvReservation, blocks_per_sample, reservation_for
from .peer_load import OtherSenders, Share, remaining_s
from .peering import CopyFailures, Peering
from .prefill import DEFAULT_TOKEN_S, PrefillFit, PrefillTime
from .request import TokenizedRequest

REPORT_LAG_S = 2.0  # how old a worker's report of its load may be
DECODE_STEPS = 20  # how many steps of a worker's decode load count against it
CONTEXT_TOKEN_WORK = 1 / 628  # reading one token of context in a decode step, as a share of computing a token
HITS_HALF_LIFE_S = 30.0
HIT_POWER = 3  # only a request that is nearly all cached is bound to its worker
TURN_S = 1e-12  # so that of two equally busy workers, the one that has waited longer comes first
_UNKNOWN_SENDERS = ""
RANK_HEADER = "X-data-parallel-rank"


class InFlightRequest:
    """A request's load on one worker, from when it is sent until it ends."""

    __slots__ = (
        "first_token_s",
        "match",
        "pending",
        "predicted_hit",
        "request",
        "reservation",
        "sent_s",
        "shows_speed",
        "work_before",
        "worker",
    )

    def __init__(self, worker: "WorkerView", match: Match, reservation: KvReservation, now_s: float) -> None:
        self.request = match.request
        self.worker = worker
        self.match = match
        # A decode worker's reply counts its prefill worker's hits.
        self.predicted_hit = None if match.is_received else worker.kv_cache.predict_hit(match)
        self.pending = worker.kv_cache.add_pending(match.request)
        self.reservation = reservation
        self.sent_s = now_s
        self.work_before = 0.0  # its worker's `total_work`, less what was still queued, when it was sent
        self.first_token_s: float | None = None
        self.shows_speed = False  # its time to first token does, since no other prefill overlapped it


class WorkerView:
    """One worker as scheduling sees it: its cache, its load from every sender, and its speed."""

    # A decision reads these of every worker. As slots they lie in one cache line, and not across a large dict.
    __slots__ = ("__dict__", "__weakref__", "busy_s", "requests", "token_s")

    def __init__(self, worker_id: str, url: str = "") -> None:
        self.id = worker_id
        self.url = url
        self.headers: dict[str, str] = {}  # that steer a request to it
        self.tokenization: Hashable = None
        self.kv_cache = KvCacheState()
        self.weights_version: str | None = None
        self.peering = Peering()
        self.copy_failures = CopyFailures()
        self.fit = PrefillFit()
        self.streamed_time = PrefillTime()  # by first tokens
        self.counted_time = PrefillTime()  # by the engine's counters
        self.token_s = DEFAULT_TOKEN_S
        self.rate_at_bound = False
        self.sampled_s = -math.inf  # when a first token last taught its rate
        self.step_s: float | None = None  # between two output tokens, lately
        self.answered_s = -math.inf
        self.omits_zero_count = False  # whether its engine leaves a count of zero cached tokens out of some replies
        self.counts_hits = False  # whether any of its replies has given a count of cached tokens
        self.obeys_salt: dict[str, bool] = {}  # by path, where it has been checked
        self.ejected: str | None = None  # why its breaker is open
        self.busy: str | None = None  # how it turns requests away, once that has lasted
        self.max_concurrent: int | None = None  # the operator's limit on its requests, from every sender
        self.reported = Load()
        self.headroom = Headroom()
        self.kv_in_use = KvInUse()  # of every sender
        self._own_kv = KvInUse()
        self.others = OtherSenders(self.kv_in_use)
        self.hits = FadingSum(HITS_HALF_LIFE_S)  # the requests that were sent here for their cached prefix
        self.last_turn = 0  # the number of the last request that was sent here
        self.in_flight = 0
        self.context_tokens = 0
        self.requests = 0  # from every sender, as are the next two
        self.step_work = 0.0  # of one decode step
        self.busy_s = 0.0  # roughly the part of its score that no prompt changes
        self._prefilling: dict[InFlightRequest, None] = {}
        self._queued_work = 0.0
        self._streamed_work = 0.0  # the part of it whose end the router will see
        self._sent_work = 0.0  # of every request in flight
        self.total_work = 0.0  # of every request ever sent
        self._head_started_s = 0.0
        self._peaks = [0, 0]  # the most requests that routers had here, in this period and the one before
        self._period_s = 0.0

    @property
    def is_full(self) -> bool:
        return self.max_concurrent is not None and self.requests >= self.max_concurrent

    def rank(self, key: int) -> int:
        """Rendezvous hashing: each key orders the workers, alike on every router and whoever joins or leaves."""
        return xxh3_64_intdigest(self.id.encode(), key)

    def match(self, request: TokenizedRequest, now_s: float) -> Match:
        return self.kv_cache.match(request.variants.get(self.tokenization, request), now_s)

    def share(self, now_s: float) -> Share:
        kv = self._own_kv
        return Share(
            self.in_flight,
            self.context_tokens,
            self._own_queued_s(now_s),
            kv.private_tokens,
            pack_hashes(kv.sampled_hashes),
        )

    def queued_s(self, now_s: float) -> float:
        """The prefill that a new request would wait for."""
        queued_s = self._own_queued_s(now_s) if self._prefilling else 0.0
        if others_s := self.others.total.queued_s:
            queued_s += remaining_s(others_s, now_s - self.others.at_s)
        return queued_s

    def pending_tokens(self) -> int:
        """The uncached tokens of the prompts that it has yet to answer."""
        own_tokens = sum(active.request.tokens - active.match.tokens for active in self._prefilling)
        return own_tokens + round(self.others.total.queued_s / self.token_s)

    def kv_tokens_with(self, request: TokenizedRequest) -> int:
        """The KV that would be in use with this request's prompt as well."""
        wanted = self.reservation(request, 0)
        shared_tokens = self.tokens_per_sample() * self.kv_in_use.new_samples(wanted)
        return self.estimated_kv_tokens() + shared_tokens + wanted.private_tokens

    def unanswered_streams(self) -> list[InFlightRequest]:
        return [active for active in self._prefilling if active.request.traits.streamed]

    def read_cached_count(self, prompt_tokens: int | None, cached_tokens: int | None) -> int | None:
        """On an engine that leaves out a count of zero, none means a miss, once it has shown that it counts."""
        if cached_tokens is not None:
            self.counts_hits = True
        elif prompt_tokens and self.counts_hits and self.omits_zero_count:
            return 0
        return cached_tokens

    def has_room(self, request: TokenizedRequest, output_tokens: int) -> bool:
        """Whether the request fits now. Its KV always does on an idle worker, or one of unknown size."""
        if self.is_full:
            return False
        if not self.kv_cache.capacity_tokens or not self.requests:
            return True
        usable_tokens = self.kv_cache.capacity_tokens - self.reported.pinned_tokens
        room = usable_tokens - self.headroom.kv_share * self.estimated_kv_tokens()
        if room > request.tokens + len(request.prompts) * (output_tokens + self.kv_cache.block_size):
            return True
        if room < len(request.prompts) * output_tokens:
            return False
        wanted = self.reservation(request, output_tokens)
        return self.tokens_per_sample() * self.kv_in_use.new_samples(wanted) + wanted.private_tokens <= room

    def has_short_queue(self, now_s: float) -> bool:
        """Whether a request would start soon. Prefill that the router can only guess to be unfinished is left out."""
        if not self.headroom.allows_requests(self.requests, self._sent_work / max(1, self.in_flight)):
            return False
        seen_work = self._streamed_work + self.others.total.queued_s / self.token_s
        if self.headroom.allows_backlog(min(seen_work, self.queued_s(now_s) / self.token_s), len(self._prefilling)):
            return True
        self.headroom.note_backlog_hold(len(self._prefilling))
        return False

    def note_peer(self, router_id: str, share: Share | None, now_s: float) -> None:
        self.others.note(router_id, share, now_s)
        self._sum_load()
        self._note_peak()

    def note_report(self, load: Load, now_s: float) -> None:
        """Requests beyond the most that routers have lately had here came by another way."""
        is_new = load is not self.reported
        counted_tokens = load.prefill_tokens - self.reported.prefill_tokens
        if counted_tokens > 0 and load.prefill_s > self.reported.prefill_s:
            self.counted_time.observe(counted_tokens, load.prefill_s - self.reported.prefill_s)
        self.reported = load
        if now_s - self._period_s >= REPORT_LAG_S:
            self._peaks = [0, self._peaks[0]]
            self._period_s = now_s
        self._note_peak()
        reported = load.running + load.waiting
        unknown = reported - max(self._peaks)
        used_tokens = max(0, self.kv_cache.capacity_tokens - load.free_tokens - load.pinned_tokens)
        share = None
        if unknown > 0:
            tokens = (used_tokens + load.waiting_tokens) * unknown // reported
            share = Share(unknown, tokens, load.waiting_tokens * self.token_s * unknown / reported, tokens)
        self.others.note(_UNKNOWN_SENDERS, share, now_s)
        self._sum_load()
        if is_new:
            self.headroom.note_report(load, used_tokens, self.estimated_kv_tokens(), self.requests)

    def begin(self, match: Match, output_tokens: int, now_s: float) -> InFlightRequest:
        request = match.request
        active = InFlightRequest(self, match, self.reservation(request, output_tokens), now_s)
        self._pass_unseen_prefills(now_s)
        if self._prefilling:
            next(iter(self._prefilling)).shows_speed = False
        else:
            active.shows_speed = not (self.reported.waiting or self.others.total.queued_s)
            self._head_started_s = now_s
        active.work_before = self.total_work - self._queued_work
        self.total_work += match.work
        self._prefilling[active] = None
        self._queued_work += match.work
        if request.traits.streamed:
            self._streamed_work += match.work
        self.kv_in_use.add(active.reservation)
        self._own_kv.add(active.reservation)
        self._sent_work += match.work
        self.hits.add((match.own_tokens / max(1, request.tokens)) ** HIT_POWER, now_s)
        self.in_flight += 1
        self.context_tokens += request.tokens
        self._sum_load()
        self._note_peak()
        return active

    def first_token(self, active: InFlightRequest, now_s: float) -> None:
        if active.request.traits.streamed and not (active.match.source or active.match.is_received):
            computed_tokens = active.request.tokens - active.match.tokens
            self.streamed_time.observe(computed_tokens, now_s - max(active.sent_s, self.answered_s))
        active.first_token_s = self.answered_s = now_s
        self._end_prefill(active, now_s)
        self._sum_load()
        self.kv_cache.note_computed(active.request, active.pending, now_s)

    def end(self, active: InFlightRequest, now_s: float) -> None:
        if active.first_token_s is None:
            self._end_prefill(active, now_s)
            self.kv_cache.drop_pending(active.pending)
        self.kv_in_use.remove(active.reservation)
        self._own_kv.remove(active.reservation)
        self._sent_work -= active.match.work
        self.in_flight -= 1
        self.context_tokens -= active.request.tokens
        self._sum_load()

    def _sum_load(self) -> None:
        others = self.others.total
        self.requests = self.in_flight + others.in_flight
        self.step_work = self.requests + CONTEXT_TOKEN_WORK * (self.context_tokens + others.context_tokens)
        work = self._queued_work + DECODE_STEPS * self.step_work
        self.busy_s = self.token_s * work + others.queued_s + TURN_S * self.last_turn

    def tokens_per_sample(self) -> int:
        size = self.kv_cache.block_size
        return size * blocks_per_sample(size, self.kv_cache.capacity_tokens)

    def estimated_kv_tokens(self) -> int:
        """It counts each request's whole expected output, which an engine allocates only as it is generated."""
        return self.kv_in_use.private_tokens + self.tokens_per_sample() * len(self.kv_in_use.sampled_hashes)

    def reservation(self, request: TokenizedRequest, output_tokens: int) -> KvReservation:
        size = self.kv_cache.block_size
        return reservation_for(request.chains(size), size, self.kv_cache.capacity_tokens, output_tokens)

    def _note_peak(self) -> None:
        self._peaks[0] = max(self._peaks[0], self.requests - self.others.in_flight_of(_UNKNOWN_SENDERS))

    def _own_queued_s(self, now_s: float) -> float:
        self._pass_unseen_prefills(now_s)
        return remaining_s(self._queued_work * self.token_s, now_s - self._head_started_s)

    def _pass_unseen_prefills(self, now_s: float) -> None:
        """A whole reply shows no first token, so its prefill is taken to end on time."""
        while self._prefilling:
            head = next(iter(self._prefilling))
            due_s = self._head_started_s + head.match.work * self.token_s
            if head.request.traits.streamed or due_s > now_s:
                return
            self._end_prefill(head, due_s)

    def _end_prefill(self, active: InFlightRequest, now_s: float) -> None:
        if active in self._prefilling:
            if active is next(iter(self._prefilling)):
                self._head_started_s = now_s
            del self._prefilling[active]
            self._queued_work = self._queued_work - active.match.work if self._prefilling else 0.0
            if active.request.traits.streamed:
                self._streamed_work -= active.match.work
