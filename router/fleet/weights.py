"""Which weights a model's engines run, and whether its requests are held for new ones."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from msgspec import Struct

UNKNOWN_VERSION = "unknown"
POLL_S = 0.05


class Hold(Struct, frozen=True):
    id: str  # new with each call that asks for it, so that every router confirms that call
    since: float  # a Unix time
    aborts: bool = False
    updater: str | None = None  # the router that is now loading weights or resetting caches under it


class Weights(Struct, frozen=True):
    """One model's part of the shared state. Engines are named by their URLs."""

    model: str
    version: str | None = None
    hold: Hold | None = None
    holders: dict[str, str | None] = {}  # the engines that took `version`, with the epoch of each that has its own feed
    failed: dict[str, str] = {}  # those that get no traffic, and why
    resets: int = 0  # how often the caches have been emptied


class WorkerWeights:
    """One worker's share of that, and the prompts that the router itself has sent it."""

    def __init__(self) -> None:
        self.version: str | None = None
        self.failure: str | None = None
        self.is_held = False
        self.own_prompts = 0

    def update(self, weights: Weights | None, url: str, epoch: str | None) -> None:
        """An engine that has joined or restarted since the release runs whatever it was started with."""
        weights = weights or Weights("")
        is_holder = url in weights.holders and weights.holders[url] in (None, epoch)
        self.version = weights.version if is_holder or weights.version is None else UNKNOWN_VERSION
        self.failure = weights.failed.get(url)
        self.is_held = weights.hold is not None

    @property
    def problem(self) -> str | None:
        if self.failure:
            return f"it gets no requests until the next update or release of weights, since {self.failure}"
        if self.version == UNKNOWN_VERSION:
            return "it has joined or restarted since the last update, so the version of its weights is unknown"
        return None

    @contextlib.asynccontextmanager
    async def computing(self) -> AsyncIterator[None]:
        """For a pin or a warm-up. It waits out a hold, and a hold that begins meanwhile waits for it."""
        while self.is_held:  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        self.own_prompts += 1
        try:
            yield
        finally:
            self.own_prompts -= 1
