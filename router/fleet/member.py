"""One worker of the fleet: how to reach it, what it says of itself, and its view for placement."""

from collections import deque
from typing import Any, Literal

from msgspec import Struct
from yarl import URL

from worker.protocol.feed import Announcement
from worker.protocol.http import join_host_port

from ..placement.view import WorkerView

State = Literal["starting", "ready", "down"]


class FeedPosition(Struct):
    """How far a worker's feed has got, from its health check."""

    id: str
    epoch: str
    seq: int


class Member:
    def __init__(self, url: str) -> None:
        self.url = url
        self.view = WorkerView(join_host_port(URL(url).host or "", URL(url).port or 80), url)
        self.state: State = "starting"
        self.probed = False
        self.models: dict[str, dict[str, Any]] | None = None  # cards by name; None if the worker will not say
        self.announcement: Announcement | None = None
        self.positions: deque[FeedPosition] = deque(maxlen=3)  # from the latest health checks, oldest first
        self.feed_source: str | None = None  # "redis" or "http"
        self.health_problem: str | None = None
        self.feed_problem: str | None = None
        self.key_problem: str | None = None

    @property
    def problems(self) -> list[str]:
        return [problem for problem in (self.health_problem, self.key_problem, self.feed_problem) if problem]

    def serves(self, model: str | None) -> bool:
        return model is None or self.models is None or model in self.models

    def note_position(self, position: FeedPosition | None) -> None:
        """A new epoch is a new process, whose cache is empty."""
        if self.positions and (position is None or position.epoch != self.positions[-1].epoch):
            self.positions.clear()
            self.view.holdings.forget()
        if position:
            self.positions.append(position)
            self.view.id = position.id
