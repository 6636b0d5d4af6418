"""What discovery reports of a pool's workers."""

from collections.abc import Callable, Mapping
from enum import Enum


class Presence(Enum):
    """The condition of one endpoint, as in a Kubernetes EndpointSlice."""

    READY = "ready"
    UNREADY = "unready"  # it exists, and may be warmed, but gets no clients' requests yet
    TERMINATING = "terminating"  # it still serves, but gets new requests only if no other worker can take them
    STOPPING = "stopping"  # it is terminating and no longer serves: it only finishes its requests


# An address may pass to a new pod while the old one is still listed, so the liveliest sighting of it counts.
LIVELIEST_FIRST = (Presence.READY, Presence.UNREADY, Presence.TERMINATING, Presence.STOPPING)


# Called with every worker's base URL whenever they change; or with None and the reason, to keep the last ones.
Report = Callable[[Mapping[str, Presence] | None, str | None], None]
