"""A router's `/status` as lines for a terminal. Names are only ever text, never markup or control codes."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from .admin_client import printable

Fields = dict[str, Any]

SHOWN_REQUESTS = 5
TREND_POINTS = 40
_NONE = "-"
_FILE_DIFFERS = ", which is not what this router's fleet file says. An edit of its models replaces it"
_LEVELS = "▁▂▃▄▅▆▇█"
_SERVICE_COLOURS = {"serving": "green", "idle": "green", "failing": "red", "no_worker": "red"}
_COLOURS = {
    **dict.fromkeys(("ready", "exact", "served"), "green"),
    **dict.fromkeys(("starting", "warming", "paused", "draining", "partial", "refused", "warning"), "yellow"),
    **dict.fromkeys(("down", "failed", "broken", "fault"), "red"),
}


def status_text(report: Fields, most_workers: int | None, *, charts: bool) -> Text:
    if "error" in report:
        return Text(printable(report["error"]), "red")
    parts = (
        _service(report.get("service")),
        _notices([each for each in report["notices"] if each["kind"] != "requests"]),
        _summary(report, charts),
        _rollout(report["rollout"]),
        _workers(report["workers"], most_workers),
        _pins(report["pins"]),
        _requests(report["requests"][:SHOWN_REQUESTS]),
    )
    paragraphs = [list(part) for part in parts]
    return Text("\n\n").join(Text("\n").join(lines) for lines in paragraphs if lines)


def _service(service: Fields | None) -> Iterator[Text]:
    if service:
        colour = _SERVICE_COLOURS.get(service["state"], "yellow")
        yield Text.assemble((f"{service['title']}. ", f"bold {colour}"), printable(service["text"]))


def _notices(notices: list[Fields]) -> Iterator[Text]:
    for notice in notices:
        heading = f"{notice['level'].upper()}: {printable(notice['title'])}. "
        yield Text.assemble((heading, f"bold {_COLOURS[notice['level']]}"), printable(notice["text"]))


def _summary(report: Fields, charts: bool) -> Iterator[Text]:
    stats = report["stats"]
    workers = report["workers"]
    history = report["history"]
    now = history[-1] if history else {}
    ready = sum(each["state"] == "ready" for each in workers)
    in_flight = sum(each["in_flight"] for each in workers)
    ended = ", ".join(f"{count:,} {outcome}" for outcome, count in stats["requests"].items())
    missed = ", ".join(f"{tokens:,} {cause}" for cause, tokens in stats["missed_tokens"].items() if tokens)
    counted_tokens = stats["prompt_tokens"] - stats["missed_tokens"]["unknown"]
    hits = f"{_percent(stats['hit_rate'])} of {counted_tokens:,} counted prompt tokens since this router started"
    waits = "no stream has ended in the last 20 s"
    if now.get("ttft_p50_s") is not None:
        waits = f"p50 {_seconds(now['ttft_p50_s'])}, p90 {_seconds(now['ttft_p90_s'])}, of streams in the last 20 s"
    yield _labelled("Router", f"{report['url']}, {ready:,} of {len(workers):,} workers ready, Redis {stats['redis']}")
    yield _labelled("Requests", f"{in_flight:,} in flight, {stats['queue_length']:,} queued")
    yield _labelled("", f"{ended or 'none'} since this router started")
    for model, counts in stats.get("conversations", {}).items():
        if counts["cache_demand_ratio"] is not None:
            shown = f"{counts['resident']:,} conversations running, {counts['paused']:,} paused"
            yield _labelled(
                "Admission", f"{shown}, needing {_percent(counts['cache_demand_ratio'])} of {model}'s cache"
            )
    for weights in report.get("weights", ()):
        if weights["version"]:
            yield _labelled("Weights", " of ".join(filter(None, (weights["version"], weights["model"]))))
    if splits := stats.get("splits"):
        yield _labelled("Prefill", ", ".join(f"{count:,} {result}" for result, count in splits.items()))
    yield _labelled("Hit rate", hits + (_sparkline(history, "hit_rate", 1.0) if charts else ""))
    if prompt_tokens := sum(row["prompt_tokens"] for row in report.get("usage", ())):
        share = _percent(sum(row["cached_tokens"] for row in report["usage"]) / prompt_tokens)
        yield _labelled(
            "", f"{share} of {prompt_tokens:,} on all {stats['routers']} routers, since usage was first kept"
        )
    yield _labelled("First token", waits + (_sparkline(history, "ttft_p50_s") if charts else ""))
    yield _labelled("Missed", f"{missed} tokens since this router started" if missed else "nothing")


def _rollout(rollout: Fields) -> Iterator[Text]:
    if rollout["revision"] is not None:
        target = f", rolling out {rollout['target']}" if rollout["target"] else ""
        differs = rollout["file_differs"] and not target
        yield _labelled("Revision", f"{rollout['revision']}{target}{_FILE_DIFFERS if differs else ''}")
    for model in rollout["models"]:
        yield _labelled("", f"{model['model']}: {model['percent']:g}% moved; {model['message']}")


def _workers(workers: list[Fields], most: int | None) -> Iterator[Text]:
    shown = sorted(workers, key=lambda each: (each["state"] != "down", not each["problems"], each["id"]))[:most]
    rows = [
        [*map(each.get, ("id", "state", "pool", "model")), each["in_flight"], _percent(_fill(each)), each["index"]]
        for each in shown
    ]
    lines = _table("WORKER,STATE,POOL,MODEL,IN FLIGHT,CACHE FILL,INDEX", rows)
    yield from lines[:1]
    for worker, line in zip(shown, lines[1:], strict=True):
        yield line
        yield from (Text(f"  {printable(problem)}", "yellow") for problem in worker["problems"])
    if len(shown) < len(workers):
        yield Text(f"and {len(workers) - len(shown):,} more", "dim")


def _pins(pins: list[Fields]) -> list[Text]:
    rows = [[pin["name"], f"{pin['actual']} of {pin['replicas']}", pin["tokens"], pin["problem"]] for pin in pins]
    return _table("PIN,WORKERS,TOKENS,PROBLEM", rows)


def _requests(requests: list[Fields]) -> list[Text]:
    fields = ("id", "outcome", "worker", "reason", "prompt_tokens", "cached_tokens")
    lines = _table("REQUEST,OUTCOME,WORKER,REASON,TOKENS,CACHED", [[each[k] for k in fields] for each in requests])
    shown = lines[:1]
    for request, line in zip(requests, lines[1:], strict=True):
        shown += [line, Text(f"  {printable(request['error'])}", "yellow")] if request.get("error") else [line]
    return shown


def _table(headings: str, rows: Sequence[Sequence[object]]) -> list[Text]:
    if not rows:
        return []
    cells = [headings.split(","), *([_NONE if cell is None else printable(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines: list[Text] = []
    for row in cells:
        padded = zip(row, widths, strict=True)
        line = Text.assemble(*((c + " " * (width + 2 - cell_len(c)), _COLOURS.get(c, "")) for c, width in padded))
        line.rstrip()
        line.stylize("" if lines else "bold")
        lines.append(line)
    return lines


def _labelled(label: str, text: str) -> Text:
    return Text.assemble((label.ljust(13), "bold"), printable(text))


def _fill(worker: Fields) -> float | None:
    if not worker["capacity_tokens"]:
        return None
    tokens = (worker["cached_blocks"] - worker["host_blocks"]) * (worker["block_size"] or 0)
    return min(1.0, float(tokens / worker["capacity_tokens"]))


def _sparkline(history: list[Fields], field: str, top: float | None = None) -> str:
    values = [point[field] for point in history[-TREND_POINTS:]]
    top = top or max((value for value in values if value), default=1.0)
    bars = (" " if value is None else _LEVELS[round(value / top * (len(_LEVELS) - 1))] for value in values)
    return "  " + "".join(bars).strip()


def _percent(share: float | None) -> str:
    return _NONE if share is None else f"{share:.0%}"


def _seconds(seconds: float | None) -> str:
    if seconds is None:
        return _NONE
    return f"{1000 * seconds:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"
