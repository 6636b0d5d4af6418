"""An estimate never overrules a report: what is held, and what is learned, when an engine says otherwise."""

import pytest

from router.scheduling.breakers import is_latency_outlier
from router.scheduling.prefill import DEFAULT_TOKEN_S, SLOWEST_TOKEN_S, prefill_work
from router.scheduling.queue import NO_WORKER_WAIT_S, PREFIX_WAIT_S, HoldQueue, Placed, QueueEntry, QueueLimits
from router.scheduling.request import Priority
from tests.support.placing import Placing, tokenized
from tests.support.traffic import tokens
from worker.protocol.errors import RequestError
from worker.protocol.feed import Load

CAPACITY_TOKENS = 100_000


class Line(Placing):
    """No request is answered unless the test says so."""

    def __init__(self, names="A"):
        super().__init__(names, capacity_tokens=CAPACITY_TOKENS)
        self.queue = HoldQueue(self.placer, QueueLimits())
        self.outcomes = []
        self.down = False

    def submit(self, *prompts, **traits):
        for prompt in prompts:
            entry = QueueEntry(tokenized(prompt, **traits), Priority.STANDARD, self._ready, self._settle)
            self.queue.submit(entry, self.now_s)

    def report(self, name="A", used_tokens=0, **load):
        load = Load(free_tokens=CAPACITY_TOKENS - used_tokens, **load)
        self.placer.note_report(self.workers[name], load, self.now_s)

    def wait(self, seconds):
        self.now_s += seconds
        self.queue.release(self.now_s)

    def _settle(self, outcome, _):
        self.outcomes.append(outcome)

    def _ready(self, _):
        if self.down:
            raise RequestError("no worker is ready", status=503, code="no_worker")
        return self.placer.workers


def prompts(count, length):
    return [tokens((count, number), length) for number in range(count)]


def test_whole_replies_teach_no_rate():
    placing = Placing("A")
    for prompt in prompts(20, 800):
        active = placing.send(prompt, streamed=False)
        placing.answer(active, after_s=6.0)
        placing.finish(active, 800, 0, 200)
    assert placing.workers["A"].token_s == DEFAULT_TOKEN_S


def test_an_engines_own_counters_teach_a_rate_unless_prompts_shared_a_step():
    line, total_tokens, total_s = Line(), 0, 0.0
    for number in range(1, 21):
        total_tokens, total_s = total_tokens + 100 * number, total_s + 0.05 + 0.1 * number
        line.report(prefills=number, prefill_tokens=total_tokens, prefill_s=total_s)
    line.report(prefills=30, prefill_tokens=total_tokens + 1000, prefill_s=total_s + 500)
    line.report()  # a restart
    assert line.workers["A"].token_s == pytest.approx(1e-3, rel=0.1)


def test_a_learned_rate_stays_within_bounds_and_says_so():
    placing = Placing("A")
    worker, active = placing.workers["A"], placing.send(tokens(1, 100))
    assert not worker.rate_at_bound
    placing.answer(active, after_s=3600)
    placing.finish(active)
    assert (worker.token_s, worker.rate_at_bound) == (SLOWEST_TOKEN_S, True)


def test_whole_replies_are_not_held_for_prefill_that_is_only_guessed_however_wrong_the_rate():
    line = Line()
    line.workers["A"].token_s = SLOWEST_TOKEN_S
    line.submit(*prompts(100, 800), streamed=False)
    assert not line.queue


def test_they_are_held_once_the_engine_keeps_reporting_a_whole_batch_waiting():
    line = Line()
    line.submit(*prompts(60, 800), streamed=False)
    for _ in range(2):
        line.report(running=4, waiting=56, used_tokens=4000)
    line.submit(tokens("late", 800), streamed=False)
    assert len(line.queue) == 1
    line.report(running=60, used_tokens=50_000)
    line.wait(0.05)
    assert not line.queue


def test_one_token_replies_fill_an_engines_steps_though_none_shows_as_running():
    line = Line()
    for _ in range(2):
        line.report(running=0, waiting=1)
    line.submit(*prompts(300, 100), streamed=False)
    assert not line.queue


def test_streams_that_an_engine_runs_all_at_once_are_let_through_and_a_real_queue_brings_the_limit_back():
    line = Line()
    line.submit(*prompts(40, 2000))
    assert len(line.outcomes) == 6
    for _ in range(3):
        line.report(running=len(line.outcomes), used_tokens=2000 * len(line.outcomes))
        for _ in range(3):
            line.wait(0.001)
    assert not line.queue
    line.report(running=30, waiting=10, used_tokens=60_000)
    line.submit(tokens("late", 2000))
    assert len(line.queue) == 1


def test_kv_for_outputs_that_are_not_generated_yet_holds_nobody_while_the_engine_has_room():
    line = Line()
    line.finish(line.send(tokens("first", 100), streamed=False), 100, 0, 10_000)
    line.submit(*prompts(30, 100), streamed=False)
    assert len(line.outcomes) == 9
    line.report(running=9, used_tokens=9 * 500)
    for _ in range(2):
        line.wait(0.05)
    assert not line.queue


@pytest.mark.parametrize("reports_room", [True, False])
def test_the_wait_for_a_cached_prefix_ends_when_another_worker_says_that_it_has_room(reports_room):
    line, prompt = Line("AB"), tokens("long", 60_000)
    line.publish("A", prompt)
    line.answer(line.send(tokens("running", 90_000), only="A"))
    if reports_room:
        line.report("B")
    line.submit(prompt)
    line.wait(PREFIX_WAIT_S)
    assert not line.outcomes
    line.wait(prefill_work(0, len(prompt)) * DEFAULT_TOKEN_S + 0.01)
    placed = [(each.active.worker.id, each.decision.reason) for each in line.outcomes]
    assert placed == ([("B", "load")] if reports_room else [])


@pytest.mark.parametrize("returns", [True, False])
def test_held_requests_outlast_a_short_time_with_no_ready_worker(returns):
    line = Line()
    running = line.send(tokens("running", 99_990))
    line.submit(*prompts(100, 500), streamed=False)
    line.down = True
    line.finish(running)
    line.submit(tokens("new", 500))
    assert line.outcomes.pop().code == "no_worker"
    for _ in range(int(NO_WORKER_WAIT_S)):
        line.wait(1)
    assert not line.outcomes
    line.down = not returns
    line.wait(1)
    assert [type(each) for each in line.outcomes] == [Placed if returns else RequestError] * 100


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(("others", "is_slow"), [(80, False), (0, True)])
def test_a_reply_that_a_burst_of_prefill_held_up_is_no_slow_worker(streamed, others, is_slow):
    placing = Placing()
    placing.workers["B"].step_s = 0.02
    active = placing.send(tokens("short", 800), only="A", streamed=streamed)
    for prompt in prompts(others, 800):
        placing.send(prompt, only="A", streamed=streamed)
    placing.answer(active, after_s=0.1 if streamed else 2.0)
    assert is_latency_outlier(active, 8, placing.placer.workers, 2.0) == is_slow
