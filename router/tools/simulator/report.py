"""A study as one HTML page that loads nothing from outside."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from html import escape

from msgspec.structs import astuple

from ...telemetry.miss_attribution import CAUSES
from .charts import Axis, Point, Series, heat_map, line_chart, linear_axis, log_axis
from .results import Run, Served, Study, distinct_tokens, hit_rate, pooled_hit_rate
from .sizing import Sizing

COLOURS = 5
CURVE_POINTS = 200
TIME_BINS = 40
HEAT_CELLS = 2000
CACHE_SIZES = 13
SHORTEST_S = 1e-3
SIZING_CURVES = {"ttft_p90_s": "p90", "ttft_p99_s": "p99", "ttft_p50_s": "p50"}
MEANINGS = {
    "cached": "served from a cache",
    "new": "not seen lately",
    "evicted": "was cached, and was wanted again",
    "elsewhere": "another worker had it",
    "stale": "the index predicted more than the worker found",
    "partial_block": "past the last full block",
    "unknown": "the worker gave no count",
}

STYLE = """
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2330; --soft: #5b6675; --rule: #e1e5ea; }
@media (prefers-color-scheme: dark) {
  :root { --page: #11151b; --card: #1a2029; --ink: #e6eaf0; --soft: #9aa6b5; --rule: #2e3743; }
}
.s0 { --c: #2f7fe8 } .s1 { --c: #e8862a } .s2 { --c: #1fa583 } .s3 { --c: #c862b8 } .s4 { --c: #a39a2c }
.pooled { --c: var(--soft) } .cached { --c: #1fa583 } .new { --c: #8d99a8 } .evicted { --c: #e0533f }
.elsewhere { --c: #edb02e } .stale { --c: #9a6be0 } .partial_block { --c: #5cb3e6 } .unknown { --c: #8a6a4f }
body { margin: 0 auto; padding: 28px 16px; max-width: 1140px; background: var(--page); color: var(--ink);
  font: 15px/1.45 system-ui, sans-serif; }
h1 { margin: 0; font-size: 24px; overflow-wrap: anywhere } h2 { margin: 0; font-size: 16px }
h3 { margin: 0 0 6px; font-size: 14px; overflow-wrap: anywhere }
h1 small { margin-left: 10px; padding: 2px 10px; border: 1px solid var(--soft); border-radius: 12px; font-size: 13px;
  vertical-align: middle; white-space: nowrap; }
p { margin: 4px 0 12px; color: var(--soft); font-size: 14px }
.verdict { color: var(--ink); font-size: 16px; font-weight: 600 }
main { display: grid; gap: 16px; grid-template-columns: repeat(auto-fit, minmax(min(100%, 440px), 1fr)); }
section { padding: 16px 18px; background: var(--card); border: 1px solid var(--rule); border-radius: 10px; }
.wide { grid-column: 1 / -1; overflow-x: auto }
.panels { display: grid; gap: 18px 28px; grid-template-columns: repeat(auto-fill, minmax(min(100%, 300px), 1fr)); }
h3 span { color: var(--soft); font-weight: 400 }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; }
th, td { padding: 6px 10px; text-align: right } th { color: var(--soft); font-size: 13px; font-weight: 500 }
td { border-top: 1px solid var(--rule) } tr > :first-child { padding-left: 0; text-align: left }
i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 3px; background: var(--c); }
.legend { display: flex; flex-wrap: wrap; gap: 2px 14px; margin: 8px 0 0; font-size: 13px; overflow-wrap: anywhere; }
.misses { display: grid; grid-template-columns: auto 1fr; gap: 8px 12px; align-items: center; font-size: 14px; }
.bar { display: flex; height: 26px; border-radius: 4px; overflow: hidden; }
.bar span { background: var(--c); color: #0c1015; font-size: 12px; line-height: 26px; text-align: center; }
svg { display: block; width: 100% } text { fill: var(--soft); font-size: 11.5px } .grid { stroke: var(--rule) }
polyline { fill: none; stroke: var(--c); stroke-linejoin: round; }
polyline.pooled { stroke-dasharray: 5 4 } circle { fill: var(--c); stroke: var(--card) }
.cells { fill: var(--c); shape-rendering: crispEdges } .empty { fill: var(--rule); opacity: .5 }
"""


def render(study: Study) -> str:
    sections = [_summary(study)]
    if any(run.served for run in study.runs.values()):
        sections += (
            _ttft_distribution(study),
            _hits_over_time(study),
            _miss_attribution(study),
            _cache_sizes(study),
            _loads(study),
        )
    return _page(study.trace_name, "simulated" if study.simulated else "measured", study.setting, sections)


def render_sizing(trace_name: str, setting: str, sizing: Sizing, remarks: list[str]) -> str:
    counts = sorted(workers for workers, figures in sizing.tried.items() if figures["completed"])
    series = [
        Series(f"s{index}", name, [(workers, sizing.tried[workers][key]) for workers in counts])
        for index, (key, name) in enumerate(SIZING_CURVES.items())
    ]
    most = max(sizing.tried)
    series.append(Series("pooled", "target", [(0, sizing.target_s), (most, sizing.target_s)]))
    if sizing.workers:
        answer = (sizing.workers, sizing.tried[sizing.workers]["ttft_p90_s"])
        series.insert(0, Series("evicted", f"the fewest that meet it: {sizing.workers}", [answer]))
    drawn_s = [max(SHORTEST_S, seconds) for each in series for _, seconds in each.points]
    y = log_axis(min(drawn_s), max(drawn_s), _seconds)
    chart = _chart(series, linear_axis(max(6, most), "{:g}".format), y, "workers")
    heading, *rows = sizing.table()
    lines = ["".join(f"<th>{cell}</th>" for cell in heading)]
    lines += ("".join(f"<td>{cell}</td>" for cell in row) for row in rows)
    sections = [
        _section("Latency against workers", "Time to first token, on a logarithmic scale.", chart),
        _section("Answer", "</p><p>".join(map(escape, remarks))),
        _section("Counts tried", "Times run from a request's arrival.", _table(lines), wide=True),
    ]
    return _page(trace_name, "simulated", setting, sections)


def _table(rows: list[str]) -> str:
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _page(title: str, kind: str, setting: str, sections: list[str]) -> str:
    name = escape(title)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{name}, {kind} by warmroute</title><style>{STYLE}</style></head>\n"
        f"<body><h1>{name}<small>{kind}</small></h1><p>{escape(setting)}</p>\n"
        f"<main>{''.join(sections)}</main></body></html>\n"
    )


def _styled(study: Study) -> Iterator[tuple[str, str, Run]]:
    """Each run, after the CSS class of its colour and its name."""
    return ((f"s{index % COLOURS}", name, run) for index, (name, run) in enumerate(study.runs.items()))


def _section(title: str, caption: str, content: str = "", *, wide: bool = False) -> str:
    start_tag = '<section class="wide">' if wide else "<section>"
    return f"{start_tag}<h2>{title}</h2><p>{caption}</p>{content}</section>\n"


def _swatch(style: str, name: str) -> str:
    return f'<i class="{style}"></i>{escape(name)}'


def _legend(entries: Iterable[tuple[str, str]]) -> str:
    return f'<p class="legend">{"".join(f"<span>{_swatch(*entry)}</span>" for entry in entries)}</p>'


def _chart(series: list[Series], x: Axis, y: Axis, x_title: str) -> str:
    return line_chart(series, x, y, x_title) + _legend((each.style, each.name) for each in series if each.points)


def _summary(study: Study) -> str:
    heading, *rows = study.table()
    lines = ["".join(f"<th>{cell}</th>" for cell in heading)]
    styles = {name: style for style, name, _ in _styled(study)}
    for name, *cells in rows:
        lines.append("".join(f"<td>{cell}</td>" for cell in [_swatch(styles[name], name), *cells]))
    verdict = f'<p class="verdict">{escape(text)}</p>' if (text := study.verdict()) else ""
    notes = "".join(f"<p>{escape(note)}</p>" for note in study.notes())
    caption = "TTFT is the time to first token. Times run from a request's arrival, so time held at a router counts."
    return _section("Summary", caption, verdict + _table(lines) + notes, wide=True)


def _ttft_distribution(study: Study) -> str:
    series = []
    for style, name, run in _styled(study):
        ttfts_s = sorted(max(SHORTEST_S, each.ttft_s) for each in run.served)
        ranks = sorted({(len(ttfts_s) - 1) * n // CURVE_POINTS for n in range(CURVE_POINTS + 1)}) if ttfts_s else []
        series.append(Series(style, name, [(ttfts_s[rank], (rank + 1) / len(ttfts_s)) for rank in ranks]))
    drawn_s = [ttft_s for each in series for ttft_s, _ in each.points]
    x = log_axis(min(drawn_s), max(drawn_s), _seconds)
    chart = _chart(series, x, linear_axis(1, _percent), "time to first token")
    return _section("Time to first token", "The share of requests that had it by then. Further left is better.", chart)


def _hits_over_time(study: Study) -> str:
    span_s = max(SHORTEST_S, *(each.arrival_s for run in study.runs.values() for each in run.served))
    bins = max(1, min(TIME_BINS, math.isqrt(len(study.trace.requests)) // 2))
    unit, unit_s = _time_unit(span_s)
    series = []
    for style, name, run in _styled(study):
        groups: defaultdict[int, list[Served]] = defaultdict(list)
        for each in run.served:
            groups[min(bins - 1, int(each.arrival_s / span_s * bins))].append(each)
        points = []
        for index in sorted(groups):
            rate = hit_rate(groups[index])
            if rate is not None:
                middle_s = (index + 0.5) * span_s / bins
                points.append((middle_s / unit_s, rate))
        series.append(Series(style, name, points))
    if not any(each.points for each in series):
        return _section("Hit rate over time", "No reply gave a count of cached tokens.")
    chart = _chart(series, linear_axis(span_s / unit_s, "{:g}".format), _rate_axis(series), f"arrival, in {unit}")
    return _section("Hit rate over time", "The share of prompt tokens served from a cache.", chart)


def _time_unit(span_s: float) -> tuple[str, int]:
    if span_s > 18_000:
        return "hours", 3600
    if span_s > 300:
        return "minutes", 60
    return "seconds", 1


def _miss_attribution(study: Study) -> str:
    bars = []
    seen: set[str] = set()
    for name, run in study.runs.items():
        if run.missed_tokens and run.served:
            cached_tokens = sum(each.cached_tokens or 0 for each in run.served)
            parts = dict(zip(("cached", *CAUSES), (cached_tokens, *astuple(run.missed_tokens)), strict=True))
            shares = {cause: tokens / sum(parts.values()) for cause, tokens in parts.items() if tokens}
            seen |= shares.keys()
            spans = (
                f'<span class="{cause}" style="width:{share:.3%}" title="{cause}: {share:.1%}">'
                f"{_percent(round(share, 2)) if share > 0.075 else ''}</span>"
                for cause, share in shares.items()
            )
            bars.append(f'<span>{escape(name)}</span><div class="bar">{"".join(spans)}</div>')
    if not bars:  # a client cannot see why a token missed
        return ""
    legend = "".join(_legend([(cause, f"{cause}: {meaning}")]) for cause, meaning in MEANINGS.items() if cause in seen)
    content = f'<div class="misses">{"".join(bars)}</div><p></p>{legend}'
    return _section("Miss attribution", "Every prompt token was served from a cache, or missed for one cause.", content)


def _cache_sizes(study: Study) -> str:
    trace = study.trace
    fleet_tokens = study.fleet_cache_tokens
    all_tokens = max(trace.block_size, distinct_tokens(trace))
    low = max(trace.block_size, min(all_tokens / 100, fleet_tokens or math.inf))
    x = log_axis(low, max(all_tokens, fleet_tokens or 0), _tokens)
    sizes = {round(x.ticks[0] * (all_tokens / x.ticks[0]) ** (n / (CACHE_SIZES - 1))) for n in range(CACHE_SIZES)}
    curve: list[Point] = [(size, pooled_hit_rate(trace, size)) for size in sorted(sizes | {fleet_tokens or all_tokens})]
    series = []
    for style, name, run in _styled(study):
        rate = hit_rate(run.served)
        if fleet_tokens and rate is not None:
            series.append(Series(style, name, [(fleet_tokens, rate)]))
    series.append(Series("pooled", "one pooled LRU cache", [*curve, (x.ticks[-1], curve[-1][1])]))
    caption = "Simulated, for one cache with no load to balance." + (" Dots are this fleet." if fleet_tokens else "")
    chart = _chart(series, x, _rate_axis(series), "tokens of cache in the whole fleet")
    return _section("Hit rate against cache size", caption, chart)


def _loads(study: Study) -> str:
    panels = []
    for style, name, run in _styled(study):
        if run.served:
            span_s = max(SHORTEST_S, *(each.arrival_s + each.latency_s for each in run.served))
            rows = _open_requests(run, span_s)
            shares = [f"{count / len(run.served):.1%}" for count in run.requests_by_worker().values()]
            peak = f"<span>full colour: {max(map(max, rows.values())):,.1f} open</span>"
            panels.append(f"<div><h3>{escape(name)} {peak}</h3>{heat_map(style, rows, shares, _seconds(span_s))}</div>")
    caption = "Each worker's open requests over time, held ones included, and its share of all requests."
    return _section("Load per worker", caption, f'<div class="panels">{"".join(panels)}</div>', wide=study.simulated)


def _open_requests(run: Run, span_s: float) -> dict[str, list[float]]:
    """Each worker's mean number of open requests, in each bin of time."""
    bins = max(1, min(TIME_BINS, HEAT_CELLS // len(run.worker_ids)))
    rows = {worker_id: [0.0] * bins for worker_id in run.worker_ids}
    for each in run.served:
        start = each.arrival_s / span_s * bins
        end = (each.arrival_s + each.latency_s) / span_s * bins
        for index in range(int(start), min(bins, math.ceil(end))):
            rows[each.worker_id][index] += min(end, index + 1) - max(start, index)
    return rows


def _rate_axis(series: list[Series]) -> Axis:
    return linear_axis(max(0.05, *(rate for each in series for _, rate in each.points)), _percent)


def _percent(share: float) -> str:
    return f"{share * 100:g}%"


def _seconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.0f} s"


def _tokens(tokens: float) -> str:
    thousands = min(4, int(math.log10(tokens)) // 3)
    return f"{tokens / 1000**thousands:g}{('', 'k', 'M', 'B', 'T')[thousands]}"
