"""What an engine's `/metrics`, `/v1/models` and `/server_info` say, read into one report. No I/O."""

import math
import re
from collections import defaultdict

import msgspec
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from ..protocol.feed import MAX_RANKS, Load
from .events import MAX_BLOCK_TOKENS

_MEANINGS = {
    "process_start_time_seconds": "started",
    "vllm:num_requests_waiting": "waiting",
    "vllm:num_requests_running": "running",
    "vllm:kv_cache_usage_perc": "usage",
    "vllm:gpu_cache_usage_perc": "usage",
    "vllm:prefix_cache_queries_total": "prompt",
    "vllm:prefix_cache_hits_total": "hit",
    "vllm:external_prefix_cache_hits_total": "host_hit",
    "vllm:cache_config_info": "config",
    "sglang:num_queue_reqs": "waiting",
    "sglang:num_running_reqs": "running",
    "sglang:token_usage": "usage",
    "sglang:prompt_tokens_total": "prompt",
    "sglang:cached_tokens_total": "hit",
    "sglang:page_size": "page",
    "sglang:max_total_num_tokens": "capacity",
}
_WANTED_LINE = re.compile(rf"^(?:{'|'.join(_MEANINGS)})[{{ ].*$", re.MULTILINE)


class RankReport(Struct):
    page_tokens: int = 0
    capacity_tokens: int = 0
    waiting: int = 0
    running: int = 0
    usage: float = 0.0

    def load(self) -> Load:
        return Load(self.waiting, self.running, round(self.capacity_tokens * (1 - min(1.0, self.usage))))


class Process(Struct, frozen=True):
    """What tells one run of an engine from the next. Either may be missing from its metrics."""

    started_s: float | None = None
    prompt_tokens: int | None = None

    def replaces(self, earlier: "Process") -> bool:
        if self.started_s and earlier.started_s:
            return self.started_s != earlier.started_s
        return self.prompt_tokens is not None and self.prompt_tokens < (earlier.prompt_tokens or 0)


class Metrics(Struct):
    process: Process = Process()
    ranks: list[RankReport] = []
    hit_tokens: int = 0
    host_hit_tokens: int = 0
    caching: bool = True
    engine: str | None = None  # whose metrics these are


class Card(Struct, frozen=True):
    """A model in `/v1/models`. An adapter has a `parent`, and its `root` is where its weights came from."""

    id: str
    root: str | None = None
    parent: str | None = None


class _Cards(Struct):
    data: list[Card]


class _EventsInfo(Struct):
    block_size: int | None = None
    dp_size: int | None = None


class _ServerInfo(Struct):
    kv_events: _EventsInfo | None = None
    page_size: int | None = None
    dp_size: int | None = None
    max_total_num_tokens: int | None = None


def read_cards(body: bytes) -> list[Card] | None:
    try:
        return msgspec.json.decode(body, type=_Cards).data
    except (ValueError, RecursionError):
        return None


def read_server_info(body: bytes) -> list[RankReport]:
    """SGLang gives its sizes here even when it serves no metrics."""
    try:
        info = msgspec.json.decode(body, type=_ServerInfo)
    except (ValueError, RecursionError):
        return []
    events = info.kv_events or _EventsInfo()
    page_tokens = _page_tokens(events.block_size or info.page_size or 0)
    ranks = min(MAX_RANKS, events.dp_size or info.dp_size or 1)
    return [RankReport(page_tokens, _whole(str(info.max_total_num_tokens))) for _ in range(ranks)]


def read_metrics(text: str) -> Metrics:
    metrics = Metrics()
    totals: defaultdict[str, float] = defaultdict(float)
    by_rank: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for name, labels, value in _samples(text):
        meaning = _MEANINGS[name]
        if meaning != "started":
            metrics.engine = name.partition(":")[0]
        if meaning in ("started", "prompt", "hit", "host_hit"):
            on_host = meaning == "hit" and labels.get("cache_source") in ("host", "storage")
            totals["host_hit" if on_host else meaning] += value
            continue
        if labels.get("priority"):  # the series without a priority is the sum of these
            continue
        gauges = by_rank[_whole(labels.get("engine", labels.get("dp_rank", "0")))]
        if meaning == "config":
            metrics.caching = labels.get("enable_prefix_caching") != "False"
            gauges["page"] = _whole(labels.get("block_size", ""))
            gauges["capacity"] = _whole(labels.get("kv_cache_size_tokens", ""))
            gauges["fleet_blocks"] = _whole(labels.get("num_gpu_blocks", ""))
        else:  # each tensor-parallel rank may report the same figure
            gauges[meaning] = max(value, gauges.get(meaning, 0))
    metrics.ranks = [_rank(by_rank[rank], len(by_rank)) for rank in sorted(by_rank)[:MAX_RANKS]]
    prompt_tokens = int(totals["prompt"]) if "prompt" in totals or metrics.engine == "sglang" else None
    metrics.process = Process(totals.get("started"), prompt_tokens)
    metrics.host_hit_tokens = int(totals["host_hit"])
    metrics.hit_tokens = int(totals["hit"]) + metrics.host_hit_tokens
    return metrics


def _samples(text: str) -> list[tuple[str, dict[str, str], float]]:
    samples = []
    for line in _WANTED_LINE.findall(text):
        try:
            parsed = [sample for family in text_string_to_metric_families(line) for sample in family.samples]
        except (ValueError, IndexError, OverflowError):
            continue
        samples += [
            (sample.name, sample.labels, sample.value)
            for sample in parsed
            if sample.name in _MEANINGS and 0 <= sample.value < math.ldexp(1, 53)
        ]
    return samples


def _rank(gauges: dict[str, float], ranks: int) -> RankReport:
    page_tokens = _page_tokens(int(gauges.get("page", 0)))
    # vLLM adds up `num_gpu_blocks` over its ranks.
    capacity_tokens = int(gauges.get("capacity", 0)) or int(gauges.get("fleet_blocks", 0)) // ranks * page_tokens
    waiting, running = int(gauges.get("waiting", 0)), int(gauges.get("running", 0))
    return RankReport(page_tokens, capacity_tokens, waiting, running, gauges.get("usage", 0.0))


def _page_tokens(size: int) -> int:
    return size if 0 < size <= MAX_BLOCK_TOKENS else 0


def _whole(text: str) -> int:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 13 else 0
