"""Asks a worker's sidecar where its feed has got, and makes sure that the feed is that worker's."""

import errno
from collections.abc import Callable

import aiohttp
import msgspec
from yarl import URL

from worker.net.http import is_loopback, normalize_url
from worker.net.shortage import is_own_shortage
from worker.protocol.errors import SetupError
from worker.protocol.feed import FeedPosition, Health

from .control import CONTROL_FAULTS, Control, RefusedError, describe
from .member import Member

TIMEOUT_S = 1.0


class SidecarCheck:
    """A sidecar is not on the request path, so its faults do not count against the worker's health.

    Another engine's sidecar may take its port. A member that was found by that port then becomes that engine, and any
    other refuses the feed. `has_worker_at` tells whether a URL is a member's.
    """

    def __init__(self, member: Member, control: Control, has_worker_at: Callable[[str], bool]) -> None:
        self._member = member
        self._control = control
        self._has_worker_at = has_worker_at
        self._has_named_member = False  # whether a sidecar has given the very URL by which the router knows the engine

    async def ask(self, feed_url: str) -> None:
        member = self._member
        try:
            health = parse_health(await self._control.call("GET", f"{feed_url}/health", timeout_s=TIMEOUT_S))
        except (*CONTROL_FAULTS, RefusedError) as error:
            if is_own_shortage(error):
                raise
            refused = isinstance(error, OSError) and error.errno == errno.ECONNREFUSED
            member.note_sidecar_failure(f"cannot reach its sidecar at {feed_url}: {describe(error)}", refused=refused)
            return
        position = next((each for each in health.feeds if each.rank == member.rank), health.feed)
        if member.is_found_by_sidecar and position:
            member.note_engine(engine_url_of(health) or member.address)
        elif position and self._is_foreign(health, position):
            owner = health.engine_url or position.id
            member.note_foreign_feed(position.id, f"the feed at {feed_url} is that of another engine, {owner}")
            return
        if member.feed_url:
            member.note_sidecar_answer(health.engine_url)
            member.note_position(position)

    def _is_foreign(self, health: Health, position: FeedPosition) -> bool:
        member = self._member
        is_from_lease = not member.pool.spec.feed_port
        try:
            engine_url = engine_url_of(health)
        except aiohttp.ClientError:
            return is_from_lease
        if engine_url is None:
            return is_from_lease and member.announcement is not None and member.announcement.id != position.id
        as_seen_from_here = _on_host_of(member.url, engine_url)
        if member.url in (engine_url, as_seen_from_here):
            self._has_named_member = True
            return False
        # With `feed_port`, a sidecar may know its engine by another URL than the router does, as behind a proxy.
        return is_from_lease or self._has_named_member or self._has_worker_at(as_seen_from_here)


def parse_health(reply: bytes) -> Health:
    try:
        return msgspec.json.decode(reply, type=Health)
    except (ValueError, RecursionError):
        return Health()


def engine_url_of(health: Health) -> str | None:
    """None unless `health` is a sidecar's."""
    try:
        return normalize_url(health.engine_url) if health.engine_url else None
    except SetupError as error:
        raise aiohttp.ClientError(f"its sidecar's --advertise-url: {error}") from None


def _on_host_of(member_url: str, engine_url: str) -> str:
    """A loopback address in a sidecar's answer means the sidecar's own host."""
    url = URL(engine_url)
    if not is_loopback(url.host or ""):
        return engine_url
    return str(url.with_host(URL(member_url).host or "")).rstrip("/")
