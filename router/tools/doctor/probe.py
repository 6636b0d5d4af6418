"""Sends a fresh prompt straight to a worker twice, and asks the router in between what the second will hit."""

import random
import time
from typing import Any

from msgspec import Struct

from worker.protocol.feed import HitLimits
from worker.protocol.hashing import hittable_blocks
from worker.protocol.reply_scanner import StreamScanner
from worker.protocol.stream_events import Usage
from worker.rendering.chat import COMPLETIONS

from ...scheduling.usable_hit import UsableHit
from .calls import CallError, Calls, Prediction, Stats, Worker
from .findings import BLOCK_FLAGS, CACHE_FLAGS, COUNT_FLAGS, Finding, Status, publish_events, start_with

FEED_WAIT_S = 5.0
_USUAL_BLOCK_SIZE = 64  # sizes the prompt while a worker has announced none
# Each is one token in the usual vocabularies, so that the prompt's length is known.
_WORDS = (
    "the of and to in is it on for as at by we or an be up so no do go me my he us if all one new day way man".split()
)


class Probe(Struct):
    """A prompt that was sent twice, the hit that the router predicted for the second time, and the worker's counts."""

    body: dict[str, Any]
    prediction: Prediction
    usage: Usage  # of the second reply


def send_probe(calls: Calls, worker: Worker, model: str | None) -> Probe:
    size = worker.block_size or _USUAL_BLOCK_SIZE
    spare_tokens = size if worker.hit_limits and worker.hit_limits.speculative else 0  # it may drop a hit's last block
    words = size + spare_tokens + min(size, 128) + 24
    body = _one_token(model, " ".join(random.SystemRandom().choices(_WORDS, k=words)))
    calls.ask(worker, COMPLETIONS, body)
    wait_s = min(FEED_WAIT_S, calls.access.timeout_s) if worker.feed else 0
    until_s = time.monotonic() + wait_s
    while True:
        prediction = calls.explain(worker, COMPLETIONS, body)
        whole = prediction.predicted_tokens + spare_tokens >= hittable_blocks(prediction.prompt_tokens, size) * size
        if whole or time.monotonic() >= until_s:
            break
        time.sleep(0.05)
    usage = Usage()
    usage.read(calls.ask(worker, COMPLETIONS, body))
    return Probe(body, prediction, usage)


def check_counts(worker: Worker, probe: Probe) -> Finding:
    if probe.usage.cached_tokens is None:
        detail = "its replies do not say how many tokens were cached, so hits and drift cannot be measured"
        return Finding(_severity(worker), "counts", detail, start_with(COUNT_FLAGS, worker.engine))
    return Finding("ok", "counts", "its replies give the cached tokens")


def check_probe(calls: Calls, worker: Worker, probe: Probe) -> Finding:
    predicted = probe.prediction.predicted_tokens
    cached = probe.usage.cached_tokens
    counted = "gave no count" if cached is None else f"counted {cached}"
    detail = f"the router predicted a hit of {predicted} tokens, and the worker {counted}"
    if cached == 0:
        remedy = f"{start_with(CACHE_FLAGS, worker.engine)}, and check that its URL leads to one engine, not a balancer"
        return Finding(_severity(worker), "probe", f"a repeated prompt missed: {detail}", remedy)
    if worker.index == "approximate":
        return Finding("skipped", "probe", "no hit can be predicted until its index is exact")
    if probe.usage.prompt_tokens not in (None, probe.prediction.prompt_tokens):
        detail = (
            f"the router counts {probe.prediction.prompt_tokens} tokens, and the worker {probe.usage.prompt_tokens}"
        )
        return Finding("fault", "probe", detail, "give the router the worker's tokenizer, with --model and --revision")
    if not predicted:
        return Finding("fault", "probe", detail, _why_unseen(calls, worker, probe))
    if cached is None:
        return Finding("skipped", "probe", f"the router predicted {predicted} tokens, which the worker cannot confirm")
    if not predicted - _shortfall_tokens(worker, predicted) <= cached <= predicted + _excess_tokens(worker):
        remedy = f"{start_with(BLOCK_FLAGS, worker.engine)} {worker.block_size}, which its feed announces"
        return Finding("fault", "probe", detail, remedy + "; on a full, busy cache, run the check again")
    return Finding("ok", "probe", detail)


def check_streams(calls: Calls, worker: Worker, model: str | None, stats: Stats) -> Finding:
    """A stream that lacks counts only when its client did not ask is a fault once such tokens have been seen."""
    if worker.profile.counts_in_header:
        return Finding("ok", "streams", "a header gives the cached tokens")
    if _streams_usage(calls, worker, model, {}):
        return Finding("ok", "streams", "they carry usage")
    if not _streams_usage(calls, worker, model, {"stream_options": {"include_usage": True}}):
        remedy = "use an engine that honours stream_options.include_usage, with no proxy before it that drops events"
        return Finding(_severity(worker), "streams", "they carry no usage, even on request", remedy)
    if stats.stream_usage:
        return Finding("ok", "streams", "they carry usage, which the router asks for")
    detail = "they carry usage only when the client asks"
    remedy = "start the router with --stream-usage"
    unknown_tokens = stats.missed_tokens.get("unknown")
    if worker.engine and unknown_tokens:
        return Finding("fault", "streams", f"{detail}, and the hits of {unknown_tokens} tokens are unknown", remedy)
    return Finding("warning", "streams", f"{detail}; the hits of other streams will be unknown", remedy)


def check_route(calls: Calls, url: str, model: str | None) -> Finding:
    try:
        calls.ask_router(url, _one_token(model, "Hello"))
    except CallError as error:
        if error.status in (None, 404):
            remedy = "give the doctor the router's inference port as --url"
        elif error.status in (401, 403):
            remedy = "give the doctor a key that clients use, as --tenant-key"
        else:
            remedy = "repair the workers, or read the router's log"
        return Finding("fault", "route", str(error), remedy)
    return Finding("ok", "route", f"{url} serves {model or 'requests'}")


def _shortfall_tokens(worker: Worker, predicted_tokens: int) -> int:
    """How many tokens fewer than predicted a healthy worker may hit."""
    limits = worker.hit_limits or HitLimits()
    if UsableHit(limits).only_bounded:
        return predicted_tokens
    if limits.speculative:
        return worker.block_size or 0
    return 0


def _excess_tokens(worker: Worker) -> int:
    """How many more it may hit: part of a block, where a radix cache's small pages are regrouped into blocks."""
    cache = worker.profile.cache
    if cache is not None and cache.radix and worker.block_size:
        return worker.block_size - 1
    return 0


def _severity(worker: Worker) -> Status:
    """The remedies are for the engines that we know. Another server may have no such setting, and still serve well."""
    return "fault" if worker.engine else "warning"


def _one_token(model: str | None, prompt: str) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": 1} | ({"model": model} if model else {})


def _streams_usage(calls: Calls, worker: Worker, model: str | None, options: dict[str, Any]) -> bool:
    usage = Usage()
    scanner = StreamScanner(usage)
    scanner.feed(calls.ask(worker, COMPLETIONS, _one_token(model, "Hello") | {"stream": True} | options))
    scanner.finish()
    return usage.prompt_tokens is not None


def _why_unseen(calls: Calls, worker: Worker, probe: Probe) -> str:
    """The feed's source tells whether the blocks were lost before it or after it."""
    try:
        at_source = calls.lookup(worker, probe.body | {"prompt": probe.prediction.token_ids})
    except CallError:
        at_source = 0
    if at_source or worker.profile.publishes_feed:
        return "its feed does not reach the router: give both the same --redis-url, and check that each id is unique"
    return publish_events(worker.engine)
