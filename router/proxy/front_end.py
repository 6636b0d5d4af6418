"""What the rest of a router may ask of the part that faces clients, and what that part may ask back."""

import socket
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from msgspec import Struct

from ..config.access import Access
from ..prompts.preprocessor import PromptRules


class ProxySettings(Struct, frozen=True, kw_only=True):
    """All that a serving process needs to be told. It changes when the fleet file does."""

    access: Access
    rules: PromptRules
    reply_headers: bool
    worker_api_key: str | None
    worker_ca: str | None
    tokenize_budget_s: float
    tls_cert: str | None
    tls_key: str | None
    drain_s: float
    cors_origins: tuple[str, ...]
    extra_paths: tuple[str, ...]
    traces: bool


class ProxyStats(Struct):
    """What only the sockets show."""

    refusals: dict[str, int] = {}  # before a body was whole, by code
    held_bytes: int = 0
    replaced_processes: int = 0


class FrontEnd(Protocol):
    """A `Proxy` in the router's own process, or the `Supervisor` of several."""

    def configure(self, settings: ProxySettings) -> None:
        """Raises SetupError for a certificate that it cannot use, after it has taken the rest."""

    def abandon(self, url: str, paused: bool) -> None:
        """Gives up on the requests to a worker that has gone silent, or on those that wait in a `paused` one."""

    def stats(self) -> ProxyStats: ...

    def serving(self, sock: socket.socket) -> AbstractAsyncContextManager[None]:
        """Serves until the block ends, and then lets running requests finish."""


class FleetStatus(Protocol):
    """The answers to the routes that no worker sees."""

    async def readiness(self) -> dict[str, Any]:
        """Raises RequestError while the router is not ready."""

    async def model_cards(self) -> list[dict[str, Any]]: ...
