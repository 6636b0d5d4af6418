"""The one owner of a worker's state. Health checks, feeds, warm-up and the fleet report events to it."""

import logging
from collections import deque
from typing import Literal

from yarl import URL

from worker.engines import EngineProfile, profile_of
from worker.protocol.feed import Announcement, FeedPosition, Status

from ..scheduling.index import BlockIndex
from ..scheduling.request import TokenizedRequest
from ..scheduling.worker_view import RANK_HEADER, WorkerView
from .discovery.endpoints import Presence
from .feed_lag import MAX_LAG_S, FeedLag
from .lifecycle import Event, Lifecycle, ShownState, State
from .model_list import ModelCards, ModelList
from .naming import Naming
from .peering import peering_of
from .pool import Pool, TokenizationProfile
from .token_source import Facts, TokenSource, Verdict, choose_source
from .weights import Weights, WorkerWeights

log = logging.getLogger("warmroute.fleet")

KEPT_POSITIONS = 3

FeedSourceName = Literal["redis", "http"]


class Member:
    """One KV cache of the fleet: a worker, or one data-parallel rank of it.

    Anyone may read its attributes, and only its own methods write them. `view` is the same worker as scheduling sees
    it. Scheduling keeps the load there, and the member keeps all that the worker says of itself and of its cache.
    """

    def __init__(self, address: str, pool: Pool, rank: int = 0) -> None:
        """`address` is the URL that it was found by: the worker's, or its sidecar's."""
        self.address = address
        self.pool = pool
        self.rank = rank
        self.view = WorkerView("", address)
        self.listed = ModelList()
        self.naming = Naming()
        self.announcement: Announcement | None = None
        self.positions: deque[FeedPosition] = deque(maxlen=KEPT_POSITIONS)  # from health checks, oldest first
        self.feed_url: str | None = None  # a sidecar's
        self.feed_engine_url: str | None = None  # how that sidecar names the worker; a feed that differs is another's
        self.lag = FeedLag()
        self.weights = WorkerWeights()
        self._model_weights: Weights | None = None
        self.feed_source: FeedSourceName | None = None
        self.feed_problem: str | None = None
        self.verdict: Verdict | None = None
        self.tokens = TokenSource("none", TokenizationProfile(None, self.profile))
        self._bootstrap_port: int | None = None
        self._lifecycle = Lifecycle()
        self._kv_cache = self.view.kv_cache
        self._is_last_resort = False  # whether its model has no sound worker
        self._sidecar_seen = False
        self._sidecar_is_gone = False  # it has answered before, and now nothing listens on its port
        self._refusal_problem: str | None = None
        self._health_problem: str | None = None
        self._coverage_problem: str | None = None
        self._warmup_problem: str | None = None
        self.refresh_view()

    # Its place in the life cycle.

    @property
    def state(self) -> State:
        return self._lifecycle.state

    @property
    def shown_state(self) -> ShownState:
        state = self._lifecycle.shown_state(self._presence)
        if state == "down" and self._is_loading:
            return "starting"
        return "down" if state == "ready" and not self.usable else state

    @property
    def _is_loading(self) -> bool:
        """It has never answered, and whoever started it says that it is still on its way."""
        is_awaited = self._presence is Presence.UNREADY or (self.pool.spec.local and not self.pool.fatal_error)
        return bool(is_awaited) and not self.has_served

    @property
    def usable(self) -> bool:
        """Whether it is sent new requests."""
        is_last_resort = self._is_last_resort and self._lifecycle.can_serve(self._presence)
        return self.is_sound or (is_last_resort and not self.weights.failure)

    @property
    def is_sound(self) -> bool:
        """Whether it is usable even while other workers are."""
        return self._lifecycle.is_usable(self._presence) and not (self._refusal_problem or self.weights.failure)

    @property
    def is_leaving(self) -> bool:
        return self._presence in (Presence.TERMINATING, Presence.STOPPING)

    @property
    def drained(self) -> bool:
        return self._lifecycle.drained

    @property
    def draining(self) -> bool:
        return self._lifecycle.is_draining(self._presence)

    @property
    def probed(self) -> bool:
        return self._lifecycle.probed

    @property
    def has_served(self) -> bool:
        return self._lifecycle.has_served

    @property
    def _presence(self) -> Presence | None:
        """Kubernetes calls a pod unready while its sidecar restarts. The engine's own health then decides."""
        presence = self.pool.endpoints.get(self.address)
        return Presence.READY if presence is Presence.UNREADY and self._sidecar_is_gone else presence

    # What is known of it.

    @property
    def url(self) -> str:
        """Where it serves inference."""
        return self.view.url

    @property
    def is_found_by_sidecar(self) -> bool:
        return self.url != self.address

    @property
    def ranks(self) -> int:
        return max(self.rank + 1, self.announcement.ranks if self.announcement else 1)

    @property
    def engine(self) -> str | None:
        return self.announcement.engine if self.announcement else self.listed.engine

    @property
    def models(self) -> ModelCards | None:
        """None if the worker will not say."""
        return self.listed.cards

    @property
    def needs_key(self) -> bool:
        """Whether the router cannot tell which models it serves, for lack of its API key."""
        return self.listed.refusal in (401, 403) and self.models is None

    @property
    def profile(self) -> EngineProfile:
        return profile_of(self.engine)

    @property
    def tokenization(self) -> TokenizationProfile:
        return self.tokens.tokenization

    @property
    def may_be_asked(self) -> bool:
        """Whether its /tokenize may get clients' prompts."""
        return self.verdict is not None and not self.verdict.unusable and self.pool.tokenizer != "local"

    @property
    def first_model(self) -> str | None:
        return next(iter(self.models or ()), None)

    @property
    def base_model(self) -> str | None:
        """The first of its models that is not a LoRA adapter."""
        return self.listed.base_model

    @property
    def adapters(self) -> dict[str, object]:
        """Where the weights of each LoRA adapter came from."""
        return self.listed.adapters

    @property
    def index(self) -> BlockIndex | None:
        return self._kv_cache.index

    @property
    def own_epoch(self) -> str | None:
        """New with each start of the engine. A sidecar's epoch is not."""
        return self.positions[-1].epoch if self.positions and not self.feed_url else None

    @property
    def feed_lag_s(self) -> float | None:
        return self.lag.seconds(self.index)

    @property
    def is_lagging(self) -> bool:
        return (self.feed_lag_s or 0.0) > MAX_LAG_S

    @property
    def awaits_index(self) -> bool:
        """Whether it has a feed that the index is not following yet."""
        return bool(self.positions) and not self._kv_cache.current

    @property
    def problems(self) -> list[str]:
        found = [
            None if self._is_loading else self._health_problem,
            self._refusal_problem,
            self.weights.problem,
            self.naming.problem,
        ]
        if not self.serves(self.pool.model or None):
            found.append(f"it serves {', '.join(self.models or ())}, and not {self.pool.model}")
        found += [self.tokens.problem, self.feed_problem, self._coverage_problem, self._warmup_problem]
        if self.is_lagging and not self.feed_problem:
            found.append(f"its index is {self.feed_lag_s:.0f} s behind its feed, which the router reads too slowly")
        unsalted = ", ".join(path for path, obeys in self.view.obeys_salt.items() if not obeys)
        if unsalted:
            found.append(f"it ignores cache_salt on {unsalted}, so it gets no tenant's requests there")
        return [problem for problem in found if problem]

    def is_called(self, name: str) -> bool:
        """Whether an operator may mean this member by `name`: an id, with or without a rank, or an address."""
        urls = (self.url, self.address, self.url.partition("://")[2])
        return self.naming.is_called(name) or name.rstrip("/") in urls

    def fits(self, pool: Pool) -> bool:
        """False once an address that a lease named has passed to a worker whose id is not of that pool."""
        leases = pool.spec.leases
        return leases is None or not self.naming.is_given or self.naming.name.startswith(leases.id_prefix)

    def serves(self, model: str | None) -> bool:
        if model is None or self.models is None or model in self.models:
            return True
        base, _, adapter = model.partition(":")
        return base in self.models and adapter in self.adapters

    # Events from the fleet.

    def move_to(self, pool: Pool) -> None:
        self.pool = pool
        self.refresh_view()

    def note_namesake(self, url: str | None) -> None:
        naming = self.naming
        if url and naming.is_given and not naming.namesake_url:
            log.warning("the workers at %s and %s both have the id %r", self.url, url, naming.name)
        naming.namesake_url = url
        self.view.id = naming.id

    def set_last_resort(self, is_last_resort: bool) -> None:
        self._is_last_resort = is_last_resort

    def apply_drains(self, drained_ids: set[str]) -> None:
        """A drain holds whether or not the worker shared its id when it was drained."""
        drained = not drained_ids.isdisjoint(self.naming.ids)
        self._lifecycle.handle(Event.DRAINED if drained else Event.UNDRAINED)

    def apply_weights(self, weights: Weights | None) -> None:
        before = self._model_weights
        if weights is not before:
            self._model_weights = weights
            if weights and weights.resets != (before.resets if before else 0):
                self._kv_cache.speculative.clear()
            self.refresh_view()

    def tick(self, now_s: float) -> None:
        """Lets time pass, so that drift is judged without requests, and an index that falls behind is `partial`."""
        self._kv_cache.advance(now_s)
        self.lag.advance(now_s)
        if self.is_lagging:
            self._kv_cache.pause()

    def note_failure(self, event: Event, problem: str) -> bool:
        """A health check or a request has not passed. True if that takes a ready worker out of service."""
        was_ready = self.state == "ready"
        self._lifecycle.handle(event)
        if self.state == "ready":
            return False
        self._health_problem = problem
        if was_ready:
            log.warning("worker %s is %s: %s", self.view.id, self.state, problem)
            if not self._kv_cache.current and not self.positions:  # without a feed, a restart would go unseen
                self._kv_cache.forget()
        return was_ready

    # Events from health checks and probes.

    def note_engine(self, engine_url: str) -> None:
        """The member's address leads to the engine at `engine_url`: through its sidecar, unless the two are equal."""
        if engine_url != self.url:
            self.view.url = engine_url
            self.feed_url = self.address if self.is_found_by_sidecar else None
            self._forget_feed()

    def note_own_feed(self) -> None:
        """The worker publishes a feed itself, so a sidecar that a lease once named is a predecessor's."""
        if not (self.is_found_by_sidecar or self.pool.spec.feed_port):
            self.feed_url = None
            self.feed_engine_url = None

    def note_foreign_feed(self, worker_id: str, problem: str) -> None:
        """`feed_url` leads to the feed of another worker, whose id is `worker_id`."""
        if self.announcement and self.announcement.id == worker_id:
            self._forget_feed()
        self.feed_engine_url = self.url
        self.note_sidecar_failure(problem)

    def note_sidecar_answer(self, engine_url: str | None) -> None:
        self.feed_engine_url = engine_url
        self._sidecar_seen = True
        self._sidecar_is_gone = False

    def note_sidecar_failure(self, problem: str, *, refused: bool = False) -> None:
        self._sidecar_is_gone = self._sidecar_seen and refused
        self.positions.clear()
        if not self._kv_cache.current:
            self.feed_problem = problem

    def note_position(self, position: FeedPosition | None) -> None:
        """A new epoch is a new process with another cache, so the index goes, unless the feed has replaced it."""
        epoch = position.epoch if position else None
        if self.positions and epoch != self.positions[-1].epoch:
            self.positions.clear()
            if self.index is None or self.index.epoch != epoch:
                self._kv_cache.forget()
        if position:
            self.positions.append(position)

    def note_possible_restart(self) -> None:
        """The worker may run another release now, so its handling of `cache_salt` must be checked again."""
        self.view.obeys_salt.clear()

    def note_refusals(self, problem: str | None) -> None:
        """With a `problem`, something refuses every call, and may refuse clients too."""
        if problem and not self._refusal_problem:
            log.warning("worker %s: %s", self.view.id, problem)
        self._refusal_problem = problem

    def note_models(self, listed: ModelList) -> None:
        """An adapter that is gone, or has other weights, makes the blocks that were sent for it worthless."""
        adapters_before = self.adapters
        needed_key = self.needs_key
        self.listed = listed
        if self.needs_key and not needed_key:
            log.warning("worker %s will not list its models: give its key as --worker-api-key", self.view.id)
        adapters = self.adapters
        if any(name not in adapters or adapters[name] != weights for name, weights in adapters_before.items()):
            self._kv_cache.speculative.clear()

    def note_bootstrap_port(self, port: int | None) -> None:
        self._bootstrap_port = port

    def note_verdict(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self.refresh_view()

    def note_salt_check(self, path: str, obeys: bool) -> None:
        self.view.obeys_salt[path] = obeys

    def note_answering(self) -> None:
        """A worker that is not ready has answered a health check. Its warm-up comes next."""
        self._health_problem = None
        self._warmup_problem = None
        self.view.counts_hits = False

    def note_check_passed(self) -> None:
        if self.state != "ready":
            log.info("worker %s is ready (%s index)", self.view.id, self._kv_cache.quality)
        self._lifecycle.handle(Event.CHECK_PASSED)

    # Events from warm-up and pins.

    def note_warmup_started(self) -> None:
        self._lifecycle.handle(Event.WARMUP_STARTED)

    def note_warmup_failure(self, problem: str) -> None:
        log.warning("worker %s: %s", self.view.id, problem)
        self._warmup_problem = problem

    def note_prefill(self, request: TokenizedRequest, now_s: float) -> None:
        """The worker has computed a prompt that the router itself sent."""
        self._kv_cache.note_computed(request, self._kv_cache.add_pending(request), now_s)

    # Events from its feed.

    def note_lease(self, lease: Status) -> None:
        """A sidecar may come back on another port, which only its lease tells."""
        if not (self.is_found_by_sidecar or self.pool.spec.feed_port):
            self.feed_url = lease.worker.feed_url

    def note_status(self, status: Status) -> bool:
        """True if the worker announces something new, such as its id, size or ranks."""
        worker = status.worker
        self._kv_cache.note_status(status)
        problem = status.problem
        if not problem and not worker.block_size:
            problem = "it announces no block size"
        if problem and problem != self._coverage_problem:
            log.warning("the index of worker %s is %s: %s", worker.id, self._kv_cache.quality, problem)
        self._coverage_problem = problem
        if worker == self.announcement:
            return False
        self.announcement = worker
        self._kv_cache.note_announcement(worker)
        return True

    def note_snapshot(self, index: BlockIndex, now_s: float) -> None:
        self._kv_cache.install(index, now_s)

    def note_following(self, source: FeedSourceName) -> None:
        if self.index and not self._kv_cache.current and not self.is_lagging:
            self._kv_cache.resume()
        self.feed_source = source
        self.feed_problem = None

    def note_no_feed(self) -> None:
        self._kv_cache.pause()
        self.feed_source = None

    def note_feed_failure(self, problem: str) -> None:
        if not self.feed_problem and self.state != "down":
            log.warning("worker %s: %s", self.view.id, problem)
        self.note_no_feed()
        self.feed_problem = problem

    def note_feed_gap(self) -> None:
        """Changes were lost, and no source can supply them."""
        self._kv_cache.invalidate()

    def refresh_view(self) -> None:
        """Works out the view's id, headers and tokenization again, after a round of events."""
        known = self.positions[-1] if self.positions else self.announcement
        self.naming.update(self.url, known.id if known else None, self.rank if self.ranks > 1 else None)
        self.view.id = self.naming.id
        self.view.headers = {RANK_HEADER: str(self.rank)} if self.ranks > 1 else {}
        self.view.max_concurrent = self.pool.max_concurrent
        self.weights.update(self._model_weights, self.url, self.own_epoch)
        self.view.weights_version = version = self.weights.version
        self.view.peering = peering_of(
            self.pool, self.profile, self.announcement, self.listed, self._bootstrap_port, version
        )
        self.view.omits_zero_count = self.profile.omits_zero_count
        if self.pool.spec.feed_port:
            self.feed_url = str(URL(self.address).with_port(self.pool.spec.feed_port).origin())
        self._choose_token_source()

    def _forget_feed(self) -> None:
        """All that the feed has said was of another engine."""
        self.announcement = None
        self.feed_engine_url = None
        self.positions.clear()
        self._coverage_problem = None
        self._kv_cache.forget()

    def _choose_token_source(self) -> None:
        pool = self.pool
        mismatch = self._fingerprint_mismatch()
        has_feed = bool(self.positions or self.announcement)
        tokens = choose_source(Facts(pool.tokenizer, pool.renderer, self.profile, self.verdict, mismatch, has_feed))
        if tokens.problem and tokens.problem != self.tokens.problem:
            log.warning("worker %s: %s", self.view.id, tokens.problem)
        self.tokens = tokens
        self.view.tokenization = tokens.tokenization
        self._kv_cache.set_comparable(tokens.source == "engine" or (tokens.source == "local" and not mismatch))

    def _fingerprint_mismatch(self) -> str | None:
        """None also if either side has no fingerprint."""
        ours = self.pool.renderer.fingerprint if self.pool.renderer else None
        theirs = self.announcement.fingerprint if self.announcement else None
        if ours and theirs and theirs != ours:
            return f"its tokenizer or chat template (fingerprint {theirs}) is not the router's ({ours})"
        return None
