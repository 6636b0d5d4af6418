"""Who a request is from, and what that tenant may do."""

import math
import re
import secrets
from collections import Counter, OrderedDict
from collections.abc import Mapping
from hashlib import blake2b

from msgspec import Struct

from worker.protocol.access import api_key_in
from worker.protocol.errors import RequestError

from ..config.schema import TenantSpec

OTHERS = "*"  # the entry that gives the limits of tenants that have none of their own
MAX_BUCKETS = 65_536
_PLAIN_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


class Caller(Struct, frozen=True):
    tenant: str
    may_pin: bool
    isolated: bool = False

    def salt(self, own: object) -> str:
        """A tenant's own salt divides its cache further. The last colon stays, since SGLang appends `extra_key`."""
        name = self.tenant if _PLAIN_NAME.fullmatch(self.tenant) else f"~{_digest(self.tenant)}"
        return f"tenant:{name}:{_digest(str(own)) if own else ''}"

    def scope(self, name: str) -> str:
        """A session's name, which under isolation no other tenant can give."""
        return repr((self.tenant, name)) if self.isolated else name


ANYONE = Caller("", may_pin=True)


class Tenants:
    def __init__(self) -> None:
        self.running: Counter[str] = Counter()
        self.guarded = False  # whether callers are told apart, so that their credentials end here
        self._secret = secrets.token_bytes(32)
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()  # requests left, and as of when
        self.configure((), None, isolate=False)

    def configure(self, specs: tuple[TenantSpec, ...], header: str | None, isolate: bool) -> None:
        self._specs, self._header, self._isolate = {spec.name: spec for spec in specs}, header, isolate
        self._by_key = {
            self._fingerprint(key): Caller(spec.name, key in spec.pinning_keys, isolate)
            for spec in specs
            for key in (*spec.api_keys, *spec.pinning_keys)
        }
        self.guarded = bool(self._by_key or header)

    def identify(self, headers: Mapping[str, str]) -> Caller:
        if not self.guarded:
            return ANYONE
        caller = self._by_key.get(self._fingerprint(api_key_in(headers))) if self._by_key else Caller("", may_pin=False)
        if caller is None:
            message = "this router needs a valid API key, as `Authorization: Bearer KEY` or `x-api-key`"
            raise RequestError(message, status=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        if self._header and (not self._by_key or self._specs[caller.tenant].gateway):
            names = [value for name, value in headers.items() if name.lower() == self._header.lower()]
            if len(names) != 1 or not 0 < len(names[0]) <= 256:
                message = f"the header {self._header} must name the tenant, once, in at most 256 characters"
                raise RequestError(message, status=401, code="no_tenant")
            return Caller(names[0], caller.may_pin, self._isolate)
        return caller

    def enter(self, tenant: str, share: float, now_s: float) -> None:
        """`share` is this process's part of each limit. The caller must `leave`."""
        spec = self._specs.get(tenant) or self._specs.get(OTHERS)
        if spec and spec.max_concurrent and self.running[tenant] >= math.ceil(spec.max_concurrent * share):
            raise _over(f"this tenant is at its limit of {spec.max_concurrent} concurrent requests", 1)
        if spec and spec.requests_per_s:
            rate = spec.requests_per_s * share
            burst = max(1.0, share * (spec.burst or spec.requests_per_s))
            left, at_s = self._buckets.pop(tenant, (burst, now_s))
            left = min(burst, left + rate * (now_s - at_s))
            self._buckets[tenant] = left - (left >= 1), now_s
            if len(self._buckets) > MAX_BUCKETS:
                self._buckets.popitem(last=False)
            if left < 1:
                raise _over(f"this tenant is over its limit of {spec.requests_per_s:g} requests a second", 1 / rate)
        self.running[tenant] += 1

    def leave(self, tenant: str) -> None:
        self.running[tenant] -= 1
        if not self.running[tenant]:
            del self.running[tenant]

    def _fingerprint(self, key: str) -> bytes:
        """Keys are compared only as keyed digests, so the time taken says nothing about how near a guess was."""
        return blake2b(key.encode(), key=self._secret).digest()


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()


def _over(message: str, wait_s: float) -> RequestError:
    return RequestError(
        message, status=429, code="rate_limit_exceeded", headers={"Retry-After": str(math.ceil(wait_s))}
    )
