"""The figures of a run, simulated or live."""

from collections import Counter, OrderedDict
from statistics import fmean
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from ...telemetry.miss_attribution import Misses
from .trace import Trace

TIE = 1.02  # times within this factor of each other count as equal
COLUMNS = {
    "hit_rate": "hit rate",
    "ttft_mean_s": "mean TTFT",
    "ttft_p50_s": "p50",
    "ttft_p90_s": "p90",
    "ttft_p99_s": "p99",
    "latency_mean_s": "mean latency",
    "completed": "completed",
    "failed": "failed",
}
SESSION_COLUMNS = {"ttft_max_s": "max TTFT", "session_mean_s": "mean session", "makespan_s": "makespan"}


class Served(Struct):
    """One completed request. `ttft_s` and `latency_s` run from its arrival, so time held at a router counts."""

    arrival_s: float
    ttft_s: float
    latency_s: float
    prompt_tokens: int
    cached_tokens: int | None
    worker_id: str
    output_tokens: int = 0  # 0 if unknown
    session: int | None = None

    @property
    def end_s(self) -> float:
        return self.arrival_s + self.latency_s


class Run(Struct):
    """The outcome of one trace, under one policy or against one endpoint."""

    served: list[Served]
    failures: dict[str, int]  # by cause
    worker_ids: list[str]
    missed_tokens: Misses | None  # only a router knows why a token missed
    session_turns: dict[int, int] = {}  # how many requests each of the trace's sessions has
    moved: dict[str, int] = {}  # `copied_tokens` and `split_requests`, where there were any

    def session_times_s(self) -> list[float]:
        """From the first arrival to the last token, of each session whose every turn completed."""
        turns: dict[int, list[Served]] = {}
        for each in self.served:
            if each.session is not None:
                turns.setdefault(each.session, []).append(each)
        whole = [served for session, served in turns.items() if len(served) == self.session_turns[session]]
        return [max(each.end_s for each in served) - min(each.arrival_s for each in served) for served in whole]

    def requests_by_worker(self) -> dict[str, int]:
        return dict.fromkeys(self.worker_ids, 0) | Counter(each.worker_id for each in self.served)

    def unknown_hits(self) -> int:
        """How many replies had no count of cached tokens."""
        return sum(each.cached_tokens is None for each in self.served)

    def document(self) -> dict[str, Any]:
        """What `--json` prints of it."""
        session_times_s = self.session_times_s()
        return figures(self.served, len(self.served) + sum(self.failures.values())) | {
            "session_mean_s": fmean(session_times_s) if session_times_s else None,
            "sessions_completed": len(session_times_s),
            "sessions_failed": len(self.session_turns) - len(session_times_s),
            "failures": self.failures,
            "unknown_hits": self.unknown_hits(),
            "prompt_tokens": sum(each.prompt_tokens for each in self.served),
            "cached_tokens": sum(each.cached_tokens or 0 for each in self.served),
            "missed_tokens": asdict(self.missed_tokens) if self.missed_tokens else None,
            "copied_tokens": self.moved.get("copied_tokens", 0),
            "split_requests": self.moved.get("split_requests", 0),
            "requests_by_worker": self.requests_by_worker(),
        }


class Study(Struct):
    """Runs of one trace, to be shown side by side."""

    trace_name: str
    trace: Trace
    setting: str  # in words
    runs: dict[str, Run]
    fleet_cache_tokens: int | None  # of every tier; None when the runs were live

    @property
    def simulated(self) -> bool:
        return self.fleet_cache_tokens is not None

    def table(self) -> list[list[str]]:
        """A heading, and then a row for each run, the best first."""
        has_sessions = any(run.session_turns for run in self.runs.values())
        columns = COLUMNS | SESSION_COLUMNS if has_sessions else COLUMNS
        rows = [["policy" if self.simulated else "endpoint", *columns.values()]]
        for name, document in self._ranked():
            rows.append([name, *(cell(key, document[key]) for key in columns)])
        return rows

    def verdict(self) -> str | None:
        """Which run is best, and by how much. None for a single run."""
        ranked = [(name, document) for name, document in self._ranked() if document["completed"]]
        if len(ranked) < 2:
            return None
        (best, ours), (second, theirs) = ranked[:2]
        if ours["failed"] < theirs["failed"]:
            return f"{best} is best: {ours['failed']:,} requests failed, against {theirs['failed']:,} with {second}."
        best_s, second_s = ours["ttft_mean_s"], theirs["ttft_mean_s"]
        tied = [
            name for name, each in ranked if each["failed"] == ours["failed"] and each["ttft_mean_s"] <= best_s * TIE
        ]
        if len(tied) > 1:
            return f"No clear winner: the mean times to first token of {', '.join(tied)} are within {TIE - 1:.0%}."
        verdict = (
            f"{best} is best: its mean time to first token is {best_s:.3f} s, "
            f"{1 - best_s / second_s:.0%} below the {second_s:.3f} s of {second}."
        )
        quickest, other = min(ranked, key=lambda each: each[1]["latency_mean_s"])
        if other["latency_mean_s"] * TIE < ours["latency_mean_s"]:
            verdict += (
                f" But {quickest} has a mean latency {1 - other['latency_mean_s'] / ours['latency_mean_s']:.0%} lower."
            )
        return verdict

    def _ranked(self) -> list[tuple[str, dict[str, Any]]]:
        """Failures come first in the order, since the times leave those requests out."""
        documents = [(name, run.document()) for name, run in self.runs.items()]
        return sorted(documents, key=lambda each: (each[1]["failed"], each[1]["ttft_mean_s"] or 0))

    def notes(self) -> list[str]:
        """What the table's figures leave out."""
        notes = []
        for name, run in self.runs.items():
            if run.failures:
                causes = ", ".join(f"{count} {cause}" for cause, count in run.failures.items())
                notes.append(f"{name}: the figures leave out requests that failed: {causes}.")
            if unfinished := len(run.session_turns) - len(run.session_times_s()):
                notes.append(f"{name}: the mean session leaves out {unfinished} sessions in which a turn failed.")
            if copied_tokens := run.moved.get("copied_tokens"):
                notes.append(f"{name}: the hit rate includes {copied_tokens:,} tokens that were copied from peers.")
            if split_requests := run.moved.get("split_requests"):
                notes.append(f"{name}: {split_requests:,} requests were split.")
            if unknown := run.unknown_hits():
                notes.append(f"{name}: the hit rate leaves out {unknown} replies with no count of cached tokens.")
        return notes


def cell(key: str, value: float | None) -> str:
    if value is None:
        return "unknown"
    if key.endswith("_s"):
        return f"{value:.3f} s"
    return f"{value:.1%}" if key == "hit_rate" else f"{value:,}"


def percentile(ordered: list[float], percent: int) -> float:
    return ordered[min(len(ordered) - 1, len(ordered) * percent // 100)]


def hit_rate(served: list[Served]) -> float | None:
    """Over the requests whose worker gave a count."""
    prompt_tokens = sum(each.prompt_tokens for each in served if each.cached_tokens is not None)
    return sum(each.cached_tokens or 0 for each in served) / prompt_tokens if prompt_tokens else None


def figures(served: list[Served], requests: int) -> dict[str, Any]:
    ttfts_s = sorted(each.ttft_s for each in served)
    tpots_s = [(each.latency_s - each.ttft_s) / (each.output_tokens - 1) for each in served if each.output_tokens > 1]
    tpots_s.sort()
    return {
        "hit_rate": hit_rate(served),
        "ttft_mean_s": fmean(ttfts_s) if served else None,
        **{f"ttft_p{percent}_s": percentile(ttfts_s, percent) if served else None for percent in (50, 90, 99)},
        "latency_mean_s": fmean(each.latency_s for each in served) if served else None,
        "completed": len(served),
        "failed": requests - len(served),
        "ttft_max_s": ttfts_s[-1] if served else None,
        "tpot_mean_s": fmean(tpots_s) if tpots_s else None,
        "tpot_p99_s": percentile(tpots_s, 99) if tpots_s else None,
        "makespan_s": max((each.end_s for each in served), default=None),
    }


def session_turns(trace: Trace) -> dict[int, int]:
    return dict(Counter(request.session for request in trace.requests if request.session is not None))


def distinct_tokens(trace: Trace) -> int:
    """The size of a cache that would never evict."""
    return len({block for request in trace.requests for block in request.blocks}) * trace.block_size


def pooled_hit_rate(trace: Trace, cache_tokens: int) -> float:
    """The hit rate of one LRU cache of that size, with no load to balance."""
    cache: OrderedDict[int, None] = OrderedDict()
    hit_blocks = 0
    for request in trace.requests:
        hit_blocks += next((n for n, block in enumerate(request.blocks) if block not in cache), len(request.blocks))
        for block in reversed(request.blocks):
            cache[block] = None
            cache.move_to_end(block)
        for _ in range(len(cache) - cache_tokens // trace.block_size):
            cache.popitem(last=False)
    return hit_blocks * trace.block_size / sum(request.prompt_tokens for request in trace.requests)
