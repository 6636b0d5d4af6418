"""A fleet pin as workers get it: one copy, or one for each tenant, each under a label.

Routers of different releases recognize each other's pins by these labels, so their format must not change.
"""

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from worker.protocol.pins import NamedPin

from ..replication.state_file import FleetPin
from ..scheduling.tenants import Caller

_TENANT_SEPARATOR = "@"


class PinCopy(Struct):
    """One prefix that a pin wants held: the pin's own, or the same with one tenant's salt."""

    label: str  # its name on workers
    pin: NamedPin
    expires_at: float | None  # Unix time


def pin_label(pin: FleetPin) -> str:
    """The pin's name on workers. It covers the content, so a changed pin is held beside the old until it is whole."""
    content = msgspec.json.encode([pin.pin.name, pin.pin.prefix_body(), pin.expires_at, *(pin.pin.tenants or ())])
    return f"fleet:{pin.pin.name[:96]}:{xxh3_64_hexdigest(content)[:12]}"


def plain_copy(pin: FleetPin) -> PinCopy:
    return PinCopy(pin_label(pin), pin.pin, pin.expires_at)


def tenant_copies(pin: FleetPin, tenants: list[str]) -> list[PinCopy]:
    label = pin_label(pin)
    copies = []
    for tenant in tenants:
        caller = Caller(tenant, may_pin=False)
        salted = replace(pin.pin, cache_salt=caller.salt(pin.pin.cache_salt))
        copies.append(PinCopy(f"{label}{_TENANT_SEPARATOR}{caller.digest[:10]}", salted, pin.expires_at))
    return copies


def parent_label(label: str) -> str:
    """For the label of a tenant's copy, the label of its pin."""
    return label.rpartition(_TENANT_SEPARATOR)[0]
