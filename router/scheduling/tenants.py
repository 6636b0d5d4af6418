"""Who a request is from, and that tenant's limits."""

import math
import re
from collections import Counter, OrderedDict
from hashlib import blake2b

from msgspec import Struct

from worker.protocol.errors import RequestError

from ..config.access import Access, Proof, TenantSpec

OTHERS = "*"  # the entry that gives the limits of tenants that have none of their own
MAX_BUCKETS = 65_536
SALT_PREFIX = "tenant:"
_PLAIN_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


class Caller(Struct, frozen=True):
    """The tenant behind a request, and what its key allows."""

    tenant: str  # empty where there are no tenants
    may_pin: bool
    isolated: bool = False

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

    def __init__(self) -> None:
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

    @property
    def keeps_several_apart(self) -> bool:
        return self.isolated and (self.names is None or len(self.names) > 1)

    @property
    def sole_name(self) -> str | None:
        """The tenant, if only one can call."""
        return self.names[0] if self.names and len(self.names) == 1 else None

    def enter(self, tenant: str, now_s: float) -> None:
        """Raises RequestError for a request over a limit. After any other, the caller must `leave`."""
        if self._open_requests >= self._max_requests:
            raise too_many_requests(self._max_requests)
        if spec := self._specs.get(tenant) or self._specs.get(OTHERS):
            if spec.max_concurrent and self.running[tenant] >= spec.max_concurrent:
                raise _over(f"this tenant is at its limit of {spec.max_concurrent} concurrent requests", 1)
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
        burst = max(1.0, spec.burst or rate)
        left, at_s = self._buckets.pop(tenant, (burst, now_s))
        left = min(burst, left + rate * (now_s - at_s))
        self._buckets[tenant] = (left - 1 if left >= 1 else left), now_s
        if len(self._buckets) > MAX_BUCKETS:
            self._buckets.popitem(last=False)
        if left < 1:
            raise _over(f"this tenant is over its limit of {rate:g} requests a second", 1 / rate)


def too_many_requests(limit: float) -> RequestError:
    message = f"the router is at its limit of {limit} concurrent requests"
    return RequestError(message, status=503, code="too_many_requests", headers={"Retry-After": "1"})


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()


def _over(message: str, wait_s: float) -> RequestError:
    headers = {"Retry-After": str(math.ceil(wait_s))}
    return RequestError(message, status=429, code="rate_limit_exceeded", headers=headers)
