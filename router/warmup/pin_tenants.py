"""Which tenants each pin is kept for.

An isolated tenant's prompts have its own salt, so a pin is hit only through a copy with that salt.
"""

import time
from collections.abc import Hashable

from msgspec import Struct

from worker.protocol.hashing import TOKEN_BYTES
from worker.protocol.pins import NamedPin

from ..fleet.fleet import Fleet
from ..scheduling.request import TokenizedRequest
from ..scheduling.tenants import SALT_PREFIX, Tenants
from .prefiller import Prefill, Prefiller

SENDER_TTL_S = 3600.0  # how long a tenant keeps its copy after it last sent the prefix
MAX_SENDERS = 64
UNSTABLE_TOKENS = 4  # a prefix's last tokens can change with what follows them


class _Prefix(Struct):
    """A pin whose senders are watched for."""

    pin: NamedPin
    tokenizations: Hashable  # the profiles that it was tokenized for
    starts: tuple[bytes, ...]  # its packed tokens in each of those, less the unstable end
    senders: dict[str, float]  # when each tenant last sent it, the latest last


class PinTenants:
    """A pin is kept for the tenants that it names, or else for each tenant that is seen to send its prefix."""

    def __init__(self, fleet: Fleet, tenants: Tenants, prefiller: Prefiller) -> None:
        self._fleet = fleet
        self._tenants = tenants
        self._prefiller = prefiller
        self._prefixes: dict[str, _Prefix] = {}  # of the pins that follow their senders, by name

    def of(self, pin: NamedPin) -> list[str] | None:
        """None for a pin that is kept as it is written: tenants share caches, or it has one tenant's salt already."""
        if not self._tenants.isolated or (pin.cache_salt or "").startswith(SALT_PREFIX):
            return None
        if pin.tenants:
            return list(dict.fromkeys(pin.tenants))
        if sole_name := self._tenants.sole_name:
            return [sole_name]
        prefix = self._prefixes.get(pin.name)
        now_s = time.monotonic()
        senders = prefix.senders if prefix else {}
        return [name for name, sent_s in senders.items() if now_s - sent_s < SENDER_TTL_S]

    def follows_senders(self, pin: NamedPin) -> bool:
        return not pin.tenants and self._tenants.keeps_several_apart and self.of(pin) is not None

    def unknown(self, pin: NamedPin) -> list[str]:
        """The tenants that it names, and that cannot call this router."""
        names = self._tenants.names
        return [name for name in pin.tenants or () if names is not None and name not in names]

    async def follow(self, pins: list[NamedPin]) -> None:
        """Tokenizes the pins that are new, or whose workers now tokenize otherwise."""
        prefixes = {}
        for pin in filter(self.follows_senders, pins):
            known = self._prefixes.get(pin.name)
            tokenizations = frozenset(self._fleet.catalog().groups(pin.model))
            if known and (known.pin, known.tokenizations) == (pin, tokenizations):
                prefixes[pin.name] = known
                continue
            tokenized = await self._prefiller.render(Prefill.of_pin(pin))
            if tokenized:
                starts = tuple(each.prompts[0][: -UNSTABLE_TOKENS * TOKEN_BYTES] for each in _with_variants(tokenized))
                prefixes[pin.name] = _Prefix(pin, tokenizations, starts, known.senders if known else {})
        self._prefixes = prefixes

    def note_sent(self, request: TokenizedRequest, tenant: str, now_s: float) -> None:
        """A worker has computed this prompt of the tenant's."""
        if not (self._prefixes and request.prompts):
            return
        prompts = [each.prompts[0] for each in _with_variants(request)]
        for prefix in self._prefixes.values():
            same_model = prefix.pin.model is None or request.traits.model in (None, prefix.pin.model)
            if same_model and any(prompt.startswith(prefix.starts) for prompt in prompts):
                prefix.senders.pop(tenant, None)
                prefix.senders[tenant] = now_s
                if len(prefix.senders) > MAX_SENDERS:
                    del prefix.senders[next(iter(prefix.senders))]


def _with_variants(tokenized: TokenizedRequest) -> list[TokenizedRequest]:
    return [tokenized, *tokenized.variants.values()]
