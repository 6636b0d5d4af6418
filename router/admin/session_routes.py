"""`GET /sessions`, and `DELETE /sessions/{name}`."""

import time
from collections import Counter

from aiohttp import web
from msgspec import Struct

from worker.net.access import AdminRule
from worker.net.http import json_reply
from worker.protocol.hashing import format_hash

from ..fleet.fleet import Fleet
from ..prompts.session_names import session_key
from ..scheduling.sessions import Sessions
from ..scheduling.tenants import ANYONE, Caller, Tenants

LISTED_SESSIONS = 1000


class Session(Struct):
    """Only a hash of its name is kept."""

    hash: str
    worker: str
    idle_s: float


class SessionList(Struct):
    """`by_worker` counts them all, and `sessions` has the latest."""

    by_worker: dict[str, int]
    sessions: list[Session]


class Unbound(Struct):
    name: str
    removed: bool


class SessionRoutes:
    def __init__(self, sessions: Sessions, tenants: Tenants, fleet: Fleet) -> None:
        self._sessions = sessions
        self._tenants = tenants
        self._fleet = fleet

    def routes(self, admin: AdminRule) -> list[web.RouteDef]:
        return [
            web.get("/sessions", admin.guard(self._list)),
            web.delete("/sessions/{name:.+}", admin.guard(self._remove)),
        ]

    async def _list(self, _: web.Request) -> web.Response:
        now_s = time.monotonic()
        bound = [each for each in self._sessions.live(now_s) if each.worker_id]
        latest = reversed(bound[-LISTED_SESSIONS:])
        listed = [Session(format_hash(each.key), each.worker_id, round(now_s - each.used_s, 1)) for each in latest]
        return json_reply(SessionList(Counter(each.worker_id for each in bound), listed))

    async def _remove(self, request: web.Request) -> web.Response:
        """A session is per model, and this ends it on each unless the request names one."""
        name = request.match_info["name"]
        tenant = request.query.get("tenant") or self._tenants.sole_name
        caller = Caller(tenant, may_pin=False, isolated=self._tenants.isolated) if tenant else ANYONE
        served = {model for member in self._fleet.members.values() for model in member.models or ()}
        models = [request.query["model"]] if "model" in request.query else [None, *served, *self._fleet.routes]
        removed = [self._sessions.unbind(session_key(caller.scope(name), each), time.monotonic()) for each in models]
        return json_reply(Unbound(name, any(removed)))
