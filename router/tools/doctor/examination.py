"""Runs the checks on a fleet, several workers at a time, and gives their findings in a fixed order."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace
from yarl import URL

from worker.protocol.errors import SetupError

from .calls import CallError, Calls, Stats, Worker
from .findings import Finding
from .probe import check_counts, check_probe, check_route, check_streams, send_probe
from .reports import check_blocks, check_drift, check_feed, check_file, check_redis
from .roles import check_role
from .tokens import check_tokens

_WORKERS_AT_ONCE = 8


def examine(calls: Calls, url: str | None, model: str | None) -> Iterator[Finding]:
    """With `model`, only the workers that serve it."""
    try:
        stats = calls.stats()
        workers = calls.workers()
        file_error = calls.file_error()
    except CallError as error:
        raise SetupError(f"{error}: set --admin-url to a router of this release") from None
    served = sorted({name for worker in workers for name in worker.models})
    if model and served and model not in served:
        raise SetupError(f"no worker serves {model!r}: set --model to one of {', '.join(served)}")
    if model:
        workers = [worker for worker in workers if not worker.models or model in worker.models]
    yield check_redis(stats.redis)
    yield from check_file(file_error)
    if not workers:
        remedy = "name them with the router's --worker-urls, or give them and the router the same --redis-url"
        yield Finding("fault", "workers", "the router has none", remedy)

    def findings_of(worker: Worker) -> list[Finding]:
        found = _examine_worker(calls, worker, _model_of(worker, model), stats)
        return [replace(finding, worker=worker.id) for finding in found]

    with ThreadPoolExecutor(_WORKERS_AT_ONCE) as pool:
        for findings in pool.map(findings_of, workers):
            yield from findings
    serving = [worker for worker in workers if worker.state == "ready" and not worker.is_misnamed]
    for name in dict.fromkeys(_model_of(worker, model) for worker in serving):
        yield check_route(calls, url or _reachable(stats.url, calls.access.admin_url), name)


def _examine_worker(calls: Calls, worker: Worker, model: str | None, stats: Stats) -> list[Finding]:
    if worker.state in ("starting", "down"):
        detail = "; ".join([f"it is {worker.state}", *worker.problems])
        return [Finding("fault", "health", detail, f"start it, and check that the router can reach {worker.url}")]
    if worker.state != "ready":
        return [Finding("skipped", "health", f"it is {worker.state}")]
    if worker.is_misnamed:
        detail = f"it serves {', '.join(worker.models)}, and the fleet file calls its model {worker.model}"
        remedy = f"correct `name` in the fleet file, or start it with --served-model-name {worker.model}"
        return [Finding("fault", "health", detail, remedy)]
    health = Finding("ok", "health", f"it is ready, and runs {worker.engine or worker.profile.title}")
    probed: list[Finding] = []
    try:
        probed += check_tokens(calls, worker, model)
        probed += check_role(calls, worker, model)
        if worker.needs_partner:
            probed.append(Finding("skipped", "probe", "it computes no prompt without a worker of the other role"))
        else:
            worker = _probe(calls, worker, model, stats, probed)
    except CallError as error:
        probed.append(Finding("fault", "probe", str(error), _remedy(error)))
    return [health, check_feed(worker, stats.redis), check_blocks(worker), *probed, check_drift(worker)]


def _probe(calls: Calls, worker: Worker, model: str | None, stats: Stats, probed: list[Finding]) -> Worker:
    """Adds to `probed`, and returns the worker as it is afterwards."""
    probe = send_probe(calls, worker, model)
    # A sidecar may learn its engine's block size only from the first prompt.
    earlier_block_size = worker.block_size
    worker = next((each for each in calls.workers() if each.id == worker.id), worker)
    if worker.block_size != earlier_block_size:
        probe = send_probe(calls, worker, model)
    probed.append(check_counts(worker, probe))
    probed.append(check_streams(calls, worker, model, stats))
    if any(finding.check == "tokenizer" and finding.status == "fault" for finding in probed):
        probed.append(Finding("skipped", "probe", "no hit can be predicted until the tokenizers agree"))
    else:
        probed.append(check_probe(calls, worker, probe))
    return worker


def _remedy(error: CallError) -> str:
    if error.status is None:
        return "run the doctor where the workers' URLs can be reached, and raise --timeout-s for a busy worker"
    if error.status in (401, 403):
        return "give the doctor the workers' --api-key"
    return "check that the worker serves /v1/completions for this model, and read its log"


def _model_of(worker: Worker, model: str | None) -> str | None:
    return model or next(iter(worker.models), None)


def _reachable(url: str, admin_url: str) -> str:
    """A router that listens on every address names none, so it is reached where its admin port was."""
    listed = URL(url)
    if listed.host not in ("0.0.0.0", "::"):
        return url
    return str(listed.with_host(URL(admin_url).host or "")).rstrip("/")
