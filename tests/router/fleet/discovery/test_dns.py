import asyncio
import socket

import pytest

from router.config.schema import DnsSource
from router.fleet.discovery import dns
from tests.support.mock_kubernetes import Reports

ONE = {"http://192.0.2.1:8000": "ready"}
NO_SUCH_NAME = socket.gaierror(socket.EAI_NONAME, "Name or service not known")
SERVER_DOWN = socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")


class Resolver:
    """Stands in for `getaddrinfo`."""

    def __init__(self):
        self.answer = ["192.0.2.1"]
        self.lookups = 0
        self.open = asyncio.Event()
        self.open.set()

    async def __call__(self, host, port, **options):
        self.lookups += 1
        await self.open.wait()
        if isinstance(self.answer, Exception):
            raise self.answer
        return [(0, 0, 0, "", (address, port)) for address in self.answer]


@pytest.fixture
async def resolver(monkeypatch):
    resolver = Resolver()
    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", resolver)
    return resolver


@pytest.fixture
async def watch():
    tasks = []

    def start(name="engines.example"):
        spec = DnsSource(name=name, port=8000, interval_s=0.005)
        reports = Reports()
        tasks.append(asyncio.create_task(dns.watch_dns(spec, reports)))
        return reports

    yield start
    for task in tasks:
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


async def test_the_systems_resolver_is_used(watch):
    reports = watch("localhost")
    await reports.until(lambda: "http://127.0.0.1:8000" in (reports.workers or {}))


async def test_every_record_is_a_worker_and_only_changes_are_reported(resolver, watch):
    reports = watch()
    await reports.show(ONE)
    both = ONE | {"http://[2001:db8::2]:8000": "ready"}
    resolver.answer = ["2001:db8::2", "192.0.2.1", "192.0.2.1"]
    await reports.show(both)
    resolver.answer = resolver.answer[::-1]
    resolver.lookups = 0
    await reports.until(lambda: resolver.lookups > 3)
    assert len(reports.calls) == 2


async def test_a_failed_lookup_keeps_the_last_answer_however_long_it_lasts(resolver, watch, monkeypatch):
    monkeypatch.setattr(dns, "NO_SUCH_NAME_S", 0)
    reports = watch()
    await reports.show(ONE)
    resolver.answer = SERVER_DOWN
    resolver.lookups = 0
    await reports.until(lambda: resolver.lookups > 3)
    assert reports.calls[1:] == [(None, "cannot look up engines.example: Temporary failure in name resolution")]
    resolver.answer = ["192.0.2.1"]
    await reports.until(lambda: reports.problem is None)


async def test_no_such_name_means_no_workers_only_once_it_has_lasted(resolver, watch, monkeypatch):
    reports = watch()
    await reports.show(ONE)
    resolver.answer = NO_SUCH_NAME
    resolver.lookups = 0
    await reports.until(lambda: resolver.lookups > 3)
    assert (reports.workers, reports.problem) == (ONE, "DNS has no address for engines.example")
    monkeypatch.setattr(dns, "NO_SUCH_NAME_S", 0.01)
    await reports.show({})


async def test_a_lookup_that_hangs_is_reported_and_not_piled_upon(resolver, watch, monkeypatch):
    monkeypatch.setattr(dns, "LOOKUP_TIMEOUT_S", 0.01)
    resolver.open.clear()
    reports = watch()
    await reports.say("DNS has not answered")
    assert resolver.lookups == 1
    resolver.open.set()
    await reports.show(ONE)
