"""What discovery reports of a pool's workers."""

from collections.abc import Callable, Mapping
from enum import Enum


class Presence(Enum):
    """The condition of one endpoint, as in a Kubernetes EndpointSlice."""

    READY = "ready"
    UNREADY = "unready"  # it exists, and may be warmed, but gets no clients' requests yet
    TERMINATING = "terminating"  # it finishes its requests, and gets no new ones


# Called with every worker's base URL whenever they change; or with None and the reason, to keep the last ones.
Report = Callable[[Mapping[str, Presence] | None, str | None], None]
