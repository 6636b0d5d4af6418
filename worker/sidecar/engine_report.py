"""What an engine's `/metrics`, `/v1/models` and info route say, read by the rules of its profile. No I/O."""

import re
from collections import defaultdict
from collections.abc import Iterator

import msgspec
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from ..engines import STOCK_ENGINES, EngineProfile
from ..engines.cache_rules import CacheRules, Figure, InfoRoute, Series
from ..protocol.feed import MAX_RANKS
from .events import MAX_BLOCK_TOKENS

_STARTED = "process_start_time_seconds"
_SUMMED = (Figure.PROMPT_TOKENS, Figure.DEVICE_HIT_TOKENS, Figure.HOST_HIT_TOKENS)
_MAX_FIGURE = 1 << 53

_Figures = dict[Figure, float]


class Prefills(Struct, frozen=True):
    """Totals since the engine started: prompts prefilled, their tokens that it computed, and the time."""

    count: int = 0
    tokens: int = 0
    time_s: float = 0.0


class RankReport(Struct):
    """One data-parallel rank's sizes and load. A size that the engine does not give is 0."""

    page_tokens: int = 0
    capacity_tokens: int = 0
    waiting: int | None = None  # None without a gauge
    running: int = 0
    usage: float = 0.0
    prefills: Prefills = Prefills()
    pool_pages: int = 0  # that all cache groups share
    hybrid: bool = False
    speculative: bool = False


class Process(Struct, frozen=True):
    """What tells one engine process from the next: its start time, or else a counter that falls.

    Either may be missing.
    """

    started_s: float | None = None
    prompt_tokens: int | None = None

    def replaces(self, earlier: "Process") -> bool:
        if self.started_s and earlier.started_s:
            return self.started_s != earlier.started_s
        return self.prompt_tokens is not None and self.prompt_tokens < (earlier.prompt_tokens or 0)


class Metrics(Struct):
    """One reading of `/metrics`."""

    process: Process = Process()
    ranks: list[RankReport] = []
    hit_tokens: int = 0
    host_hit_tokens: int = 0
    caching: bool = True
    engine: EngineProfile | None = None  # whose metrics these are


class ModelCard(Struct, frozen=True):
    """A model in `/v1/models`. An adapter has a `parent`, and its `root` is where its weights came from."""

    id: str
    root: str | None = None
    parent: str | None = None


class _ModelList(Struct):
    data: list[ModelCard]


def read_cards(body: bytes) -> list[ModelCard] | None:
    try:
        return msgspec.json.decode(body, type=_ModelList).data
    except (ValueError, RecursionError):
        return None


def read_server_info(route: InfoRoute, body: bytes) -> list[RankReport]:
    try:
        info = route.read(body)
    except (ValueError, RecursionError):
        return []
    capacity_tokens = info.capacity_tokens if 0 < info.capacity_tokens < _MAX_FIGURE else 0
    rank = RankReport(_page_tokens(info.page_tokens), capacity_tokens, hybrid=info.hybrid, speculative=info.speculative)
    return [rank] * min(MAX_RANKS, info.ranks)


def read_metrics(text: str) -> Metrics:
    """Reads the names of every stock engine, so that a wrong `--engine` can be told from missing metrics."""
    started_s = next((sample.value for sample in _samples(text, {_STARTED})), None)
    for engine in STOCK_ENGINES.values():
        assert engine.cache is not None
        if samples := list(_samples(text, {series.name for series in engine.cache.series})):
            return _metrics(engine, engine.cache, samples, started_s)
    return Metrics(Process(started_s))


def _metrics(engine: EngineProfile, rules: CacheRules, samples: list[Sample], started_s: float | None) -> Metrics:
    totals: _Figures = {Figure.PROMPT_TOKENS: 0} if rules.lazy_counters else {}
    by_rank: defaultdict[int, _Figures] = defaultdict(dict)
    for sample in samples:
        for figure, value in _figures(rules.series, sample):
            if figure in _SUMMED:
                totals[figure] = totals.get(figure, 0) + value
            else:  # each tensor-parallel rank may report the same figure
                figures = by_rank[_whole(sample.labels.get(rules.rank_label, ""))]
                figures[figure] = max(value, figures.get(figure, 0))
    prompt_tokens = int(totals[Figure.PROMPT_TOKENS]) if Figure.PROMPT_TOKENS in totals else None
    host_hit_tokens = int(totals.get(Figure.HOST_HIT_TOKENS, 0))
    return Metrics(
        process=Process(started_s, prompt_tokens),
        ranks=[_rank(by_rank[rank], len(by_rank)) for rank in sorted(by_rank)[:MAX_RANKS]],
        hit_tokens=int(totals.get(Figure.DEVICE_HIT_TOKENS, 0)) + host_hit_tokens,
        host_hit_tokens=host_hit_tokens,
        caching=not any(Figure.CACHING_OFF in figures for figures in by_rank.values()),
        engine=engine,
    )


def _samples(text: str, names: set[str]) -> Iterator[Sample]:
    """Only the wanted lines are parsed: an engine's metrics have thousands, and are read twice a second."""
    for line in re.findall(rf"^(?:{'|'.join(sorted(names))})[{{ ].*$", text, re.MULTILINE):
        try:
            parsed = [sample for family in text_string_to_metric_families(line) for sample in family.samples]
        except (ValueError, IndexError, OverflowError):
            continue
        yield from (sample for sample in parsed if sample.name in names and 0 <= sample.value < _MAX_FIGURE)


def _figures(known: tuple[Series, ...], sample: Sample) -> Iterator[tuple[Figure, float]]:
    for series in known:
        if series.name == sample.name and series.selects(sample.labels):
            value = _whole(sample.labels.get(series.value_label, "")) if series.value_label else sample.value
            yield series.figure, value


def _rank(figures: _Figures, ranks: int) -> RankReport:
    page_tokens = _page_tokens(int(figures.get(Figure.PAGE_TOKENS, 0)))
    pages = int(figures.get(Figure.PAGES_OF_ALL_RANKS, 0)) // ranks
    return RankReport(
        page_tokens=page_tokens,
        capacity_tokens=int(figures.get(Figure.CAPACITY_TOKENS, 0)) or pages * page_tokens,
        waiting=int(figures[Figure.WAITING]) if Figure.WAITING in figures else None,
        running=int(figures.get(Figure.RUNNING, 0)),
        usage=figures.get(Figure.USAGE, 0.0),
        prefills=_prefills(figures),
        pool_pages=pages,
        hybrid=figures.get(Figure.STATE_SLOTS, 0) > 0,
        speculative=Figure.SPECULATES in figures,
    )


def _prefills(figures: _Figures) -> Prefills:
    """All three totals or none, since a time without its tokens would give a wrong rate."""
    try:
        return Prefills(int(figures[Figure.PREFILLS]), int(figures[Figure.PREFILL_TOKENS]), figures[Figure.PREFILL_S])
    except KeyError:
        return Prefills()


def _page_tokens(size: int) -> int:
    return size if 0 < size <= MAX_BLOCK_TOKENS else 0


def _whole(text: str) -> int:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 13 else 0
