"""An InferencePool of `inference.networking.k8s.io/v1`, its pods, and the workers that they add up to."""

from collections.abc import Iterable

from msgspec import Struct, field

from .endpoint_slices import Metadata
from .endpoints import LIVELIEST_FIRST, Presence
from .reporting import server_url


class _Selector(Struct, rename="camel"):
    match_labels: dict[str, str] = {}


class _Port(Struct):
    number: int


class PoolSpec(Struct, rename="camel"):
    selector: _Selector = field(default_factory=_Selector)
    target_ports: list[_Port] = []
    app_protocol: str = "http"

    @property
    def problem(self) -> str | None:
        if not (self.selector.match_labels and self.target_ports):
            return "needs `selector.matchLabels` and `targetPorts`"
        return None if self.app_protocol == "http" else f"speaks {self.app_protocol}, and the router only HTTP/1.1"

    @property
    def label_selector(self) -> str:
        return ",".join(f"{name}={value}" for name, value in sorted(self.selector.match_labels.items()))


class InferencePool(Struct):
    metadata: Metadata
    spec: PoolSpec = field(default_factory=PoolSpec)


class _Address(Struct):
    ip: str = ""


class _Condition(Struct):
    type: str = ""
    status: str = ""


class _PodStatus(Struct):
    phase: str = ""
    addresses: list[_Address] = field(default_factory=list, name="podIPs")
    conditions: list[_Condition] = []


class Pod(Struct):
    metadata: Metadata
    status: _PodStatus = field(default_factory=_PodStatus)

    def presence(self) -> Presence:
        is_ready = _Condition("Ready", "True") in self.status.conditions
        if self.metadata.deletion_timestamp:
            return Presence.TERMINATING if is_ready else Presence.STOPPING
        return Presence.READY if is_ready else Presence.UNREADY


def pod_workers(pods: Iterable[Pod], spec: PoolSpec, scheme: str, family: str) -> dict[str, Presence]:
    """Each pod and port is a worker. A pod that has ended keeps its address, which another may have by now."""
    workers: dict[str, Presence] = {}
    for pod in pods:
        addresses = [each.ip for each in pod.status.addresses if each.ip]
        if not addresses or pod.status.phase in ("Succeeded", "Failed"):
            continue
        address = min(addresses, key=lambda each: (":" in each) != (family == "IPv6"))
        for port in spec.target_ports:
            url = server_url(scheme, address, port.number)
            workers[url] = min(pod.presence(), workers.get(url, pod.presence()), key=LIVELIEST_FIRST.index)
    return dict(sorted(workers.items()))
