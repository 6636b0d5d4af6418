"""Finds workers as the addresses of a DNS name."""

import asyncio
import socket

from worker.protocol.errors import SetupError

from ...config.schema import DnsSource
from .endpoints import Presence, Report
from .reporting import ChangesOnly, server_url

LOOKUP_TIMEOUT_S = 5.0
NO_SUCH_NAME_S = 30.0  # a DNS server that is restarting denies names for a moment
_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)


async def watch_dns(spec: DnsSource, report: Report) -> None:
    """Looks the name up again and again, until cancelled."""
    report = ChangesOnly(report)
    loop = asyncio.get_running_loop()
    denied_since_s: float | None = None
    while True:
        lookup = asyncio.create_task(_look_up(spec))
        try:
            # A slow lookup is awaited, not repeated: it holds one of the resolver's few threads until it ends.
            await asyncio.wait([lookup], timeout=LOOKUP_TIMEOUT_S)
            if not lookup.done():
                report(None, f"DNS has not answered for {spec.name} in {LOOKUP_TIMEOUT_S:g} s")
            urls = await lookup
        except (OSError, ValueError, SetupError) as error:
            denied_since_s = None
            report(None, f"cannot look up {spec.name}: {getattr(error, 'strerror', None) or error}")
        else:
            if urls:
                denied_since_s = None
                report(dict.fromkeys(urls, Presence.READY), None)
            else:
                if denied_since_s is None:
                    denied_since_s = loop.time()
                is_gone = loop.time() - denied_since_s >= NO_SUCH_NAME_S
                report({} if is_gone else None, f"DNS has no address for {spec.name}")
        finally:
            lookup.cancel()
        await asyncio.sleep(spec.interval_s)


async def _look_up(spec: DnsSource) -> list[str]:
    try:
        records = await asyncio.get_running_loop().getaddrinfo(spec.name, spec.port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in _NO_SUCH_NAME:
            return []
        raise
    return sorted({server_url(spec.scheme, str(record[4][0]), spec.port) for record in records})
