"""Pins on a fleet in which some workers can pin and others are kept warm."""

import json

from router.config.schema import PoolSpec
from router.fleet.control import RefusedError
from router.fleet.member import Member
from router.fleet.model_list import list_of
from router.fleet.pool import Pool
from router.replication.state_file import FleetPin
from router.scheduling.replicas import Replicas
from router.warmup.pin_copies import pin_label, plain_copy, tenant_copies
from router.warmup.pin_placement import PinPlacement
from router.warmup.prefiller import Prefiller
from tests.support.placing import tokenized
from worker.protocol.pins import NamedPin

PREFIX = list(range(100))
PIN = FleetPin(NamedPin("support", prompt=PREFIX))
COPY = plain_copy(PIN)


class Workers:
    """Stands in for the fleet, the preprocessor and the calls to two workers: `own` can pin, and `stock` cannot."""

    def __init__(self):
        self.admin_headers = {}
        self.leases = {}
        self.full = False
        self.prefills = []
        self.own = self._member("own", "warmroute")
        self.stock = self._member("stock", "vllm")
        self.placement = PinPlacement(self, self, Prefiller(self, self), Replicas("a"))

    def _member(self, host, engine):
        member = Member(f"http://{host}:1", Pool("m", PoolSpec(), lambda: None))
        member.note_models(list_of([{"id": "m", "owned_by": engine}]))
        return member

    def ready(self, _model=None):
        return [self.stock, self.own]

    async def inspect(self, _path, _headers, body):
        return tokenized(json.loads(body)["prompt"])

    async def call(self, method, url, *, timeout_s, body=None, headers=None):
        if url == "http://stock:1/v1/completions":
            self.prefills.append(json.loads(bytes(body)))
            return b'{"usage": {"prompt_tokens": 100}}'
        if method == "GET":
            return json.dumps({"pins": list(self.leases.values())}).encode()
        if method == "DELETE":
            del self.leases[url.rpartition("/")[2].replace("%3A", ":")]
            return b"{}"
        if self.full:
            raise RefusedError(409, b"")
        return json.dumps(self.lease(body.name)).encode()

    def lease(self, label):
        report = {"name": label, "named": True, "tokens": 96, "blocks": 6, "prefix_hash": "", "expires_in_s": 3600}
        self.leases[label] = report
        return report

    async def holders_after_a_round(self):
        await self.placement.survey([COPY.label])
        await self.placement.place(COPY)
        return list(self.placement.holders_of(COPY.label))


async def test_a_worker_that_can_pin_is_preferred():
    workers = Workers()
    assert await workers.holders_after_a_round() == [workers.own]
    assert (list(workers.leases), workers.prefills) == ([COPY.label], [])


async def test_a_worker_that_is_kept_warm_stands_in_until_the_other_has_room():
    workers = Workers()
    workers.full = True
    for _ in range(2):
        assert await workers.holders_after_a_round() == [workers.stock]
    [sent] = workers.prefills
    assert (sent["prompt"], sent["max_tokens"], sent["model"]) == (PREFIX, 1, "m")
    assert workers.stock.view.match(tokenized(PREFIX), 0.0).tokens == 96
    assert workers.placement.refusals[COPY.label].code == "pin_budget_exceeded"
    workers.full = False
    await workers.holders_after_a_round()
    assert await workers.holders_after_a_round() == [workers.own]


async def test_another_routers_pins_are_left_alone():
    workers = Workers()
    workers.lease("fleet:theirs:0123456789ab")
    await workers.holders_after_a_round()
    await workers.placement.keep_only(set())
    assert (list(workers.leases), workers.placement.labels) == (["fleet:theirs:0123456789ab"], set())


async def test_a_copy_that_another_router_made_for_a_tenant_is_found():
    workers = Workers()
    [theirs] = tenant_copies(PIN, ["acme"])
    workers.lease(theirs.label)
    await workers.placement.survey([COPY.label])
    assert workers.placement.leased_copies(COPY.label) == [theirs.label]


def test_labels_are_those_of_the_release():
    [copy] = tenant_copies(PIN, ["acme"])
    assert (pin_label(PIN), copy.label) == ("fleet:support:3c74e5386743", "fleet:support:3c74e5386743@7dd7eea36c")
