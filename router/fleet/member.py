"""One cache of the fleet, a worker or one rank of it: how to reach it, what it says of itself, and its view."""

import logging
from collections import deque
from typing import Any, Literal

from yarl import URL

from worker.engines import KNOWN_ENGINES, EngineProfile, profile_of
from worker.protocol.feed import Announcement, FeedPosition
from worker.protocol.http import join_host_port

from ..placement.view import WorkerView
from .endpoints import Presence
from .pool import Dialect, Pool

log = logging.getLogger("warmroute.fleet")

State = Literal["starting", "warming", "ready", "down"]

RANK_HEADER = "X-data-parallel-rank"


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
        self.health_problem: str | None = None
        self.feed_problem: str | None = None
        self.key_problem: str | None = None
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
    def dialect(self) -> Dialect:
        return Dialect(self.pool.renderer, self.profile)

    @property
    def adapters(self) -> dict[str, object]:
        """Where the weights of each LoRA adapter came from."""
        return {name: card.get("root") for name, card in (self.models or {}).items() if card.get("parent")}

    @property
    def problems(self) -> list[str]:
        model = self.pool.model
        misnamed = not self.serves(model or None) and f"it serves {', '.join(self.models or ())}, and not {model}"
        found = self.health_problem, misnamed, self.key_problem, self.feed_problem, self.coverage_problem
        return [problem for problem in (*found, self.warming_problem) if problem]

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
        self.view.dialect = self.dialect
        if feed_port := self.pool.spec.feed_port:
            self.feed_url = str(URL(self.address).with_port(feed_port).origin())
        self._compare_keys()

    def _compare_keys(self) -> None:
        """A fingerprint that cannot be checked is no mismatch."""
        ours = self.pool.renderer.fingerprint if self.pool.renderer else None
        theirs = self.announcement.fingerprint if self.announcement else None
        mismatch = bool(ours and theirs and theirs != ours)
        self.view.holdings.comparable = ours is not None and not mismatch
        problem = (
            f"its tokenizer or chat template (fingerprint {theirs}) is not the router's ({ours}), so it is matched "
            "approximately; give both the same --model, --revision and --chat-template"
        )
        if mismatch and problem != self.key_problem:
            log.warning("worker %s: %s", self.view.id, problem)
        self.key_problem = problem if mismatch else None

    def note_position(self, position: FeedPosition | None) -> None:
        """A new epoch is a new process, whose cache may hold anything. Its feed may have said so first."""
        if self.positions and (position is None or position.epoch != self.positions[-1].epoch):
            self.positions.clear()
            index = self.view.holdings.index
            if not (position and index and index.epoch == position.epoch):
                self.view.holdings.forget()
        if position:
            self.positions.append(position)
