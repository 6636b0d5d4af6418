"""Who a request is from, and what that tenant may do."""

import hmac
import math
import re
import secrets
from collections import Counter, OrderedDict
from collections.abc import Mapping
from hashlib import blake2b

from msgspec import Struct

from worker.protocol.access import api_key_in, secret_digest
from worker.protocol.errors import RequestError

from ..config.schema import Proof, TenantSpec

OTHERS = "*"  # the entry that gives the limits of tenants that have none of their own
MAX_BUCKETS = 65_536
SALT_PREFIX = "tenant:"
_PLAIN_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


class Caller(Struct, frozen=True):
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


class Access(Struct, frozen=True):
    """Who may use the inference port."""

    tenants: tuple[TenantSpec, ...] = ()
    header: str | None = None  # in which a trusted gateway names the tenant
    isolate: bool = True
    file_proof: Proof = Proof.NONE  # what the fleet file alone asks for
    open: bool = False  # whether the file says that it means to ask for less than it did

    @property
    def proof(self) -> Proof:
        if any(tenant.api_keys or tenant.pinning_keys for tenant in self.tenants):
            return Proof.KEY
        return Proof.HEADER if self.header else Proof.NONE


class Tenants:
    def __init__(self) -> None:
        self.running: Counter[str] = Counter()
        self._secret = secrets.token_bytes(32)
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()  # requests left, and as of when
        self.least = Proof.NONE  # the most that the fleet file has asked for, since it last said `open`
        self.configure(Access())

    def keep_closed(self, least: Proof) -> None:
        """Takes over what an earlier run, or another of the router's processes, knows that the file has asked for."""
        self.least = max(self.least, least)
        self.configure(self._access)

    def configure(self, access: Access) -> None:
        """If `access` asks less of clients than before, as when its last key is gone, everyone is refused."""
        self._access = access
        self.least = access.file_proof if access.open else max(self.least, access.file_proof)
        self._specs = {spec.name: spec for spec in access.tenants}
        self._header = access.header
        self._by_key = {
            self._fingerprint(key): Caller(spec.name, key in spec.pinning_keys, access.isolate)
            for spec in access.tenants
            for key in (*spec.api_keys, *spec.pinning_keys)
        }
        self.closed = access.proof < self.least
        self.guarded = self.closed or access.proof != Proof.NONE  # so callers' credentials end here
        self.isolated = self.guarded and access.isolate
        # Every tenant that can call, or None if a gateway may name any.
        self.names = None if access.header else sorted({caller.tenant for caller in self._by_key.values()})

    @property
    def keeps_several_apart(self) -> bool:
        return self.isolated and (self.names is None or len(self.names) > 1)

    @property
    def sole_name(self) -> str | None:
        """The tenant, if only one can call."""
        return self.names[0] if self.names and len(self.names) == 1 else None

    def identify(self, headers: Mapping[str, str]) -> Caller:
        if not self.guarded:
            return ANYONE
        if self._header and not (self._by_key or self.closed):
            return self._named_by_gateway(self._header, headers, may_pin=False)
        caller = self._by_key.get(self._fingerprint(api_key_in(headers)))
        if caller is None:
            message = "this router needs a valid API key, as `Authorization: Bearer KEY` or `x-api-key`"
            raise RequestError(message, status=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        if self._header and self._specs[caller.tenant].gateway:
            return self._named_by_gateway(self._header, headers, caller.may_pin)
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

    def _named_by_gateway(self, header: str, headers: Mapping[str, str], may_pin: bool) -> Caller:
        names = [value for name, value in headers.items() if name.lower() == header.lower()]
        if len(names) != 1 or not 0 < len(names[0]) <= 256:
            message = f"the header {header} must name the tenant, once, in at most 256 characters"
            raise RequestError(message, status=401, code="no_tenant")
        return Caller(names[0], may_pin, self.isolated)

    def _fingerprint(self, key: str) -> bytes:
        """Keys are compared only as keyed digests, so the time taken says nothing about how near a guess was."""
        return hmac.digest(self._secret, secret_digest(key), "sha256")


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()


def _over(message: str, wait_s: float) -> RequestError:
    return RequestError(
        message, status=429, code="rate_limit_exceeded", headers={"Retry-After": str(math.ceil(wait_s))}
    )
