"""A pool: workers that are found in one way, and that tokenize alike."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from worker.engines import EngineProfile
from worker.rendering.renderer import Renderer

from ..config.schema import PoolSpec, TokenizerMode
from .discovery.endpoints import Presence

if TYPE_CHECKING:
    from .member import Member


class Pool:
    """The running form of a `PoolSpec`. Discovery reports its workers, and it calls `on_change` when they change."""

    def __init__(self, model: str, spec: PoolSpec, on_change: Callable[[], None]) -> None:
        self.model = model
        self.spec = spec
        self.renderer: Renderer | None = None
        self.tokenizer: TokenizerMode = "auto"
        self.kv_transfer: str | None = None
        self.max_concurrent: int | None = None
        self.endpoints: Mapping[str, Presence] = {}
        self.members: list[Member] = []
        self.searched = not (spec.dns or spec.kubernetes)  # whether discovery has answered or failed once
        self.problem: str | None = None  # in finding its workers
        self.tokenizer_problem: str | None = None  # why its tokenizer could not be loaded yet
        self.fatal_error: str | None = None  # that only another revision can mend
        self._on_change = on_change

    def report(self, endpoints: Mapping[str, Presence] | None, problem: str | None) -> None:
        """With None, the last endpoints stay."""
        self.searched = True
        self.problem = problem
        if endpoints is not None and endpoints != self.endpoints:
            self.endpoints = dict(endpoints)
            self._on_change()


class TokenizationProfile(NamedTuple):
    """Workers with equal profiles make the same tokens of a request.

    `asked` names a group of workers whose /tokenize makes the tokens, in place of a `renderer`.
    """

    renderer: Renderer | None
    engine: EngineProfile
    asked: int | None = None
