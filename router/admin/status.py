"""The status page, and `/status`: everything that the page and `warmroute status` show, in one reply."""

import asyncio
import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

from aiohttp import web

from worker.net.access import AdminRule
from worker.net.http import json_reply
from worker.protocol.errors import RequestError

from ..fleet.control import Control
from ..fleet.fleet import Fleet
from ..telemetry.request_log import Record, RequestLog
from ..warmup.adapters import AdapterKeeper
from ..warmup.pins import PinKeeper
from .cache_estimate import Estimator
from .history import STEP_S, History
from .notices import (
    adapter_notices,
    admission_notices,
    batch_notices,
    cache_notices,
    drain_notices,
    hold_notices,
    pin_notices,
    policy_fault_notices,
    policy_notices,
    priority_notices,
    rollout_notices,
    setup_notices,
    worker_notices,
)
from .page import page_reply
from .reports import Reports
from .service import ServiceWatch

SHOWN_REQUESTS = 25


class StatusRoutes:
    """Serves the page and `/status`. `rollout` gives the reply of `GET /rollout`."""

    def __init__(
        self,
        reports: Reports,
        log: RequestLog,
        fleet: Fleet,
        pins: PinKeeper,
        adapters: AdapterKeeper,
        control: Control,
        rollout: Callable[[], dict[str, Any]],
        weights: Callable[[], list[dict[str, Any]]],
        early_refusals: Callable[[], Mapping[str, int]],
    ) -> None:
        self._history = History(log, time.monotonic())
        self._watch = ServiceWatch(log, early_refusals, time.monotonic())
        self.estimator = Estimator(fleet, log.misses, control)
        self._reports = reports
        self._log = log
        self._fleet = fleet
        self._pins = pins
        self._adapters = adapters
        self._rollout = rollout
        self._weights = weights

    def routes(self, admin: AdminRule) -> list[web.RouteDef]:
        async def show(_: web.Request) -> web.Response:
            return page_reply(200)

        guarded = admin.guard(show)

        async def page(request: web.Request) -> web.StreamResponse:
            """The page holds no data, so it is also the body of the refusal, and can ask for the token."""
            try:
                return await guarded(request)
            except RequestError as error:
                if error.status != 401:
                    raise
                return page_reply(401)

        return [
            web.get("/", page),
            web.get("/status", admin.guard(self._status)),
            web.get("/adapters", admin.guard(self._list_adapters)),
        ]

    async def keep_history(self) -> None:
        while True:
            await asyncio.sleep(STEP_S)
            self._history.sample(time.monotonic(), time.time())
            self._watch.sample(time.monotonic())

    async def _list_adapters(self, _: web.Request) -> web.Response:
        return json_reply({"adapters": self._adapters.statuses()})

    async def _status(self, _: web.Request) -> web.Response:
        now_s = time.monotonic()
        at = time.time()
        estimate = self.estimator.latest
        stats = self._reports.stats()
        workers = self._reports.workers()
        pins = self._pins.statuses()
        adapters = self._adapters.statuses()
        rollout = self._rollout()
        weights = self._weights()
        service = self._watch.service(workers, weights, stats["queue_length"])
        notices = (
            *service.notices(),
            *drain_notices(self._fleet.local_drains),
            *hold_notices(weights, at),
            *worker_notices(workers),
            *setup_notices(self._fleet.members.values()),
            *cache_notices(stats, estimate),
            *admission_notices(stats),
            *policy_notices(stats),
            *policy_fault_notices(stats),
            *priority_notices(stats, self._fleet.members.values()),
            *batch_notices(stats),
            *pin_notices(pins),
            *adapter_notices(adapters),
            *rollout_notices(rollout, at),
        )
        recent = itertools.islice(reversed(self._log.recent.values()), SHOWN_REQUESTS)
        report = {
            "url": self._reports.url,
            "needs_key": self._reports.needs_key,
            "at": at,
            "service": service,
            "notices": sorted(notices, key=lambda notice: notice.level != "fault"),  # faults first
            "stats": stats,
            "cache_estimate": estimate,
            "history": list(self._history.points),
            "workers": workers,
            "pins": pins,
            "adapters": adapters,
            "rollout": rollout,
            "weights": weights,
            "requests": [_request_fields(record, now_s) for record in recent],
        }
        return json_reply(report, headers={"Cache-Control": "no-store"})


def _request_fields(record: Record, now_s: float) -> dict[str, Any]:
    placement = record.placement
    breakdown = record.breakdown
    prompt_tokens = None
    if breakdown:
        prompt_tokens = breakdown.prompt_tokens
    elif placement:
        prompt_tokens = placement.prediction.prompt_tokens
    return {
        "id": record.id,
        "age_s": now_s - record.arrival_s,
        "path": record.path,
        "model": record.model,
        "outcome": record.outcome,
        "status": record.status,
        "error": record.error,
        "worker": placement.chosen if placement else None,
        "reason": placement.reason if placement else None,
        "prompt_tokens": prompt_tokens,
        "cached_tokens": breakdown.cached_tokens if breakdown and not breakdown.missed_tokens.unknown else None,
        "ttft_s": record.first_byte_s if record.streamed else None,
        "duration_s": record.duration_s,
    }
