"""What a way of finding workers reports."""

from collections.abc import Callable, Mapping
from enum import Enum


class Presence(Enum):
    READY = "ready"
    UNREADY = "unready"  # it exists, and may be warmed, but is not to be sent users yet
    TERMINATING = "terminating"  # it finishes what it has


# Called with every worker's base URL whenever they change; or with None and the reason, to keep the last ones.
Report = Callable[[Mapping[str, Presence] | None, str | None], None]
