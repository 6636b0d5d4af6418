import pytest

from router.scheduling.queue import HoldQueue, Placed, QueueEntry, QueueLimits
from router.scheduling.request import Priority
from tests.support.placing import Placing, tokenized
from tests.support.traffic import tokens
from worker.protocol.errors import RequestError


class Line(Placing):
    def __init__(self, names="A", capacity_tokens=4096, policy="cache_aware", **limits):
        super().__init__(names, policy, capacity_tokens)
        self.queue = HoldQueue(self.placer, QueueLimits(**limits))
        self.outcomes = {}

    def submit(self, name, length, priority=Priority.STANDARD, workers=None):
        def settle(outcome, _):
            assert name not in self.outcomes
            self.outcomes[name] = outcome
            if isinstance(outcome, Placed):
                self.answer(outcome.active)

        entry = QueueEntry(
            tokenized(tokens(name, length)), priority, workers or (lambda _: self.placer.workers), settle
        )
        self.queue.submit(entry, self.now_s)
        return entry

    def end(self, name, after_s=0.01):
        self.now_s += after_s
        self.finish(self.outcomes[name].active)
        self.queue.release(self.now_s)


def test_an_idle_fleet_adds_no_wait_even_for_a_prompt_larger_than_its_cache():
    line = Line()
    line.submit("huge", 50_000)
    assert list(line.outcomes) == ["huge"]


@pytest.mark.parametrize("options", [{"capacity_tokens": 0}, {"policy": "least_load"}])
def test_unknown_capacity_and_baseline_policies_never_hold(options):
    line = Line(**options)
    line.send(tokens("prefilling", 30_000))
    line.submit("next", 5000)
    assert not line.queue


def test_a_held_job_takes_whichever_worker_comes_free():
    for first in ("one", "two"):
        line = Line("AB")
        for name in ("one", "two", "held"):
            line.submit(name, 3000)
        assert len(line.queue) == 1
        line.end(first, after_s=0.3)
        assert line.outcomes["held"].active.worker is line.outcomes[first].active.worker


def test_cheap_jobs_pass_dear_ones_and_interactive_work_passes_batch_work():
    line = Line()
    line.submit("running", 4000)
    line.submit("batch", 2100, Priority.BATCH)
    line.submit("dear", 3900)
    line.submit("cheap", 2100)
    line.submit("interactive", 4000, Priority.INTERACTIVE)
    for _ in range(4):
        line.end(list(line.outcomes)[-1])
    assert list(line.outcomes) == ["running", "interactive", "cheap", "dear", "batch"]


@pytest.mark.parametrize("priority", list(Priority))
def test_a_stream_of_small_jobs_cannot_starve_a_large_one(priority):
    line = Line()
    line.submit(0, 1000)
    line.submit("large", 4000, priority)
    running, number = [0], 0
    while "large" not in line.outcomes:
        number += 1
        line.submit(number, 1000, Priority.INTERACTIVE)
        running += [number] if number in line.outcomes else []
        line.end(running.pop(0), after_s=1)
        assert line.now_s < 70


def test_a_full_queue_refuses_the_newest_of_the_lowest_class():
    line = Line(size=2)
    line.submit("running", 4000)
    for name, priority in (("old", 2), ("new", 2), ("urgent", 0), ("newest", 2)):
        line.submit(name, 4000, Priority(priority))
    refused = {name: (e.status, e.headers) for name, e in line.outcomes.items() if isinstance(e, RequestError)}
    assert refused == dict.fromkeys(["new", "newest"], (429, {"Retry-After": "5"}))


def test_a_job_ends_when_it_waits_too_long_or_loses_its_workers_or_is_withdrawn():
    line = Line(wait_s=20)
    line.submit("running", 4000)

    def workers(now_s):
        if now_s:
            raise RequestError("no worker", status=503, code="no_worker")
        return line.placer.workers

    line.submit("late", 4000)
    line.submit("orphan", 4000, workers=workers)
    line.queue.withdraw(line.submit("left", 4000), line.now_s)
    for line.now_s in (1, 16, 21):
        line.queue.release(line.now_s)
    assert [line.outcomes[name].code for name in list(line.outcomes)[1:]] == ["no_worker", "queue_timeout"]
    assert not line.queue


def test_a_long_queue_for_one_worker_does_not_block_another():
    line = Line("AB")
    only = {name: (lambda now_s, name=name: [line.workers[name]]) for name in "AB"}
    for number in range(200):
        line.submit(number, 3000, workers=only["A"])
    line.submit("first", 3000, workers=only["B"])
    line.submit("second", 3900, workers=only["B"])
    line.end("first")
    assert list(line.outcomes) == [0, "first", "second"]


def test_between_passes_freed_room_goes_to_the_first_in_line_that_is_still_there():
    line = Line()
    entries = [line.submit(number, 3000) for number in range(4)]
    line.queue.release(line.now_s)
    line.queue.withdraw(entries[1], line.now_s)
    line.queue.release_fronts(line.now_s)
    assert list(line.outcomes) == [0]
    line.finish(line.outcomes[0].active)
    line.queue.release_fronts(line.now_s)
    assert (list(line.outcomes), len(line.queue)) == ([0, 2], 1)


def test_a_lower_class_that_has_aged_gets_one_turn_in_four():
    line = Line()
    line.submit("running", 4000)
    for number in range(3):
        line.submit(f"batch{number}", 4000, Priority.BATCH)
    line.now_s = 60
    for number in range(7):
        line.submit(f"standard{number}", 4000)
    while line.queue:
        line.end(list(line.outcomes)[-1])
    assert "".join(name[0] for name in line.outcomes) == "rsssbsssbsb"


def test_one_release_sends_all_that_fit_and_gives_up_on_all_that_lost_their_workers():
    def workers(now_s):
        if now_s > 1:
            raise RequestError("no worker", status=503, code="no_worker")
        return line.placer.workers

    line = Line(capacity_tokens=12_000)
    line.submit("running", 12_000)
    for number in range(160):
        line.submit(number, 100, workers=workers)
    line.end("running")
    assert 80 < len(line.outcomes) < 130
    for line.now_s in (2, 2.3, 18, 18.3):
        line.queue.release(line.now_s)
    assert (len(line.outcomes), len(line.queue)) == (161, 0)


def test_an_exception_ends_one_held_request_with_500_and_the_others_go_on():
    line = Line()
    line.submit("running", 4000)
    line.submit("faulty", 3000, workers=lambda now_s: 1 / 0 if now_s else line.placer.workers)
    line.submit("sound", 4000)
    line.end("running")
    assert (line.outcomes["faulty"].status, type(line.outcomes["sound"])) == (500, Placed)


def test_a_backlog_behind_an_overdue_request_that_cannot_move_goes_to_a_new_worker():
    line = Line()
    line.submit("running", 4000)
    line.submit("bound", 2500, workers=lambda _: [line.workers["A"]])
    for number in range(40):
        line.submit(number, 3000)
    line.now_s = 60
    line.queue.release(line.now_s)
    line.add("B")
    for line.now_s in (62, 62.3):
        line.queue.release(line.now_s)
    assert len(line.queue) == 1
