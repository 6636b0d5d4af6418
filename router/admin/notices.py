"""What needs an operator's attention, in the words that the status page and `warmroute status` both show."""

from collections.abc import Collection, Iterator
from typing import Any, Literal

from msgspec import Struct

from ..fleet.member import Member
from ..replication.revisions import last_applied
from ..warmup.adapters import AdapterStatus
from ..warmup.pins import PinStatus
from .cache_estimate import CacheEstimate

MAX_NAMED = 3  # a notice names at most this many workers, pins or pools
ROLLBACK_SHOWN_S = 3600.0


class Notice(Struct):
    """One warning or fault. `kind` is a stable name for scripts."""

    kind: str
    level: Literal["warning", "fault"]
    title: str
    text: str


def worker_notices(workers: list[dict[str, Any]]) -> Iterator[Notice]:
    down = [worker["id"] for worker in workers if worker["state"] == "down" and not worker["weights_failed"]]
    paused = [worker["id"] for worker in workers if worker["state"] == "paused"]
    troubled = [worker for worker in workers if worker["problems"] and worker["state"] == "ready"]
    if not workers:
        text = "Start one, or check --worker-urls, --redis-url or the fleet file. Until then, requests get 503."
        yield Notice("no_worker", "warning", "No worker has been found", text)
    elif not any(worker["state"] in ("ready", "starting", "warming") for worker in workers):
        yield Notice("no_worker", "fault" if down else "warning", "No worker is ready", "Requests get 503.")
    if down:
        title = f"{len(down):,} of {len(workers):,} workers {'is' if len(down) == 1 else 'are'} down"
        yield Notice("workers_down", "fault", title, f"{named(down)} failed the health check.")
    if paused:
        title = f"{len(paused):,} of {len(workers):,} workers {'is' if len(paused) == 1 else 'are'} paused or asleep"
        yield Notice("workers_paused", "warning", title, f"No request goes to {named(paused)} until that ends.")
    if troubled:
        title = "A worker has a problem" if len(troubled) == 1 else f"{len(troubled):,} workers have problems"
        text = f"{troubled[0]['id']}: {troubled[0]['problems'][0]}. Run warmroute doctor for remedies."
        yield Notice("worker_problems", "warning", title, text)


def setup_notices(members: Collection[Member]) -> Iterator[Notice]:
    keyed = [member.view.id for member in members if member.needs_key]
    if keyed:
        text = (
            f"The router cannot list the models of {named(keyed)}, so a request may go to a worker of another model. "
            "Give it the workers' key as --worker-api-key."
        )
        yield Notice("worker_key", "warning", "Workers want an API key", text)
    shared_ids = sorted({member.naming.name for member in members if member.naming.problem})
    if shared_ids:
        text = f"More than one worker is called {named(shared_ids)}. Give each its own --id."
        yield Notice("duplicate_id", "warning", "Workers share an id", text)


def cache_notices(stats: dict[str, Any], estimate: CacheEstimate | None) -> Iterator[Notice]:
    if stats["redis"] == "down":
        text = "Feeds are read from the workers. Routers share no load, sessions, pins or rollouts until it is back."
        yield Notice("redis", "fault", "Redis is down", text)
    if policy := stats["redis_eviction_policy"]:
        text = (
            f"When it is full, {policy} drops keys without a word, and routers then miss workers and sessions. "
            "Set its maxmemory-policy to noeviction."
        )
        yield Notice("redis_eviction", "warning", "Redis may evict keys", text)
    if stats["thrashing"]:
        text = f"Prompts return after their blocks were evicted. {_gain_from_more_cache(stats, estimate)}"
        yield Notice("thrash", "warning", "The caches are thrashing", text)
    if stats["unstable_prefixes"]:
        prefix = stats["unstable_prefixes"][0]  # the costliest
        text = (
            f"{prefix.prompts:,} prompts differ near token {prefix.position:,} and then agree again, which cost "
            f"{prefix.lost_tokens:,} tokens. Move any timestamp or id there to the end of the prompt."
        )
        yield Notice("unstable_prefix", "warning", "A prefix keeps changing", text)


def admission_notices(stats: dict[str, Any]) -> Iterator[Notice]:
    for model, counts in stats["conversations"].items():
        if counts.paused and counts.cache_demand_ratio is not None:
            title = "A conversation is paused" if counts.paused == 1 else f"{counts.paused:,} conversations are paused"
            text = (
                f"Those of {model} need {counts.cache_demand_ratio:.1f} times its cache, so they take turns. "
                "More workers or more cache would end the wait."
            )
            yield Notice("admission", "warning", title, text)


def drain_notices(local_drains: Collection[str]) -> Iterator[Notice]:
    if local_drains:
        workers = named(sorted(local_drains))
        text = f"Other routers still use {workers}, and a restart ends the drain. Drain again without --local."
        yield Notice("local_drain", "warning", "A drain holds on this router only", text)


def policy_notices(stats: dict[str, Any]) -> Iterator[Notice]:
    for policy, requests in stats["sessions_over_policy"].items():
        text = (
            f"{requests:,} requests followed their session, and not {policy}. Some benchmark clients send a session "
            "header unasked. For a plain baseline, start the router with --no-sessions."
        )
        yield Notice("sessions", "warning", f"Sessions overrule {policy}", text)


def priority_notices(stats: dict[str, Any], members: Collection[Member]) -> Iterator[Notice]:
    views = (member.view for member in members if member.usable)
    unbounded = [view.id for view in views if not (view.kv_cache.capacity_tokens or view.max_concurrent)]
    if stats["unqueued_priorities"] and unbounded:
        text = (
            f"The capacity of {named(unbounded)} is unknown, so no request waits at the router, where priorities "
            "apply. Set --worker-max-concurrent, or the pool's max_concurrent, to what one engine runs at once."
        )
        yield Notice("priority", "warning", "Priorities have no effect", text)


def batch_notices(stats: dict[str, Any]) -> Iterator[Notice]:
    if count := stats["large_batches"]:
        text = f"{count:,} requests had many prompts, which all ran on one worker. warmroute batch spreads them."
        yield Notice("large_batch", "warning", "Batches of prompts leave workers idle", text)


def hold_notices(all_weights: list[dict[str, Any]], at: float) -> Iterator[Notice]:
    for weights in [each for each in all_weights if each["held"]][:MAX_NAMED]:
        text = f"Its requests have waited for {at - weights['held_since']:,.0f} s, until warmroute weights release."
        yield Notice("hold", "warning", f"{weights['model'] or 'The model'} is held for new weights", text)
    for weights in [each for each in all_weights if each["failed"]][:MAX_NAMED]:
        text = (
            f"No request goes to {named(list(weights['failed']))}. Mend that, and update or release the weights again."
        )
        yield Notice("weights", "fault", "An update of weights failed on some workers", text)


def adapter_notices(adapters: list[AdapterStatus]) -> Iterator[Notice]:
    for adapter in [each for each in adapters if each.problem][:MAX_NAMED]:
        title = f"The adapter {adapter.name} is on {len(adapter.workers)} of {adapter.replicas} workers"
        yield Notice("adapter", "warning", title, f"{adapter.problem}.")


def policy_fault_notices(stats: dict[str, Any]) -> Iterator[Notice]:
    for policy, faults in stats["policy_faults"].items():
        text = f"It failed on {faults:,} requests, which cache_aware placed instead. The router's log says how."
        yield Notice("policy", "warning", f"The policy {policy} has failed", text)


def pin_notices(pins: list[PinStatus]) -> Iterator[Notice]:
    short = [pin for pin in pins if pin.actual < pin.replicas]
    if short:
        title = "A pin is short of replicas" if len(short) == 1 else f"{len(short):,} pins are short of replicas"
        text = named([f"{pin.name} is on {pin.actual} of {pin.replicas} workers" for pin in short])
        yield Notice("pins", "warning", title, f"{text}.")


def rollout_notices(rollout: dict[str, Any], at: float) -> Iterator[Notice]:
    entry = last_applied(rollout["history"])
    if entry and entry.failed and at - (entry.ended_at or at) < ROLLBACK_SHOWN_S:
        yield Notice("rollout", "warning", f"Revision {entry.revision} was rolled back", f"{entry.reason}.")
    for model in [each for each in rollout["models"] if each["paused"]][:MAX_NAMED]:
        text = f"It stays at {model['percent']:g}% until warmroute rollout resume or promote."
        yield Notice("rollout_paused", "warning", f"The rollout of {model['model']} is paused", text)
    if rollout["file_error"]:
        yield Notice("fleet_file", "warning", "The fleet file was not applied", rollout["file_error"])
    if rollout["state_problem"]:
        text = f"{rollout['state_problem']}. Only Redis can keep revisions, pins and drains. Set --state-dir."
        yield Notice("state_file", "warning", "The state file cannot be written", text)
    if rollout["restart_needed"]:
        text = f"Only a restart changes {', '.join(rollout['restart_needed'])}."
        yield Notice("restart", "warning", "The router needs a restart", text)
    troubled = [pool for pool in rollout["pools"] if pool["problem"]]
    for pool in troubled[:MAX_NAMED]:
        yield Notice("pool", "warning", f"The pool {pool['name']} has a problem", pool["problem"])


def _gain_from_more_cache(stats: dict[str, Any], estimate: CacheEstimate | None) -> str:
    if estimate:
        rates = ", ".join(f"{rate:.0%} at {multiple}" for multiple, rate in estimate.estimated_hit_rate.items())
        period = (
            "since they started" if estimate.period_s is None else f"over the last {estimate.period_s / 60:.0f} min"
        )
        return (
            f"By the workers' estimate for their traffic {period}, "
            f"more cache would take the hit rate from {estimate.hit_rate:.0%} to {rates}."
        )
    share = stats["missed_tokens"].evicted / max(1, stats["prompt_tokens"])
    return f"More cache would add up to {100 * share:.0f} points to the hit rate since this router started."


def named(names: list[str]) -> str:
    listed = ", ".join(names[:MAX_NAMED])
    if len(names) > MAX_NAMED:
        return f"{listed} and {len(names) - MAX_NAMED:,} more"
    return listed
