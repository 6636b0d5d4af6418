"""A service's EndpointSlices, and the workers that they add up to."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from worker.protocol.errors import SetupError

from ...config.schema import KubernetesSource
from .endpoints import LIVELIEST_FIRST, Presence
from .reporting import server_url

# Slices may disagree for a moment, but a pod never stops terminating.
_OF_ONE_POD = (Presence.STOPPING, Presence.TERMINATING, Presence.READY, Presence.UNREADY)


class Metadata(Struct, frozen=True, rename="camel"):
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None


class Conditions(Struct):
    ready: bool | None = None
    serving: bool | None = None
    terminating: bool | None = None


class Endpoint(Struct, rename="camel"):
    """One pod in a slice."""

    addresses: list[str] | None = None
    conditions: Conditions | None = None
    target_ref: Metadata | None = None

    def presence(self) -> Presence:
        conditions = self.conditions or Conditions()
        if conditions.terminating:
            return Presence.STOPPING if conditions.serving is False else Presence.TERMINATING
        # Absent means true. `publishNotReadyAddresses` forces `ready`, and leaves `serving` honest.
        return Presence.UNREADY if False in (conditions.ready, conditions.serving) else Presence.READY


class SlicePort(Struct):
    name: str | None = None
    port: int | None = None
    protocol: str | None = None


class EndpointSlice(Struct, rename="camel"):
    """The fields that the router reads of a `discovery.k8s.io/v1` EndpointSlice."""

    metadata: Metadata
    address_type: str = "IPv4"
    endpoints: list[Endpoint] | None = None
    ports: list[SlicePort] | None = None


class _Sighting(NamedTuple):
    """One pod, as one slice lists it."""

    is_other_family: bool
    url: str
    presence: Presence


def merge_slices(
    slices: Iterable[EndpointSlice], spec: KubernetesSource, family: str
) -> tuple[dict[str, Presence], str | None]:
    """The workers, and why any were left out. A pod with two addresses gets the one of `family`."""
    pods: dict[str, list[_Sighting]] = {}
    problem = None
    for part in slices:
        for endpoint in part.endpoints or ():
            if not endpoint.addresses or not endpoint.addresses[0]:
                continue
            try:  # further addresses lead to the same server
                url = server_url(spec.scheme, endpoint.addresses[0], _port(part, spec))
            except SetupError as error:
                problem = f"in the EndpointSlice {part.metadata.name}, {error}"
                continue
            pod = endpoint.target_ref or Metadata()
            sighting = _Sighting(part.address_type != family, url, endpoint.presence())
            pods.setdefault(pod.uid or pod.name or url, []).append(sighting)
    workers: dict[str, Presence] = {}
    for sightings in pods.values():
        url = min(sightings, key=lambda each: (each.is_other_family, each.url)).url
        presence = min((each.presence for each in sightings), key=_OF_ONE_POD.index)
        workers[url] = min(presence, workers.get(url, presence), key=LIVELIEST_FIRST.index)
    return dict(sorted(workers.items())), problem


def _port(part: EndpointSlice, spec: KubernetesSource) -> int:
    if isinstance(spec.port, int):
        return spec.port
    ports = {port.name or "": port.port for port in part.ports or () if port.port and port.protocol in (None, "TCP")}
    if spec.port is None and len(ports) == 1:
        return next(iter(ports.values()))
    if spec.port is not None and spec.port in ports:
        return ports[spec.port]
    listed = ", ".join(f"{name or 'unnamed'} ({number})" for name, number in ports.items()) or "none"
    cause = f"no port is named {spec.port}" if spec.port else "the workers' port is not clear"
    raise SetupError(f"{cause}: set `kubernetes.port`; its TCP ports: {listed}")
