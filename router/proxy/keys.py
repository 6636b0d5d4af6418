"""Tells from a request's headers which tenant it is from."""

import hmac
import secrets
from collections.abc import Mapping

from worker.net.access import api_key_in, secret_digest
from worker.protocol.errors import RequestError

from ..config.access import Access, TenantSpec
from ..scheduling.quotas import OTHERS
from ..scheduling.request import Priority
from ..scheduling.tenants import ANYONE, Caller

MAX_NAME_CHARS = 256


class KeyRing:
    """The keys of one `Access`. A change of keys makes a new one."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._secret = secrets.token_bytes(32)
        self._gateways = {spec.name for spec in access.tenants if spec.gateway}
        self._specs = {spec.name: spec for spec in access.tenants}
        self._by_key = {
            self._fingerprint(key): self._caller(spec.name, key in spec.pinning_keys)
            for spec in access.tenants
            for key in (*spec.api_keys, *spec.pinning_keys)
        }

    def identify(self, headers: Mapping[str, str]) -> Caller:
        """Raises RequestError for a stranger."""
        header = self._access.header
        if not (self._by_key or self._access.closed):
            return self._named_by_gateway(header, headers, may_pin=False) if header else ANYONE
        caller = self._by_key.get(self._fingerprint(api_key_in(headers)))
        if caller is None:
            message = "this router needs a valid API key, as `Authorization: Bearer KEY` or `x-api-key`"
            raise RequestError(message, status=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        if header and caller.tenant in self._gateways:
            return self._named_by_gateway(header, headers, caller.may_pin)
        return caller

    def _named_by_gateway(self, header: str, headers: Mapping[str, str], may_pin: bool) -> Caller:
        names = [value for name, value in headers.items() if name.lower() == header.lower()]
        if len(names) != 1 or not 0 < len(names[0]) <= MAX_NAME_CHARS:
            message = f"the header {header} must name the tenant, once, in at most {MAX_NAME_CHARS} characters"
            raise RequestError(message, status=401, code="no_tenant")
        return self._caller(names[0], may_pin)

    def _caller(self, tenant: str, may_pin: bool) -> Caller:
        spec = self._specs.get(tenant) or self._specs.get(OTHERS) or TenantSpec(name=tenant)
        return Caller(tenant, may_pin, self._access.isolate, spec.models, Priority[spec.max_priority.upper()])

    def _fingerprint(self, key: str) -> bytes:
        """Keys are compared only as keyed digests, so the time taken says nothing about how near a guess was."""
        return hmac.digest(self._secret, secret_digest(key), "sha256")
