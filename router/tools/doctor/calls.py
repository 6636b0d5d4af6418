"""The doctor's HTTP calls, and the members that it reads in their replies."""

from typing import Any, TypeVar

import httpx
import msgspec
from msgspec import Struct

from worker.engines import EngineProfile, profile_of
from worker.engines.transfers import TRANSFERS
from worker.protocol.errors import SetupError
from worker.protocol.feed import HitLimits
from worker.rendering.chat import COMPLETIONS

from ...fleet.control import RefusedError
from ...fleet.token_probes import NoTokensError, read_tokens
from ...scheduling.worker_view import RANK_HEADER
from ..http_client import client_for, trusted

T = TypeVar("T")


class CallError(Exception):
    """A call failed. `status` is the HTTP status, or None if there was no answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Drift(Struct):
    """How often a worker's replies disagreed with the router's predicted hit."""

    checked: int = 0
    counts: dict[str, int] = {}
    cause: str | None = None


class Worker(Struct):
    """One entry of the router's `/workers`."""

    id: str
    url: str
    state: str
    index: str
    engine: str | None = None
    feed_url: str | None = None
    feed: str | None = None
    rank: int = 0
    ranks: int = 1
    model: str | None = None  # that its pool is for
    models: list[str] = []
    block_size: int | None = None
    capacity_tokens: int | None = None
    problems: list[str] = []
    drift: Drift = msgspec.field(default_factory=Drift)
    tokenizer: str = "local"
    hit_limits: HitLimits | None = None
    role: str = "both"
    kv_transfer: str | None = None
    pairing_problem: str | None = None

    @property
    def profile(self) -> EngineProfile:
        return profile_of(self.engine)

    @property
    def is_misnamed(self) -> bool:
        """Whether the fleet file has it under a model that it does not serve."""
        return bool(self.model and self.models and {self.model, self.model.partition(":")[0]}.isdisjoint(self.models))

    @property
    def needs_partner(self) -> bool:
        return self.kv_transfer in TRANSFERS and TRANSFERS[self.kv_transfer].is_joint


class Stats(Struct):
    """The router's `/stats`."""

    url: str
    redis: str
    stream_usage: bool
    missed_tokens: dict[str, int]


class _Rollout(Struct):
    file_error: str | None = None


class Prediction(Struct):
    """The router's `/explain`, for one worker."""

    prompt_tokens: int
    predicted_tokens: int
    token_ids: list[int] | None = None  # None if the router has only the text


class _Workers(Struct):
    workers: list[Worker]


class _Lookup(Struct):
    cached_tokens: int


class Access(Struct, frozen=True):
    """Where the router's admin port is, and the credentials for it and for the workers."""

    admin_url: str
    admin_token: str | None = None
    api_key: str | None = None
    worker_admin_token: str | None = None
    timeout_s: float = 60.0
    tenant_key: str | None = None  # for the router, where that is not `api_key`
    ca_file: str | None = None


class Calls:
    """A blocking client of the router and its workers. Thread-safe. Any call may raise `CallError`."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self._timeout = httpx.Timeout(access.timeout_s, connect=min(5.0, access.timeout_s))
        self._trust = trusted(access.ca_file)

    def workers(self) -> list[Worker]:
        return self._admin("/workers", _Workers).workers

    def stats(self) -> Stats:
        return self._admin("/stats", Stats)

    def file_error(self) -> str | None:
        return self._admin("/rollout", _Rollout).file_error

    def explain(self, worker: Worker, path: str, body: dict[str, Any]) -> Prediction:
        """For no tenant, since the doctor's prompts go straight to the worker, with no tenant's salt."""
        query = httpx.QueryParams(worker=worker.id, path=path, tenant="")
        return self._admin(f"/explain?{query}", Prediction, body)

    def tokenize(self, worker: Worker, body: dict[str, Any]) -> list[int]:
        try:
            return read_tokens(self.ask(worker, "/tokenize", body))
        except NoTokensError as error:
            raise CallError(str(error), 200) from None

    def lookup(self, worker: Worker, body: dict[str, Any]) -> int:
        """How many tokens are cached, according to the source of the worker's feed."""
        url = f"{worker.feed_url or worker.url}/cache/lookup"
        return _decode(self._call(url, body, self.access.worker_admin_token, worker), _Lookup).cached_tokens

    def ask(self, worker: Worker, path: str, body: dict[str, Any]) -> bytes:
        return self._call(worker.url + path, body, self.access.api_key, worker)

    def ask_router(self, url: str, body: dict[str, Any]) -> None:
        self._call(url + COMPLETIONS, body, self.access.tenant_key or self.access.api_key)

    def _admin(self, path: str, kind: type[T], body: object = None) -> T:
        return _decode(self._call(self.access.admin_url + path, body, self.access.admin_token), kind)

    def _call(self, url: str, body: object, token: str | None, worker: Worker | None = None) -> bytes:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        if worker and worker.ranks > 1:
            headers[RANK_HEADER] = str(worker.rank)
        try:
            with client_for(url, self._trust, self._timeout) as client:
                reply = client.request("GET" if body is None else "POST", url, json=body, headers=headers)
        except httpx.TimeoutException:
            raise CallError(f"{url} gave no answer in time") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, SetupError) as error:
            raise CallError(f"cannot reach {url}: {error}") from None
        if not reply.is_success:
            raise CallError(f"{url} refused: {RefusedError(reply.status_code, reply.content)}", reply.status_code)
        return reply.content


def _decode(reply: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(reply, type=kind)
    except (ValueError, RecursionError) as error:
        raise CallError(f"the reply is not of the expected form ({error})", 200) from None
