"""Divides a process's file descriptors, so that no number of clients can take those that its own work needs."""

import resource
import sys

from msgspec import Struct

from worker.protocol.errors import RequestError

OWN_SHARE = 0.25  # for health checks, feeds, Redis, files and the admin port
MIN_OWN_DESCRIPTORS = 64
# Each request has a socket to its client and one to its worker. The spare connections are for probes and refusals.
REQUEST_SHARE = 0.45


class SocketBudget(Struct, frozen=True):
    """How many of each the inference port may have at once."""

    descriptors: int  # the process's limit
    requests: int  # and sockets to workers
    connections: int  # from clients

    @classmethod
    def of(cls, descriptors: int) -> "SocketBudget":
        own = min(descriptors // 2, max(MIN_OWN_DESCRIPTORS, int(OWN_SHARE * descriptors)))
        requests = max(1, int(REQUEST_SHARE * (descriptors - own)))
        return cls(descriptors, requests, descriptors - own - requests)

    @classmethod
    def of_this_process(cls) -> "SocketBudget":
        """The limit can be changed from outside while the process runs."""
        soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return cls.of(sys.maxsize if soft_limit == resource.RLIM_INFINITY else soft_limit)

    def exhausted(self) -> RequestError:
        message = f"the router has as many connections as its limit of {self.descriptors} file descriptors allows"
        return RequestError(message, status=503, code="too_many_connections", headers={"Retry-After": "1"})
