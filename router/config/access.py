"""Who may use the inference port."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from .declaration import Count, Format, Name, Section, Setting

PriorityName = Literal["interactive", "standard", "batch"]


class Proof(IntEnum):
    """What a client must show to use the inference port. A higher value asks for more."""

    NONE = 0
    HEADER = 1  # its tenant's name, from a trusted gateway
    KEY = 2


class TenantSpec(Section, frozen=True):
    """A tenant, with its keys and limits."""

    name: Annotated[Name, Setting("unique. The limits under the name `*` hold for each tenant that has no entry")]
    api_keys: Annotated[tuple[str, ...], Setting("the tenant's keys", format=Format.TOKEN)] = ()
    pinning_keys: Annotated[
        tuple[str, ...], Setting("further keys, which may also pin prefixes", format=Format.TOKEN)
    ] = ()
    gateway: Annotated[bool, Setting("its keys are a trusted gateway's, which names the tenant in the header")] = False
    requests_per_s: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)] | None, Setting("the most requests a second, on each router")
    ] = None
    burst: Annotated[Count | None, Setting("how many requests may come at once", "a second's worth")] = None
    max_concurrent: Annotated[Count | None, Setting("the most requests in flight, on each router")] = None
    models: Annotated[tuple[Name, ...] | None, Setting("the models and adapters that it may use", "all")] = None
    tokens_per_minute: Annotated[
        Count | None, Setting("[its quota](tenants.md#quotas) of prompt and output tokens, over all routers")
    ] = None
    max_priority: Annotated[
        PriorityName, Setting("the highest [priority](how-it-works.md#the-queue) that its requests get")
    ] = "interactive"


class Access(Struct, frozen=True):
    """The tenants and how they are told apart, from the flags and the fleet file together.

    The file's `access` section has its keys in this order, and is compared by its digest.
    """

    tenants: Annotated[
        tuple[TenantSpec, ...],
        Setting(
            "the tenants. Once any has a key, every request needs one. `[]` lets nobody in",
            key="access.tenants",
            guard=True,
        ),
    ] = ()
    header: Annotated[
        str | None,
        Setting(
            "the header in which a trusted gateway names the tenant",
            key="access.tenant_header",
            flag="--tenant-header",
            metavar="NAME",
            guard=True,
        ),
    ] = None
    isolate: Annotated[
        bool,
        Setting(
            "give each tenant [a cache salt and sessions of its own](security.md#isolation). A router that is "
            "asked for this outright refuses to start without tenants",
            key="access.isolate_tenants",
            flag="--isolate-tenants",
            off_flag="--no-isolate-tenants",
            off_text="let tenants share caches and session names",
        ),
    ] = True
    file_proof: Proof = Proof.NONE  # what the fleet file alone asks of clients
    open: Annotated[
        bool,
        Setting(
            "let clients in without a key, where the file [has asked for one before](security.md#changing-keys)",
            key="access.open",
        ),
    ] = False
    # Every request is refused, because the file asks for less than it did, as when its last key was removed.
    closed: bool = False

    @property
    def proof(self) -> Proof:
        if have_keys(self.tenants):
            return Proof.KEY
        return Proof.HEADER if self.header else Proof.NONE


def have_keys(tenants: Iterable[TenantSpec]) -> bool:
    return any(tenant.api_keys or tenant.pinning_keys for tenant in tenants)
