"""Who may use the inference port, from the flags and the fleet file together."""

from msgspec import Struct

from .schema import Proof, TenantSpec


class Access(Struct, frozen=True):
    tenants: tuple[TenantSpec, ...] = ()
    header: str | None = None  # in which a trusted gateway names the tenant
    isolate: bool = True
    file_proof: Proof = Proof.NONE  # what the fleet file alone asks for
    open: bool = False  # whether the file says that it means to ask for less than it did
    closed: bool = False  # to everyone, since it asks for less than the file has done, as when its last key is gone

    @property
    def proof(self) -> Proof:
        if any(tenant.api_keys or tenant.pinning_keys for tenant in self.tenants):
            return Proof.KEY
        return Proof.HEADER if self.header else Proof.NONE
