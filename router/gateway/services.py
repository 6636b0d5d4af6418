"""What every request on the inference port shares."""

from collections.abc import Callable

from msgspec import Struct, field

from ..fleet.control import Control
from ..fleet.fleet import Fleet
from ..fleet.salt_checks import SaltChecks
from ..fleet.warming import Warmer
from ..placement.placer import Placer
from ..placement.retries import RetryBudget
from ..placement.shadow import Shadow
from ..placement.view import Flight
from ..warmup.pin_tenants import PinTenants
from .intake import Intake
from .journal import Journal
from .owners import Owners
from .recorder import Recorder
from .server import Server
from .tenants import Tenants
from .transport import Transport
from .vitals import Vitals, own_vitals, total
from .waiting import Waiting


class Services(Struct):
    fleet: Fleet
    placer: Placer
    intake: Intake
    waiting: Waiting
    journal: Journal
    server: Server
    transport: Transport
    warmer: Warmer
    tenants: Tenants
    owners: Owners
    salt_checks: SaltChecks
    pin_tenants: PinTenants
    control: Control
    alias_key: Callable[[], str]
    reply_headers: bool
    retries: RetryBudget = field(default_factory=RetryBudget)
    limit_share: float = 1.0  # this process's part of each tenant's limits
    spokes: dict[str, Vitals] = {}  # on a hub
    replaced_processes: int = 0
    share_sent: Callable[[Flight], None] | None = None  # on a spoke
    stopping: bool = False
    shadow: Shadow | None = None
    recorder: Recorder | None = None

    def vitals(self) -> Vitals:
        """Of the whole router."""
        return total((own_vitals(self), *self.spokes.values()), self.placer.replicas.workers)
