"""The dispatcher's core, with no HTTP and no clock."""

import pytest

from router.dispatch.contract import Arrival, Breakage, Ending, Facts, NoRetryError
from router.dispatch.dispatcher import Dispatcher
from router.scheduling.request import StoredUse
from router.scheduling.tenants import Tenants
from router.telemetry.request_log import RequestLog
from tests.support.placing import Placing, tokenized
from tests.support.traffic import tokens
from worker.protocol.stream_events import Usage

BROKEN = Facts(breakage=Breakage("reset by 10.0.0.7"))
UNREACHABLE = Facts(breakage=Breakage("refused", unreachable=True))


class Fleet(Placing):
    def __init__(self, names="ABCDE"):
        super().__init__(names)
        self.reports = []
        self.dispatcher = Dispatcher(self, self.placer, Tenants(), RequestLog(self.placer))

    def candidates(self, _):
        return self.placer.workers

    def route(self, _):
        return None

    def known_name(self, _):
        return None

    def prefillers(self, _):
        return None

    def report_unreachable(self, worker, _):
        self.reports.append(("unreachable", worker.id))

    def report_ejected(self, worker, _):
        self.reports.append(("ejected", worker.id))

    def play(self, *all_facts, **traits):
        """One request whose attempts end so. Gives the worker of each, and then any final error."""
        request, outcomes = self.dispatcher.open(Arrival("r", "/", 0.0), 0.0), []
        prompt = tokenized(tokens(0, 64), **traits)
        for facts in all_facts:
            request.next(prompt, outcomes.append, 0.0)
            if isinstance(outcomes[-1], NoRetryError):
                break
            if facts.status == 200:
                outcomes[-1].prefill_done(0.0)
            outcomes[-1].end(facts, 0.0)
        request.close(Ending(), 0.0)
        assert not any(worker.in_flight for worker in self.placer.workers) and not self.dispatcher.tenants.running
        return [each if isinstance(each, NoRetryError) else each.legs[0].worker_id for each in outcomes]


@pytest.mark.parametrize(
    ("facts", "traits", "attempts"),
    [
        (Facts(500), {}, 3),
        (BROKEN, {}, 3),
        (Facts(501), {}, 1),
        (UNREACHABLE, {}, 5),
        (BROKEN, {"stored": StoredUse(starts_job=True)}, 1),
        (UNREACHABLE, {"stored": StoredUse(starts_job=True)}, 5),
    ],
)
def test_how_many_workers_a_failing_request_is_sent_to(facts, traits, attempts):
    *workers, error = Fleet().play(*[facts] * 9, **traits)
    assert len(workers) == len(set(workers)) == attempts
    assert (error.status, "10.0.0.7" in error.message) == (502, False)


def test_a_5xx_is_the_workers_fault_only_if_another_serves_the_request():
    fleet = Fleet("AB")
    for _ in range(5):
        fleet.play(Facts(500), Facts(500))
    assert not fleet.reports
    for _ in range(3):
        fleet.placer.sessions.bind(7, "A", 0.0)
        assert fleet.play(Facts(500), Facts(200, usage=Usage(64, 0, 1)), session=7) == ["A", "B"]
    assert fleet.reports == [("ejected", "A")]


def test_closing_frees_an_attempt_that_has_not_ended_and_blames_nobody():
    fleet = Fleet("A")
    for _ in range(5):
        request = fleet.dispatcher.open(Arrival("r", "/", 0.0), 0.0)
        request.next(tokenized(tokens(0, 64)), lambda _: None, 0.0)
        assert fleet.workers["A"].in_flight == 1
        request.close(Ending(), 1.0)
    assert (fleet.workers["A"].in_flight, fleet.reports, fleet.dispatcher.log.outcomes) == (0, [], {"cancelled": 5})
