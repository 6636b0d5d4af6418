"""The workers that one request is kept to, for what it names, for its tenant's salt or by a gateway."""

import functools
from collections.abc import Callable, Container

from msgspec import Struct
from yarl import URL

from worker.net.http import join_host_port
from worker.protocol.errors import RequestError

from ..scheduling.worker_view import WorkerView


class Restrictions(Struct):
    home_id: str | None = None  # has what the request names
    # If that worker has left. Not for a tenant: another's item of that id might not be its own.
    may_search: bool = False
    salted_path: str | None = None  # on which the worker must obey the tenant's salt
    endpoints: frozenset[str] | None = None  # the only ones that a gateway allows

    def allowed(self, workers: list[WorkerView], is_unready: Callable[[str], bool]) -> list[WorkerView]:
        """Never empty: it raises the error to answer with instead."""
        if self.home_id:
            workers = self._at_home(self.home_id, workers, is_unready)
        if self.endpoints is not None:
            workers = _among(workers, self.endpoints)
        return _obeying_salt(workers, self.salted_path) if self.salted_path else workers

    def _at_home(self, home_id: str, workers: list[WorkerView], is_unready: Callable[[str], bool]) -> list[WorkerView]:
        if at_home := [worker for worker in workers if worker.id == home_id]:
            return at_home
        if is_unready(home_id):
            raise home_unready()
        if self.may_search:
            return workers
        message = "no worker of this model has anything stored with that id any more"
        raise RequestError(message, status=404, code="not_found")


def home_unready() -> RequestError:
    message = "the worker that has stored this is not taking requests now"
    return RequestError(message, status=503, code="no_worker", headers={"Retry-After": "1"})


def is_at(worker: WorkerView, endpoints: Container[str]) -> bool:
    """Each endpoint is IP:PORT, or an IP for all its ports."""
    host, port = _host_and_port(worker.url)
    return host in endpoints or join_host_port(host, port) in endpoints


@functools.lru_cache(maxsize=16_384)
def _host_and_port(url: str) -> tuple[str, int]:
    parsed = URL(url)
    return parsed.host or "", parsed.port or 0


def _among(workers: list[WorkerView], endpoints: frozenset[str]) -> list[WorkerView]:
    if allowed := [worker for worker in workers if is_at(worker, endpoints)]:
        return allowed
    message = "none of the endpoints that the gateway allows is a ready worker of this model"
    raise RequestError(message, status=503, code="no_worker", headers={"Retry-After": "1"})


def _obeying_salt(workers: list[WorkerView], path: str) -> list[WorkerView]:
    passed = [worker for worker in workers if worker.obeys_salt.get(path)]
    if passed:
        return workers if len(passed) == len(workers) else passed
    if all(path in worker.obeys_salt for worker in workers):
        message = (
            f"the engines ignore cache_salt on {path}, so tenants would share a cache there: use another route, "
            "or have the operator upgrade the engines or set --no-isolate-tenants"
        )
        raise RequestError(message, status=403, code="cannot_isolate")
    message = f"no worker has yet shown that it keeps tenants' caches apart on {path}"
    raise RequestError(message, status=503, code="no_worker", headers={"Retry-After": "1"})
