"""Whether requests are being served, and if not, why: the first thing that the page and `warmroute status` say."""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any, Literal

from msgspec import Struct

from ..telemetry.request_log import Record, RequestLog
from .notices import Notice, named

WINDOW_S = 60.0
FAILING_SHARE = 0.05  # of the requests that were served or failed


class Service(Struct):
    """The counts are of this router's requests that ended in the last `window_s`."""

    state: Literal["serving", "idle", "starting", "held", "refusing", "failing", "no_worker"]
    title: str
    text: str
    served: int
    failed: int
    refused: int
    window_s: float = WINDOW_S

    def notices(self) -> list[Notice]:
        """For scripts that read only the notices. The workers' and the holds' states have notices of their own."""
        if self.state not in ("failing", "refusing"):
            return []
        return [Notice("requests", "fault" if self.state == "failing" else "warning", self.title, self.text)]


class ServiceWatch:
    """`early_refusals` counts, by code, the requests that were refused before their body and so have no record."""

    def __init__(self, log: RequestLog, early_refusals: Callable[[], Mapping[str, int]], now_s: float) -> None:
        self._log = log
        self._early_refusals = early_refusals
        self._samples: deque[tuple[float, Counter[str], Counter[str]]] = deque()
        self.sample(now_s)

    def sample(self, now_s: float) -> None:
        self._samples.append((now_s, self._log.outcomes.copy(), Counter(self._early_refusals())))
        while len(self._samples) > 1 and self._samples[1][0] <= now_s - WINDOW_S:
            self._samples.popleft()

    def service(self, workers: list[dict[str, Any]], weights: list[dict[str, Any]], queued: int) -> Service:
        _, outcomes_before, early_before = self._samples[0]
        outcomes = self._log.outcomes - outcomes_before
        early = Counter(self._early_refusals()) - early_before
        served, failed = outcomes["served"], outcomes["failed"] + outcomes["broken"]
        counts = served, failed, outcomes["refused"] + early.total()
        tally = (
            f"In the last minute, this router served {served:,} request{'s' * (served != 1)}; "
            f"{failed:,} failed, and {counts[2]:,} {'was' if counts[2] == 1 else 'were'} refused."
        )
        if early and outcomes["refused"]:
            tally += f" Of the refusals, {early.total():,} came before the body was read, and are not listed."
        if not any(worker["state"] == "ready" for worker in workers):
            if coming := [worker["id"] for worker in workers if worker["state"] in ("starting", "warming")]:
                return Service(
                    "starting", "Starting", f"Requests are served once {named(coming)} can take them.", *counts
                )
            return Service("no_worker", "Requests are not being served", _why_no_worker(workers), *counts)
        if failed > FAILING_SHARE * (served + failed) or self._has_failed_last:
            title = "Some requests are failing" if served else "Requests are failing"
            title = title if failed else "The last request failed"
            return Service("failing", title, f"{tally} {_latest_error(self._latest('failed', 'broken'))}", *counts)
        if held := [each["model"] or "the model" for each in weights if each["held"]]:
            text = f"Those for {named(held)} wait until warmroute weights release. {tally}"
            return Service("held", "Requests are held for new weights", text, *counts)
        if counts[2] and not served:
            why = _latest_error(self._latest("refused")) if outcomes["refused"] else _early_error(early)
            return Service("refusing", "Requests are being refused", f"{tally} {why}", *counts)
        running = queued + sum(worker["in_flight"] for worker in workers)
        if served:
            return Service("serving", "Serving", tally, *counts)
        if running:
            return Service(
                "serving", "Working", f"{running:,} running or queued, and none served in the last minute.", *counts
            )
        return Service("idle", "Ready", "No request has ended on this router in the last minute.", *counts)

    @property
    def _has_failed_last(self) -> bool:
        """So that clients who have given up do not turn the page green."""
        latest = self._latest("served", "failed", "broken")
        has_served_lately = self._log.outcomes["served"] > self._samples[0][1]["served"]
        return latest is not None and latest.outcome != "served" and not has_served_lately

    def _latest(self, *outcomes: str) -> Record | None:
        records = [record for outcome, record in self._log.latest.items() if outcome in outcomes]
        return max(records, key=lambda record: record.arrival_s + (record.duration_s or 0), default=None)


def _why_no_worker(workers: list[dict[str, Any]]) -> str:
    if not workers:
        return "No worker has been found. Start one, or check --worker-urls, --redis-url or the fleet file."
    states = ", ".join(f"{count:,} {state}" for state, count in Counter(each["state"] for each in workers).items())
    example = next((f" {each['id']}: {each['problems'][0]}." for each in workers if each["problems"]), "")
    return f"No worker is ready: {states}.{example}"


def _latest_error(record: Record | None) -> str:
    return f"The latest: {record.error.rstrip('.')}." if record and record.error else ""


def _early_error(early: Counter[str]) -> str:
    [(code, _)] = early.most_common(1)
    return f"Most were turned away before their body was read, with the code {code}."
