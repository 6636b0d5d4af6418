"""One worker as placement sees it, and one request in flight to it."""

from xxhash import xxh3_64_intdigest

from worker.protocol.feed import Load

from .holdings import Claim, Holdings, Match
from .job import Job
from .prefill import DEFAULT_TOKEN_S, PrefillFit

OVERDUE_SHARE = 0.25  # of queued prefill, still counted when it should have ended by now


class Flight:
    __slots__ = ("alone", "claims", "first_token_s", "job", "match", "sent_s", "worker")

    def __init__(self, job: Job, worker: "WorkerView", match: Match, claims: list[Claim], now_s: float) -> None:
        self.job = job
        self.worker = worker
        self.match = match
        self.claims = claims
        self.sent_s = now_s
        self.first_token_s: float | None = None
        self.alone = False  # no other prefill overlapped it, so its time shows the worker's speed


class WorkerView:
    def __init__(self, worker_id: str, url: str = "") -> None:
        self.id = worker_id
        self.url = url
        self.holdings = Holdings()
        self.fit = PrefillFit()
        self.token_s = DEFAULT_TOKEN_S
        self.reported = Load()
        self.last_turn = 0  # the number of the last job that was sent here
        self.in_flight = 0
        self.context_tokens = 0
        self._prefilling: dict[Flight, None] = {}
        self._queued_work = 0.0
        self._head_started_s = 0.0

    def rank(self, key: int) -> int:
        """Rendezvous hashing: each key orders the workers, alike on every router and whoever joins or leaves."""
        return xxh3_64_intdigest(self.id.encode(), key)

    def queued_s(self, now_s: float) -> float:
        """The prefill that a new request would wait for."""
        self._pass_unseen_prefills(now_s)
        total_s = self._queued_work * self.token_s
        return max(total_s - (now_s - self._head_started_s), OVERDUE_SHARE * total_s)

    def begin(self, job: Job, match: Match, now_s: float) -> Flight:
        flight = Flight(job, self, match, self.holdings.claim(job), now_s)
        self._pass_unseen_prefills(now_s)
        if self._prefilling:
            next(iter(self._prefilling)).alone = False
        else:
            flight.alone, self._head_started_s = not self.reported.waiting, now_s
        self._prefilling[flight] = None
        self._queued_work += match.work
        self.in_flight += 1
        self.context_tokens += job.tokens
        return flight

    def first_token(self, flight: Flight, now_s: float) -> None:
        flight.first_token_s = now_s
        self._end_prefill(flight, now_s)
        self.holdings.computed(flight.job, flight.claims, now_s)

    def end(self, flight: Flight, now_s: float) -> None:
        if flight.first_token_s is None:
            self._end_prefill(flight, now_s)
            self.holdings.withdraw(flight.claims)
        self.in_flight -= 1
        self.context_tokens -= flight.job.tokens

    def _pass_unseen_prefills(self, now_s: float) -> None:
        """A whole reply shows no first token, so its prefill is taken to end on time."""
        while self._prefilling and not (head := next(iter(self._prefilling))).job.streamed:
            due_s = self._head_started_s + head.match.work * self.token_s
            if due_s > now_s:
                return
            self._end_prefill(head, due_s)

    def _end_prefill(self, flight: Flight, now_s: float) -> None:
        if flight in self._prefilling:
            if flight is next(iter(self._prefilling)):
                self._head_started_s = now_s
            del self._prefilling[flight]
            self._queued_work = self._queued_work - flight.match.work if self._prefilling else 0.0
