"""One cache of the fleet, a worker or one rank of it: how to reach it, what it says of itself, and its view."""

import logging
from collections import deque
from typing import Any, Literal

from yarl import URL

from worker.engines import KNOWN_ENGINES, EngineProfile, profile_of
from worker.net.http import join_host_port
from worker.protocol.feed import Announcement, FeedPosition

from ..scheduling.worker_view import RANK_HEADER, WorkerView
from .discovery.endpoints import Presence
from .pool import Pool, TokenizationProfile
from .token_source import Facts, TokenSource, Verdict, choose_source

log = logging.getLogger("warmroute.fleet")

State = Literal["starting", "warming", "ready", "down"]


class Member:
    def __init__(self, address: str, pool: Pool, rank: int = 0) -> None:
        """`address` is the URL that it was found by: the worker's, or its sidecar's."""
        self.address = address
        self.pool = pool
        self.rank = rank
        self.feed_url: str | None = None
        self.view = WorkerView("", address)
        self.state: State = "starting"
        self.probed = False
        self.has_served = False
        self.drained = False  # by an operator
        self.models: dict[str, dict[str, Any]] | None = None  # cards by name; None if the worker will not say
        self.announcement: Announcement | None = None
        self.positions: deque[FeedPosition] = deque(maxlen=3)  # from the latest health checks, oldest first
        self.feed_source: str | None = None  # "redis" or "http"
        self.verdict: Verdict | None = None
        self.tokens = TokenSource("none", TokenizationProfile(None, self.profile))
        self.health_problem: str | None = None
        self.feed_problem: str | None = None
        self.coverage_problem: str | None = None
        self.warming_problem: str | None = None
        self.describe_view()

    @property
    def url(self) -> str:
        """Where it serves inference."""
        return self.view.url

    @property
    def draining(self) -> bool:
        return self.drained or self.pool.endpoints.get(self.address) is Presence.TERMINATING

    @property
    def usable(self) -> bool:
        return self.state == "ready" and not self.drained and self.pool.endpoints.get(self.address) is Presence.READY

    @property
    def shown_state(self) -> str:
        return "draining" if self.draining else "starting" if self.state == "ready" and not self.usable else self.state

    @property
    def ranks(self) -> int:
        return max(self.rank + 1, self.announcement.ranks if self.announcement else 1)

    @property
    def engine(self) -> str | None:
        if self.announcement:
            return self.announcement.engine
        owners = [card.get("owned_by") for card in (self.models or {}).values()]
        return next((engine for engine in KNOWN_ENGINES if engine in owners), None)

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
    def adapters(self) -> dict[str, object]:
        """Where the weights of each LoRA adapter came from."""
        return {name: card.get("root") for name, card in (self.models or {}).items() if card.get("parent")}

    @property
    def problems(self) -> list[str]:
        model = self.pool.model
        misnamed = not self.serves(model or None) and f"it serves {', '.join(self.models or ())}, and not {model}"
        found = self.health_problem, misnamed, self.tokens.problem, self.feed_problem, self.coverage_problem
        unsalted = ", ".join(path for path, obeys in self.view.obeys_salt.items() if not obeys)
        shared = unsalted and f"it ignores cache_salt on {unsalted}, so it gets no tenant's requests there"
        return [problem for problem in (*found, self.warming_problem, shared) if problem]

    def is_called(self, name: str) -> bool:
        own_name = self.view.id.rpartition("/")[0] if self.ranks > 1 else self.view.id
        urls = (self.url, self.address, self.url.partition("://")[2])
        return name in (self.view.id, own_name) or name.rstrip("/") in urls

    def serves(self, model: str | None) -> bool:
        if model is None or self.models is None or model in self.models:
            return True
        base, _, adapter = model.partition(":")
        return base in self.models and adapter in self.adapters

    def describe_view(self) -> None:
        """Called whenever the member has learnt something of itself."""
        known = self.positions[-1] if self.positions else self.announcement
        name = known.id if known else join_host_port(URL(self.url).host or "", URL(self.url).port or 80)
        self.view.id = f"{name}/{self.rank}" if self.ranks > 1 else name
        self.view.headers = {RANK_HEADER: str(self.rank)} if self.ranks > 1 else {}
        self.view.omits_zero_count = self.profile.omits_zero_count
        if feed_port := self.pool.spec.feed_port:
            self.feed_url = str(URL(self.address).with_port(feed_port).origin())
        self._choose_tokens()

    def _choose_tokens(self) -> None:
        """A fingerprint that cannot be checked is no mismatch."""
        pool, mismatch = self.pool, None
        ours = pool.renderer.fingerprint if pool.renderer else None
        theirs = self.announcement.fingerprint if self.announcement else None
        if ours and theirs and theirs != ours:
            mismatch = f"its tokenizer or chat template (fingerprint {theirs}) is not the router's ({ours})"
        has_feed = bool(self.positions or self.announcement)
        tokens = choose_source(Facts(pool.tokenizer, pool.renderer, self.profile, self.verdict, mismatch, has_feed))
        if tokens.problem and tokens.problem != self.tokens.problem:
            log.warning("worker %s: %s", self.view.id, tokens.problem)
        self.tokens, self.view.tokenization = tokens, tokens.tokenization
        self.view.kv_cache.comparable = tokens.source == "engine" or (tokens.source == "local" and not mismatch)

    def note_position(self, position: FeedPosition | None) -> None:
        """A new epoch is a new process, whose cache may hold anything. Its feed may have said so first."""
        if self.positions and (position is None or position.epoch != self.positions[-1].epoch):
            self.positions.clear()
            index = self.view.kv_cache.index
            if not (position and index and index.epoch == position.epoch):
                self.view.kv_cache.forget()
        if position:
            self.positions.append(position)
