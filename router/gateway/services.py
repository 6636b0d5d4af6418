"""What every request on the inference port shares."""

from msgspec import Struct, field

from ..fleet.fleet import Fleet
from ..fleet.warming import Warmer
from ..placement.placer import Placer
from ..placement.retries import RetryBudget
from ..placement.shadow import Shadow
from .intake import Intake
from .journal import Journal
from .recorder import Recorder
from .server import Server
from .tenants import Tenants
from .transport import Transport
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
    reply_headers: bool
    worker_api_key: str | None
    retries: RetryBudget = field(default_factory=RetryBudget)
    limit_share: float = 1.0  # this process's part of each tenant's limits
    stopping: bool = False
    shadow: Shadow | None = None
    recorder: Recorder | None = None
