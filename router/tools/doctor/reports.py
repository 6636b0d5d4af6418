"""The checks that need only what the router reports: Redis, and each worker's feed, block size and drift."""

from collections.abc import Iterator

from ...scheduling.drift import CAUSES
from .calls import Worker
from .findings import BLOCK_FLAGS, METRIC_FLAGS, Finding, publish_events, start_with


def check_redis(redis: str) -> Finding:
    if redis == "down":
        detail = "the router cannot use it, so replicas share no load, sessions or pins"
        return Finding("fault", "redis", detail, "start Redis, or correct the router's --redis-url")
    return Finding("ok", "redis", "none is set, so feeds come over HTTP" if redis == "off" else "the router uses it")


def check_file(error: str | None) -> Iterator[Finding]:
    if error:
        yield Finding("fault", "file", f"the router's fleet file was not applied: {error}", "correct it, and save it")


def check_feed(worker: Worker, redis: str) -> Finding:
    problems = "; ".join(worker.problems)
    events = publish_events(worker.engine)
    if not worker.feed and not worker.feed_url and not worker.profile.publishes_feed:
        remedy = f"{events}; then put the sidecar's URL in place of this worker's, as docs/engines.md shows"
        detail = "; ".join(["it has none, so it is matched approximately, from what was sent to it", *worker.problems])
        return Finding("warning", "feed", detail, f"for exact matching, {remedy}")
    if not worker.feed:
        source = f"its sidecar runs at {worker.feed_url}" if worker.feed_url else "the router can reach it"
        remedy = f"check that {source}, and that the router has its token as --worker-admin-token"
        return Finding("fault", "feed", problems or "the router is not reading it", remedy)
    if worker.index == "approximate":
        remedy = "give the router the worker's --model, --revision and --chat-template"
        if not worker.profile.publishes_feed and problems and "--chat-template" not in problems:
            remedy = events
        return Finding(
            "fault", "feed", f"its index is approximate: {problems or 'the router has no tokenizer'}", remedy
        )
    if worker.index == "partial":
        remedy = f"{events}; start the sidecar first"
        return Finding("warning", "feed", f"its index is partial: {problems or 'older blocks are unknown'}", remedy)
    if redis == "ok" and worker.feed != "redis":
        remedy = f"give {'its sidecar' if worker.feed_url else 'it'} the router's --redis-url"
        return Finding("warning", "feed", "its index is exact, but its feed is not in Redis", remedy)
    return Finding("ok", "feed", f"its index is exact, over {'Redis' if worker.feed == 'redis' else 'HTTP'}")


def check_blocks(worker: Worker) -> Finding:
    if not worker.feed:
        return Finding("skipped", "blocks", "their size comes with the feed")
    if not worker.block_size:
        remedy = f"{start_with(BLOCK_FLAGS, worker.engine)} 64, and let its sidecar reach --engine-url"
        return Finding("fault", "blocks", "it announces no block size, so it is chosen by load alone", remedy)
    if not worker.capacity_tokens:
        detail = f"blocks of {worker.block_size} tokens, in a cache of unknown size, so no request is held for room"
        return Finding("warning", "blocks", detail, start_with(METRIC_FLAGS, worker.engine))
    return Finding("ok", "blocks", f"blocks of {worker.block_size} tokens, in a cache of {worker.capacity_tokens}")


def check_drift(worker: Worker) -> Finding:
    drift = worker.drift
    detail = f"{sum(drift.counts.values())} of {drift.checked} replies differed from their prediction"
    if drift.cause:
        remedy = "remove that cause; the router trusts the index again once replies agree with it"
        return Finding("fault", "drift", f"{detail}: {CAUSES.get(drift.cause, drift.cause)}", remedy)
    return Finding("ok", "drift", detail)
