"""Who a request is from, and that tenant's limits."""

import math
import re
from collections import Counter, OrderedDict
from hashlib import blake2b

from msgspec import Struct

from worker.protocol.errors import RequestError

from ..config.access import Access, Proof, TenantSpec
from .quotas import MAX_BUCKETS, OTHERS, TokenQuotas, limit_headers
from .request import Priority

SALT_PREFIX = "tenant:"
_PLAIN_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


class Caller(Struct, frozen=True):
    """The tenant behind a request, and what its key allows."""

    tenant: str  # empty where there are no tenants
    may_pin: bool
    isolated: bool = False
    models: tuple[str, ...] | None = None  # those that it may use; None for all
    max_priority: Priority = Priority.INTERACTIVE

    @property
    def digest(self) -> str:
        """Stands for the tenant in keys and ids."""
        return _digest(self.tenant)

    def salt(self, own: object) -> str:
        """A tenant's own salt divides its cache further. The last colon stays, since SGLang appends `extra_key`."""
        name = self.tenant if _PLAIN_NAME.fullmatch(self.tenant) else f"~{self.digest}"
        return f"{SALT_PREFIX}{name}:{_digest(str(own)) if own else ''}"

    def own(self, name: str) -> str:
        """A name that no other tenant can give."""
        return repr((self.tenant, name)) if self.tenant else name

    def scope(self, name: str) -> str:
        """A session's name, which tenants share only if they are not isolated."""
        return self.own(name) if self.isolated else name


ANYONE = Caller("", may_pin=True)


class Tenants:
    """Counts each tenant's open requests, and refuses those over a limit. A router has one, for all its processes."""

    def __init__(self, quotas: TokenQuotas | None = None) -> None:
        self.quotas = quotas or TokenQuotas()
        self.running: Counter[str] = Counter()
        self._open_requests = 0
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()  # requests left, and as of when
        self.configure(Access(), math.inf)

    def configure(self, access: Access, max_requests: float) -> None:
        self.guarded = access.closed or access.proof != Proof.NONE
        self.isolated = self.guarded and access.isolate
        with_keys = sorted(spec.name for spec in access.tenants if spec.api_keys or spec.pinning_keys)
        self.names = None if access.header else with_keys  # all that can call; None if a gateway may name any
        self._specs = {spec.name: spec for spec in access.tenants}
        self._max_requests = max_requests
        self.quotas.configure({spec.name: spec.tokens_per_minute for spec in access.tenants})

    @property
    def keeps_several_apart(self) -> bool:
        return self.isolated and (self.names is None or len(self.names) > 1)

    @property
    def sole_name(self) -> str | None:
        """The tenant, if only one can call."""
        return self.names[0] if self.names and len(self.names) == 1 else None

    def is_listed(self, tenant: str) -> bool:
        return tenant in self._specs

    def limit_headers(self, tenant: str, now_s: float) -> dict[str, str]:
        """What is left of the tenant's limits, for its client."""
        headers = self.quotas.headers(tenant, now_s)
        spec = self._specs.get(tenant) or self._specs.get(OTHERS)
        if spec and spec.requests_per_s:
            burst, left = self._bucket(tenant, spec.requests_per_s, spec.burst, now_s)
            headers |= limit_headers("requests", burst, left, (burst - left) / spec.requests_per_s)
        return headers

    def enter(self, tenant: str, now_s: float) -> None:
        """Raises RequestError for a request over a limit. After any other, the caller must `leave`."""
        if self._open_requests >= self._max_requests:
            raise too_many_requests(self._max_requests)
        if spec := self._specs.get(tenant) or self._specs.get(OTHERS):
            if spec.max_concurrent and self.running[tenant] >= spec.max_concurrent:
                raise self._over(tenant, f"at its limit of {spec.max_concurrent} concurrent requests", 1, now_s)
            self._take_from_bucket(tenant, spec, now_s)
        self.running[tenant] += 1
        self._open_requests += 1

    def leave(self, tenant: str) -> None:
        self._open_requests -= 1
        self.running[tenant] -= 1
        if not self.running[tenant]:
            del self.running[tenant]

    def _take_from_bucket(self, tenant: str, spec: TenantSpec, now_s: float) -> None:
        rate = spec.requests_per_s
        if not rate:
            return
        _, left = self._bucket(tenant, rate, spec.burst, now_s)
        self._buckets.pop(tenant, None)
        self._buckets[tenant] = (left - 1 if left >= 1 else left), now_s
        if len(self._buckets) > MAX_BUCKETS:
            self._buckets.popitem(last=False)
        if left < 1:
            raise self._over(tenant, f"over its limit of {rate:g} requests a second", 1 / rate, now_s)

    def _bucket(self, tenant: str, rate: float, given_burst: int | None, now_s: float) -> tuple[float, float]:
        """Its size in requests, and how many are left."""
        burst = max(1.0, given_burst or rate)
        left, at_s = self._buckets.get(tenant, (burst, now_s))
        return burst, min(burst, left + rate * (now_s - at_s))

    def _over(self, tenant: str, words: str, wait_s: float, now_s: float) -> RequestError:
        headers = {"Retry-After": str(math.ceil(wait_s))} | self.limit_headers(tenant, now_s)
        return RequestError(f"this tenant is {words}", status=429, code="rate_limit_exceeded", headers=headers)


def too_many_requests(limit: float) -> RequestError:
    message = f"the router is at its limit of {limit} concurrent requests"
    return RequestError(message, status=503, code="too_many_requests", headers={"Retry-After": "1"})


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()
